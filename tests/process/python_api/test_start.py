"""`rankwarden.start`, and what becomes of a job when its caller is interrupted or dies."""

import math
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest

import rankwarden
from harness import PATIENCE, descendants, wait_for

CALLER = """
    import rankwarden
    from concurrent.futures import ThreadPoolExecutor

    def rank(is_stubborn):
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda *_: (mark("asked"), is_stubborn or sys.exit()))
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        mark("up")
        idle()
"""


def caller(lab, code):
    argv = [sys.executable, lab.script(CALLER + f"\n    {code}\n")]
    process = subprocess.Popen(argv, env=lab.env, cwd=lab.folder, start_new_session=True, stdin=subprocess.DEVNULL)
    lab.await_marks("up")
    return process


def test_a_job_is_shown_waited_for_and_stopped_and_keeps_its_pickles_private(here):
    def until_stopped():
        rankwarden.should_stop()
        rankwarden.heartbeat(7)
        while not rankwarden.should_stop():
            time.sleep(0.01)
        return "saved"

    with rankwarden.start(until_stopped, name="mine") as job:
        assert job.status().id == job.id and job.status()["name"] == "mine"
        wait_for(lambda: [each.step for each in job.status().processes] == [7])
        assert job.status().state == "running" and job.id in here.rankwarden("ls").stdout
        for timeout in ("10ms", -0.5, timedelta(seconds=-1)):
            with pytest.raises(TimeoutError, match="still running"):
                job.wait(timeout)
        (folder,) = here.folder.glob("tmp/rankwarden-call-*")
        assert {stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (folder, *folder.iterdir())} == {0}
    assert not descendants()
    result = job.wait(math.inf)
    assert (result.outcome, result.exit_code, result.values) == ("stopped", 143, ["saved"])
    assert job.stop() is result and job.status().state == "stopped"
    assert rankwarden.start(time.sleep, (1000,), run_dir=job.run_dir).stop().outcome == "stopped"
    assert job.status().id == job.id


def test_jobs_outlive_the_threads_that_start_them_and_leave_the_caller_as_it_was(here):
    def state():
        handlers = [signal.getsignal(each) for each in signal.Signals]
        return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), dict(os.environ), os.listdir("/proc/self/fd")

    def square(number):
        while not os.path.exists("go"):
            time.sleep(0.01)
        return number**2

    child, before = subprocess.Popen(["sh", "-c", "exit 9"]), state()
    with ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(lambda number: rankwarden.start(square, (number,)), range(3)))
    wait_for(lambda: all(job.status().state == "running" for job in jobs))
    (here / "go").touch()
    assert [job.wait().values for job in jobs] == [[0], [1], [4]]
    assert (state(), child.wait()) == (before, 9)


@pytest.mark.parametrize("victim", ["attendant", "guardian", "supervisor"])
def test_a_killed_process_of_ours_still_gives_a_result(here, victim):
    job = rankwarden.start(time.sleep, (1000,))
    wait_for(lambda: job.status().state == "running")
    supervisor = psutil.Process(job.status().supervisor_pid)
    dict(zip(["supervisor", "guardian", "attendant"], [supervisor, *supervisor.parents()], strict=False))[victim].kill()
    assert job.wait().exit_code == 137
    wait_for(lambda: not descendants())


@pytest.mark.parametrize(
    ("code", "send"),
    [
        ("rankwarden.launch(rank, (False,))", os.kill),
        ("with ThreadPoolExecutor() as pool: pool.submit(rankwarden.launch, rank, (False,)).result()", os.killpg),
        ("rankwarden.start(rank, (False,)); idle()", os.killpg),
    ],
)
def test_after_an_interrupt_the_job_is_stopped_in_order_before_the_caller_exits(here, code, send):
    process = caller(here, code)
    send(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) == -signal.SIGINT
    assert (here / "asked").exists() and not descendants()


def test_a_second_interrupt_kills_the_ranks(here):
    process = caller(here, "rankwarden.launch(rank, (True,), grace=1000)")
    process.send_signal(signal.SIGINT)
    here.await_marks("asked")
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT and not descendants()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_caller_leaves_nothing(here, send):
    send((process := caller(here, "rankwarden.launch(rank, (False,))")).pid, signal.SIGKILL)
    process.wait()
    wait_for(lambda: not descendants())
    assert (here / "asked").exists() == (send is os.kill)


def test_a_fork_of_the_caller_neither_stops_the_job_nor_keeps_it_alive(here):
    process = caller(
        here,
        "job = rankwarden.start(rank, (False,)); os.fork() or sys.exit(); os.wait(); "
        "os.fork() or (await_mark('go'), os._exit(0)); await_mark('up'); mark('outcome', job.status().outcome); idle()",
    )
    assert here.await_marks("outcome") == ["None"] and not (here / "asked").exists()
    process.kill()
    process.wait()
    wait_for(lambda: len(descendants()) == 1)
    (here / "go").touch()
    wait_for(lambda: not descendants())
