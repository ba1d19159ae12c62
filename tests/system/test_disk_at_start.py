"""A job starts, and can be listed and stopped, on a disk that is full, read-only or stalled."""

import json
import signal

import pytest

import strain
from harness import alive, descendants, orderly, wait_for


@pytest.fixture
def home(lab):
    """The disk that holds the state folder."""
    with strain.freezable_disk(lab / "home") as disk:
        (lab / "tmp").mkdir()
        lab.env |= {"XDG_STATE_HOME": str(disk / "state"), "TMPDIR": str(lab / "tmp")}
        yield disk


def start(lab, run_dir=None):
    return lab.up(orderly("rank", "mark('up')"), name="my job", options={"run_dir": run_dir})


def listed(lab):
    return [(each["name"], each["state"]) for each in json.loads(lab.rankwarden("ls", "--json").stdout)]


def check_it_can_be_controlled(lab, job, word="my job"):
    lab.await_marks("up")
    wait_for(lambda: listed(lab) == [("my job", "running")], "the job to be listed")
    assert json.loads(lab.rankwarden("status", "--json", word).stdout)["live"]
    assert lab.rankwarden("stop", word).returncode == 0
    assert (job.wait().status, lab.notes) == (143, ["start rank", "stop rank"])


@pytest.mark.parametrize("fault", ["fill", "use_up_inodes", "make_read_only"])
def test_a_run_is_kept_elsewhere_if_home_cannot_take_it(lab, home, fault):
    (home / "state/rankwarden/jobs").mkdir(parents=True)
    getattr(home, fault)()
    check_it_can_be_controlled(lab, start(lab))
    assert listed(lab) == [("my job", "stopped")]
    assert lab.rankwarden("logs", "my job").stdout == "listening\n"
    assert not list((home / "state/rankwarden/jobs").iterdir())


def test_a_job_runs_if_every_disk_is_full(lab):
    with strain.small_disk(lab / "disk") as disk:
        lab.env |= {"XDG_STATE_HOME": str(disk / "state"), "TMPDIR": str(disk.path)}
        disk.fill()
        check_it_can_be_controlled(lab, start(lab))


@pytest.mark.parametrize("by_folder", [False, True])
@pytest.mark.parametrize("fault", ["fill", "use_up_inodes"])
def test_a_job_runs_in_a_named_folder_that_has_no_room(lab, home, fault, by_folder):
    for name in ("state", "run"):
        (home / name).mkdir()
    (home / "run/.rankwarden.lock").touch()
    lab.env["TMPDIR"] = str(home.path)
    getattr(home, fault)()
    check_it_can_be_controlled(lab, start(lab, home / "run"), home / "run" if by_folder else "my job")


@pytest.mark.parametrize(
    ("fault", "reason"), [("fill", "No space"), ("use_up_inodes", "No space"), ("make_read_only", "Read-only")]
)
def test_a_named_folder_that_cannot_be_made_is_refused(lab, home, fault, reason):
    getattr(home, fault)()
    job = start(lab, home / "run").wait()
    assert (job.status, lab.notes) == (2, [])
    assert f"cannot use {home / 'run'} as the run folder: {reason}" in job.stderr


@pytest.mark.parametrize("run_dir", [None, True])
@pytest.mark.parametrize("stall", ["frozen", "silent"])
def test_a_job_runs_to_its_end_while_home_is_stalled(lab, home, stall, run_dir):
    with home.frozen() if stall == "frozen" else strain.silent(home.path):
        job = start(lab, run_dir)
        check_it_can_be_controlled(lab, job)
        assert "does not answer; this run is kept in" in job.stderr
    wait_for(lambda: not descendants(), "the trial write to end")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_job_says_that_it_waits_for_its_named_folder(lab, home, is_cancelled):
    with home.frozen():
        job = lab.start("--no-python", "true", run_dir=home / "run")
        wait_for(lambda: "waiting for its disk" in job.stderr, "the warning")
        if is_cancelled:
            job.signal(signal.SIGTERM).wait()
    assert job.wait().status == (-signal.SIGTERM if is_cancelled else 0)
    wait_for(lambda: not descendants(), "the trial write to end")


@pytest.mark.parametrize("word", ["name", "folder"])
@pytest.mark.parametrize("stalled", ["run", "state"])
def test_a_job_is_listed_and_stopped_while_its_disk_is_silent(lab, stalled, word):
    job = start(lab, lab / "run")
    job.await_event("group_ready")
    word = "my job" if word == "name" else lab / "run"
    with strain.silent(lab / stalled):
        assert listed(lab) == [("my job", "running")]
        assert json.loads(lab.rankwarden("status", "--json", word).stdout)["live"]
        stop = lab.start(word, command="stop", run_dir=None)
        wait_for(lambda: "stop rank" in lab.notes, "the rank to stop")
    assert (stop.wait().status, alive(job.pid), job.wait().status) == (0, False, 143)


def test_a_silent_disk_hides_only_its_own_jobs(lab):
    for name in ("hidden", "seen"):
        lab.run(f"--name={name}", "--no-python", "true", run_dir=lab / name)
    with strain.silent(lab / "hidden"):
        assert listed(lab) == [("seen", "completed")]
        assert lab.rankwarden("status", "seen").stderr == ""
        commands = [lab.start(word, command="status", run_dir=None) for word in ("hidden", lab / "hidden")]
        for command in commands:
            assert command.wait().status == 1
            assert f"{lab / 'hidden'} does not answer" in command.stderr
