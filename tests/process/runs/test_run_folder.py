"""Where a run is kept, and for how long."""

import os
import time

from harness import as_ordinary_user
from rankwarden.runs import pruning


def test_reuse_moves_the_earlier_run_aside_and_leaves_other_files(lab):
    lab.file("mine/model.pt", "weights")
    for word in ("one", "two", "three"):
        job = lab.run("--no-python", "echo", word, run_dir=lab / "mine")
    assert job.log(0).read_text() == "three\n"
    for number, word in ((1, "one"), (2, "two")):
        earlier = lab / f"mine/previous/{number}"
        assert sorted(path.name for path in earlier.iterdir()) == [
            "events.jsonl",
            "logs",
            "rank_health.jsonl",
            "result.json",
        ]
        assert (earlier / "logs/default/attempt_0/0/stdout.log").read_text() == f"{word}\n"
    assert (lab / "mine/model.pt").read_text() == "weights"


def test_a_folder_in_use_is_refused(lab):
    first = lab.start(lab.script("mark('up'); await_mark('go')"))
    lab.await_marks("up")
    second = lab.run("--no-python", "true", run_dir=first.run_dir)
    (lab / "go").touch()
    assert (second.status, first.wait().status) == (2, 0)
    assert "a running job is using" in second.stderr


def test_a_folder_that_cannot_be_made_is_refused(lab):
    job = lab.run("--no-python", "true", run_dir=lab.file("a-file", "") + "/run")
    assert job.status == 2
    assert "Not a directory" in job.stderr


def test_a_home_that_cannot_be_written_does_not_stop_a_job(lab):
    env = {"XDG_STATE_HOME": "/proc/nowhere", "TMPDIR": str(lab.folder)}
    job = lab.run("--no-python", "true", run_dir=None, env=env, prefix=as_ordinary_user())
    assert job.status == 0
    assert len(list(lab.folder.glob("rankwarden-*/true-*/result.json"))) == 1


def test_old_runs_are_pruned_but_never_the_users_files(lab):
    lab.run("--name=plain", "--no-python", "echo", run_dir=None)
    lab.run("--name=saver", "--no-python", "sh", "-c", "echo; touch $RANKWARDEN_RUN_DIR/logs/model.pt", run_dir=None)
    named = lab.run("--name=named", "--no-python", "echo")
    running = lab.start("--name=running", lab.script("mark('up'); await_mark('go')"), run_dir=None)
    lab.await_marks("up")
    jobs = lab / "state/rankwarden/jobs"
    long_ago = time.time() - (pruning.KEPT_DAYS + 1) * 86400
    for path in [*jobs.glob("*/result.json"), *jobs.glob("*/events.jsonl")]:
        os.utime(path, (long_ago, long_ago))

    lab.run("--name=new", "--no-python", "true", run_dir=None)
    assert sorted(entry.name.split("-")[0] for entry in jobs.iterdir()) == ["new", "running", "saver"]
    assert [path.name for path in jobs.glob("saver-*/**/*") if path.is_file()] == ["model.pt"]
    assert named.log(0).exists()
    (lab / "go").touch()
    assert running.wait().status == 0


def test_only_the_newest_runs_are_kept(tmp_path):
    for age in range(pruning.KEPT_RUNS + 5):
        folder = tmp_path / str(age)
        folder.mkdir()
        for name in (".rankwarden.lock", "result.json"):
            (folder / name).touch()
            os.utime(folder / name, (time.time() - age,) * 2)
    pruning.prune(tmp_path)
    assert sorted(int(folder.name) for folder in tmp_path.iterdir()) == list(range(pruning.KEPT_RUNS))


def test_the_jobs_own_files_in_the_run_folder_are_kept(lab):
    script = lab.script("""
        checkpoint = Path("out/logs/version_0/last.ckpt")
        print(checkpoint.exists())
        checkpoint.parent.mkdir(exist_ok=True)
        checkpoint.touch()
        Path("out/result.json").write_text("my accuracy")
    """)
    assert [lab.run(script, run_dir=lab / "out").stdout for _ in range(2)] == ["False\n", "True\n"]
    assert (lab / "out/result.job.json").read_text() == "my accuracy"
