"""A job whose run folder is on a disk that freezes or fills."""

import os
import signal

import pytest

from harness import alive, role, wait_for
from nodes import finish_alike
from rankwarden.system.ports import Port
from strain import freezable_disk, small_disk

LINES = "".join(f"line {number}\n" for number in range(20_000))
PRINTS_AT_THE_END = """
    on_term(lambda: print("".join(f"line {number}\\n" for number in range(20_000)), end="", flush=True))
    mark("up", os.getpid())
    await_mark("go")
    os.kill(os.getpid(), signal.SIGTERM)
    idle()
"""


@pytest.fixture
def disk(lab):
    with freezable_disk(lab / "disk") as disk:
        yield disk


def test_two_nodes_restart_while_the_disk_is_frozen(lab, disk):
    script = lab.script("""
        print("attempt", ATTEMPT)
        mark(f"up{ATTEMPT}.{RANK}")
        await_mark("frozen")
        if ATTEMPT < 2:
            await_mark(f"up{ATTEMPT}.0")
            1 / 0 if RANK else idle()
        await_mark("thawed")
    """)
    port = Port()
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port.number}", "--max-restarts=2"]
    jobs = [lab.start(*flags, f"--node-rank={node}", script, run_dir=disk / "run") for node in range(2)]
    jobs[1].run_dir = disk / "run/node-1"
    lab.await_marks("up0.0", "up0.1")
    with disk.frozen():
        (lab / "frozen").touch()
        lab.await_marks("up2.0", "up2.1")
    (lab / "thawed").touch()
    result = finish_alike(jobs)
    port.release()
    assert (result["outcome"], [past["culprit"]["cause"] for past in result["history"]]) == (
        "completed",
        ["exception"] * 2,
    )
    assert [jobs[1].log(0, attempt=each).read_text() for each in range(3)] == [f"attempt {each}\n" for each in range(3)]


@pytest.mark.parametrize("is_stopped", [False, True], ids=["completes", "is stopped"])
def test_the_result_and_the_log_are_whole_once_the_disk_is_back(lab, disk, is_stopped):
    job = lab.start(lab.script(PRINTS_AT_THE_END), run_dir=disk / "run")
    (pid,) = lab.await_marks("up")
    with disk.frozen():
        job.signal(signal.SIGTERM) if is_stopped else (lab / "go").touch()
        wait_for(lambda: "waiting" in job.stderr, "word of the wait")
        assert not alive(pid)
    assert job.wait().result["outcome"] == ("stopped" if is_stopped else "completed")
    assert job.log(0).read_text() == job.stdout == LINES
    assert job.events("job_finished")


def test_ctrl_c_ends_the_wait_for_a_disk_and_the_status_is_the_jobs(lab, disk):
    job = lab.start(lab.script(PRINTS_AT_THE_END), run_dir=disk / "run")
    lab.await_marks("up")
    supervisor = job.supervisor_pid
    with disk.frozen():
        (lab / "go").touch()
        wait_for(lambda: "waiting" in job.stderr, "word of the wait")
        assert job.signal(signal.SIGINT).wait().status == 0
        assert f"may be missing from {disk / 'run'}" in job.stderr
    wait_for(lambda: not os.path.exists(f"/proc/{supervisor}/task/{supervisor}/cwd"), "the supervisor's end")


def test_status_and_stop_are_answered_while_the_disk_is_frozen(lab, disk):
    job = lab.start(lab.script("on_term(lambda: mark('saved')); mark('up'); idle()"), run_dir=disk / "run")
    lab.await_marks("up")
    job.await_event("process_ready")
    with disk.frozen():
        assert "running" in lab.rankwarden("status", disk / "run").stdout
        job.signal(signal.SIGTERM)
        lab.await_marks("saved")
    assert job.wait().result["outcome"] == "stopped"


def test_what_a_full_disk_refused_is_written_once_there_is_room(lab):
    script = lab.script("""
        mark("up")
        await_mark("full")
        print("".join(f"line {number}\\n" for number in range(20_000)), end="")
        await_mark("freed")
    """)
    with small_disk(lab / "disk") as disk:
        job = lab.start(script, run_dir=disk / "run")
        lab.await_marks("up")
        with disk.full():
            (lab / "full").touch()
            wait_for(lambda: job.stdout == LINES and "No space left" in job.stderr, "the output and the warning")
        (lab / "freed").touch()
        assert (job.wait().result["outcome"], job.log(0).read_text()) == ("completed", LINES)


def test_a_disk_that_stays_full_changes_no_outcome(lab):
    with small_disk(lab / "disk") as disk:
        job = lab.up(role("train", PRINTS_AT_THE_END), options={"run_dir": disk / "run"}, label=False)
        lab.await_marks("up")
        with disk.full():
            (lab / "go").touch()
            assert (job.wait().status, job.stdout) == (0, LINES)
    assert job.stderr.count("No space left") == 1
