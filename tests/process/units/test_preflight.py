import signal

import pytest

from harness import require_root, role


@pytest.mark.parametrize(
    "checks, said",
    [
        ({"shm": "1000T"}, "/dev/shm has"),
        ({"disk": {"out": "1000T"}}, "/out has"),
        ({"infiniband": ["mlx9_9"]}, "no InfiniBand port mlx9_9"),
        ({"gpus": 1000}, "it needs 1000"),
        ({"commands": [["sh", "-c", "echo no licence; exit 3"]]}, "ended with status 3: no licence"),
        ({"commands": ["sleep 1000"], "timeout": 0.2}, "did not finish within 0.2 s"),
    ],
)
def test_a_node_that_fails_a_check_starts_nothing(lab, checks, said):
    job = lab.up(role("rank", "mark('ran')"), preflight=checks, max_restarts=3).wait()
    assert (job.status, job.culprit["cause"]) == (1, "preflight")
    assert said in job.stderr and not (lab / "ran").exists()


def test_the_checks_run_before_each_attempt(lab):
    checks = {
        "shm": "1K",
        "disk": "1K",
        "commands": [["sh", "-c", "echo check ${attempt} >> notes; test ${attempt} != 2"]],
    }
    job = lab.up(role("rank", "note(f'run {ATTEMPT}'); sys.exit(1)"), preflight=checks, max_restarts=5).wait()
    assert lab.notes == ["check 0", "run 0", "check 1", "run 1", "check 2"]
    assert job.culprit["cause"] == "preflight"


def test_a_stop_does_not_wait_for_a_check(lab):
    job = lab.up(
        role("rank", ""), preflight={"commands": [["sh", "-c", "touch checking; sleep 1000"]], "timeout": "1h"}
    )
    lab.await_marks("checking")
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"


def test_a_check_that_was_not_asked_for_only_warns(lab):
    require_root()
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64M tmpfs /dev/shm && exec "$@"', "sh"]
    job = lab.start(lab.script("await_mark('go')"), prefix=small)
    assert "/dev/shm" in job.await_event("note")["text"]
    (lab / "go").touch()
    assert job.wait().status == 0
