"""Signals to `rankwarden exec`, and what it leaves running."""

import os
import signal

import psutil
import pytest

from harness import descendants, wait_for

#: Each rank notes every stop signal, and saves until the test lets it go.
SAVES = """
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(signum, lambda signum, _: (note(f"{RANK} got {signum}"), mark(f"got{signum}-{RANK}")))
    mark(f"up{RANK}")
    await_mark("saved")
    print("saved", RANK)
"""
LAUNCH = "torchrun --nproc-per-node 2 job.py"
SERVER = 'on_term(lambda: note("server stopped")); mark("serving"); idle()'


def start(lab, script, *options, **more):
    lab.script(SAVES)
    job = lab.start(*options, "--", "bash", lab.file("train.sh", script), command="exec", **more)
    lab.await_marks("up0", "up1")
    return job


def finish_saving(lab, job, signum):
    lab.await_marks(f"got{signum}-0", f"got{signum}-1")
    assert job.process.poll() is None
    (lab / "saved").touch()
    job.wait()


def test_sigterm_stops_the_ranks_first_and_tee_gets_their_last_lines(lab):
    lab.script(SERVER, "server.py")
    job = start(lab, f"python server.py &\n{LAUNCH} | tee log\ntouch went-on")
    lab.await_marks("serving")
    finish_saving(lab, job.signal(signal.SIGTERM), 15)
    assert (job.status, job.result["outcome"], job.result["cut_short"]) == (-signal.SIGTERM, "stopped", [])
    assert (sorted(lab.notes[:2]), lab.notes[2:]) == (["0 got 15", "1 got 15"], ["server stopped"])
    assert (lab / "log").read_text().count("saved") == 2 and not (lab / "went-on").exists()


@pytest.mark.parametrize("to", ["exec", "group"])
def test_one_sigint_is_not_taken_for_two(lab, to):
    job = start(
        lab,
        f"{LAUNCH} & pid=$!\ntrap 'kill -INT $pid' INT\nwait; wait; touch cleaned"
        if to == "exec"
        else LAUNCH + "; true",
    )
    (os.kill if to == "exec" else os.killpg)(job.pid, signal.SIGINT)
    finish_saving(lab, job, 2)
    assert (job.status, sorted(lab.notes), job.stdout.count("saved")) == (-signal.SIGINT, ["0 got 2", "1 got 2"], 2)
    assert (lab / "cleaned").exists() == (to == "exec")


def test_the_command_has_the_terminal_and_ctrl_c_stops_the_ranks_in_order(lab):
    terminal = lab.terminal()
    terminal.type("yes\n")
    job = start(
        lab,
        f'read answer </dev/tty; [ -t 0 -a -t 1 ] && echo "it said $answer"; {LAUNCH}; touch went-on',
        terminal=terminal,
    )
    terminal.await_text("it said yes")
    terminal.type("\x03")
    finish_saving(lab, job, 2)
    terminal.await_text("saved", 2)
    assert (job.status, sorted(lab.notes)) == (-signal.SIGINT, ["0 got 2", "1 got 2"])
    assert not (lab / "went-on").exists()


def test_no_launch_begins_after_a_stop(lab):
    job = start(lab, f"trap '' TERM; {LAUNCH}; torchrun --no-python touch went-on; echo $?")
    finish_saving(lab, job.signal(signal.SIGTERM), 15)
    assert job.stdout.endswith("143\n") and not (lab / "went-on").exists()


def test_sigusr1_reaches_the_ranks_and_spares_the_shell(lab):
    job = start(lab, f"{LAUNCH}; exit 4")
    finish_saving(lab, job.signal(signal.SIGUSR1), 10)
    assert (job.status, sorted(lab.notes)) == (4, ["0 got 10", "1 got 10"])


@pytest.mark.parametrize("victims", ["exec", "group", "keeper", "both"])
def test_sigkill_leaves_nothing(lab, victims):
    # With both of our processes dead, only the command and its launches can be reached.
    job = start(lab, "setsid sleep 1000 &\n" * (victims != "both") + f"{LAUNCH} | cat", env={"TMPDIR": str(lab.folder)})
    (keeper,) = psutil.Process(job.pid).children()
    if victims == "both":
        keeper.suspend()
    for pid in {"exec": [job.pid], "group": [-job.pid], "keeper": [keeper.pid], "both": [job.pid, keeper.pid]}[victims]:
        os.kill(pid, signal.SIGKILL)
    assert job.wait().status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    wait_for(lambda: not descendants(), "every process to end")
    assert victims == "both" or not list(lab.folder.glob("rankwarden-exec-*"))


def test_what_the_command_leaves_is_stopped_after_the_grace_and_then_killed(lab):
    lab.script('signal.signal(signal.SIGTERM, lambda *_: note("asked")); mark("up"); idle()')
    script = "setsid python job.py & until [ -e up ]; do sleep 0.01; done"
    job = lab.run("--grace", "0.7", "--", "sh", "-c", script, command="exec")
    assert (job.status, lab.notes) == (0, ["asked"])
    assert "which the command left running" in job.stderr and "killing" in job.stderr
