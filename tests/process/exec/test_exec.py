"""`rankwarden exec` serves the launchers under a command. A served `torchrun` imports no torch, so most are cheap."""

import json
import os
import venv
from pathlib import Path

import pytest

from harness import TORCHRUN, Job, wait_for

#: Rank 1 fails in the first attempt, and rank 0 then fails for want of it.
FAILS_ONCE = """
    join()
    step()
    if RANK == 1 and ATTEMPT == 0:
        raise ValueError("bad batch")
    step()
    print("trained", RANK)
"""
NOTES_ITS_JOB = 'note(json.dumps([os.environ.get("RANKWARDEN_RUN_DIR"), sys.executable, *sys.argv[1:]]))'


def start(lab, script, *options, **more):
    return lab.start(*options, "--", "bash", lab.file("train.sh", script), command="exec", **more)


def noted(lab):
    return list(map(json.loads, lab.notes))


def assert_restarted_warm_after_rank_1(job):
    (failure,) = job.result["history"]
    assert (failure["culprit"]["rank"], failure["culprit"]["message"]) == (1, "ValueError: bad batch")
    assert (job.result["outcome"], job.result["attempts"]) == ("completed", 2)
    assert [each["start"] for each in job.events("process_started") if each["attempt"] == 1] == ["warm"] * 2


def test_two_launches_in_a_row_and_one_into_tee_restart_warm_and_name_the_rank(lab):
    lab.imports_torch_first = True
    lab.torch_script(FAILS_ONCE)
    script = """
        set -eo pipefail
        torchrun --nproc_per_node=2 --max_restarts=0 job.py 2>&1 | tee first.log
        echo between
        python -u -m torch.distributed.run --nproc-per-node 2 job.py
    """
    job = start(lab, script, "--max-restarts", 1).wait()
    assert job.status == 0
    assert_restarted_warm_after_rank_1(Job(job.process, job.run_dir / "previous/1"))
    assert_restarted_warm_after_rank_1(job)
    assert "attempt 0 failed: rank 1" in (log := (lab / "first.log").read_text()) and log.count("trained") == 2
    assert job.stdout.partition("between\n")[2].count("trained") == 2
    assert "was served" not in job.stderr


def test_the_status_is_the_commands_and_the_script_sees_the_culprits(lab):
    lab.script("sys.exit(7) if RANK else idle()")
    job = start(lab, "torchrun --nproc-per-node 2 job.py; echo got $?; exit 3").wait()
    assert (job.status, job.stdout, job.culprit["rank"]) == (3, "got 7\n", 1)


@pytest.mark.parametrize(
    "line",
    [
        f"PATH=/usr/bin:/bin {TORCHRUN} job.py a",
        f"PATH={Path(TORCHRUN).parent}:$PATH; mkdir sub; cd sub; torchrun ../job.py a",
        "export PYTHONPATH=src; torchrun job.py a",
        "unset PYTHONPATH; launcher=torchrun; python $(which $launcher) job.py a",
        "PYTHONPATH=src:$PYTHONPATH python -mtorch.distributed.run job.py a",
        "python -c \"import subprocess; subprocess.run(['torchrun', 'job.py', 'a'], check=True)\"",
        "(sleep 0.2; nohup torchrun job.py a) &",
    ],
    ids=["absolute", "path", "pythonpath", "which", "module", "subprocess", "background"],
)
def test_however_torchrun_is_reached(lab, line):
    lab.script(NOTES_ITS_JOB)
    job = start(lab, line, run_dir=Path("relative")).wait()
    ((run_dir, _, argument),) = noted(lab)
    assert (job.status, run_dir, argument) == (0, str(lab / "relative"), "a")


def test_ranks_get_the_environment_that_run_gives(lab):
    lab.script("note(json.dumps(dict(os.environ)))")
    lab.env.pop("PYTHONPATH", None)
    line = "export PYTHONPATH=$PYTHONPATH:src; {} job.py"
    start(lab, line.format("torchrun"), run_dir=None).wait()
    lab.call("bash", "-c", line.format("rankwarden run") + "; true")
    served, plain = noted(lab)
    assert served.keys() == plain.keys()
    assert [served[name] for name in ("PATH", "PYTHONPATH")] == [plain[name] for name in ("PATH", "PYTHONPATH")]


def test_an_environment_without_rankwarden_runs_its_own_ranks(lab):
    venv.create(lab / "env", symlinks=True)
    python = str(lab / "env/bin/python")
    torchrun = lab.file("env/bin/torchrun", f"#!{python}\n" + Path(TORCHRUN).read_text().partition("\n")[2])
    os.chmod(torchrun, 0o755)
    lab.file("src/click.py", "raise ImportError('the repository has a module of this name')")
    lab.script(NOTES_ITS_JOB)
    job = start(lab, "source env/bin/activate; PYTHONPATH=src:$PYTHONPATH torchrun job.py").wait()
    assert (job.status, noted(lab)) == (0, [[str(job.run_dir), python]])


def test_launches_side_by_side_get_folders_of_their_own(lab):
    lab.script('mark(sys.argv[1], os.environ["RANKWARDEN_RUN_DIR"]); await_mark("a", "b")')
    job = start(lab, "torchrun job.py a & torchrun job.py b &", "--name", "sweep", "--state-dir", "kept").wait()
    assert sorted(lab.await_marks("a", "b")) == [str(job.run_dir), str(job.run_dir / "launch-2")]
    assert job.result["outcome"] == Job(job.process, job.run_dir / "launch-2").result["outcome"] == "completed"
    assert len(list((lab / "kept").glob("sweep-*"))) == 2


def test_an_option_wins_over_the_lines_other_name_for_it(lab):
    lab.script('note(os.environ["WORLD_SIZE"])')
    line = "torchrun --nproc-per-node 8 --shutdown-timeout 5 job.py"
    assert (start(lab, line, "--grace", 9, "--nproc-per-node", 1).wait().status, lab.notes) == (0, ["1"])


def test_plain_programs_are_unchanged_and_the_user_hears_that_nothing_was_served(lab):
    lab.file("site/sitecustomize.py", "print('their own')")
    lab.env.pop("PYTHONPATH", None)
    script = """
        show() { python -c 'import signal, sys; print(sys.path, sys.meta_path[-1], signal.getsignal(15))'; }
        show; PYTHONPATH=$PYTHONPATH:site show
        grep -E '^Sig(Blk|Ign)' /proc/self/status; cat; printf 'no newline' >&2; exit 5
    """
    with open(lab.file("input", "typed")) as stdin:
        job = start(lab, script, stdin=stdin).wait()
    plain = lab.call("bash", "train.sh", input="typed")
    assert (job.status, job.stdout) == (5, plain.stdout) and "their own" in job.stdout
    assert job.stderr.startswith("no newlinerankwarden: warning: no torchrun")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--grace", "soon", "--", "touch", "ran"], 2, "--grace"),
        (["--detach", "--", "touch", "ran"], 2, "--detach does not go with `exec`"),
        (["--no-probe", "--start", "warm", "--", "torchrun", "--no-python", "touch", "ran"], 2, "rules out"),
    ],
)
def test_bad_input(lab, words, status, text):
    job = lab.run(*words, command="exec")
    assert job.status == status and text in job.stderr and not (lab / "ran").exists()


def test_a_launcher_that_escapes_is_reported_while_it_runs(lab):
    lab.script('await_mark("told")')
    job = start(lab, "PYTHONPATH=src python -m torch.distributed.run job.py")
    wait_for(lambda: "runs without rankwarden: the command replaced PYTHONPATH" in job.stderr, "the warning")
    (lab / "told").touch()
    assert job.wait().status == 0 and job.stderr.count("warning: ") == 1


def test_launches_that_are_calls_in_a_program(lab):
    """One program, since each costs an import of torch."""
    lab.script(NOTES_ITS_JOB + "\nif 'fail' in sys.argv:\n    sys.exit(7) if RANK else idle()")
    driver = """
        from torch.distributed import launch, run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        launch.main(["--nproc_per_node=2", "job.py", "--lr", "1"])
        launch.main(["--use_env", "job.py", "env"])
        try:
            run.run(run.parse_args(["--nproc-per-node=2", "job.py", "fail"]))
        except ChildFailedError as error:
            print("caught", error.get_first_failure()[0])
        run.main(["--nproc-per-node=2", "job.py", "fail"])
    """
    job = lab.run("--", "python", lab.file("driver.py", driver), command="exec")
    assert (job.status, job.stdout) == (7, "caught 1\n") and "Traceback" not in job.stderr
    assert {each[0] for each in noted(lab)} == {str(job.run_dir)}
    arguments = sorted(each[2:] for each in noted(lab)[:3])
    assert arguments == [["--local-rank=0", "--lr", "1"], ["--local-rank=1", "--lr", "1"], ["env"]]


def test_a_line_that_run_refuses_is_left_to_torchrun(lab):
    lab.script(NOTES_ITS_JOB)
    job = start(lab, f"torchrun --max-restarts={2**64} job.py").wait()
    assert job.status == 0 and "left to its own launcher" in job.stderr
    assert [each[0] for each in noted(lab)] == [None]


def test_a_launcher_that_a_rank_starts_is_part_of_that_rank(lab):
    lab.script(
        NOTES_ITS_JOB + "\nif not sys.argv[1:]:\n    subprocess.run(['torchrun', 'job.py', 'inner'], check=True)"
    )
    job = start(lab, "torchrun job.py").wait()
    assert (job.status, [each[0] for each in noted(lab)]) == (0, [str(job.run_dir)] * 2)
    assert job.stderr.count("rankwarden: starting") == 1
