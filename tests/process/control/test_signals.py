"""Signals to the supervisor, and stops that leave time for a checkpoint."""

import os
import signal
import subprocess

import pytest
import torch

from harness import ROOT, wait_for

SAVE_ON_SIGNAL = """
    def save(signum, frame):
        note(f"{RANK} {signal.Signals(signum).name}")
        mark(f"saving{RANK}")
        await_mark("go")
        mark(f"saved{RANK}")
        sys.exit(0)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1"):
        if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), save)
    mark(f"up{RANK}", os.getpid())
    idle()
"""


def test_sigterm_lets_ranks_with_loader_workers_save(lab):
    training = [ROOT / "examples/ddp_train.py", "--checkpoint=model.pt", "--steps=1000000", "--save-every=1000000"]
    job = lab.start("--nproc-per-node", 2, *training, "--step-time=0.02")
    wait_for(lambda: "step 10 " in job.stdout)
    job.signal(signal.SIGTERM).wait()
    assert (job.status, job.result["outcome"], job.result["cut_short"]) == (-signal.SIGTERM, "stopped", [])
    assert torch.load(lab / "model.pt")["step"] >= 10
    assert [entry["status"] for entry in job.events("process_exited")] == [0, 0]


@pytest.mark.parametrize(
    ("signum", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, -2), (signal.SIGHUP, -1), (signal.SIGQUIT, 131)]
)
def test_ranks_get_the_signal_that_came_and_exit_0_is_still_a_stop(lab, signum, status):
    (lab / "go").touch()
    job = lab.start("--nproc-per-node", 2, "--max-restarts", 2, lab.script(SAVE_ON_SIGNAL))
    lab.await_marks("up0", "up1")
    job.signal(signum).wait()
    assert sorted(lab.notes) == [f"0 {signum.name}", f"1 {signum.name}"]
    result = job.result
    assert (job.status, result["outcome"], result["exit_code"]) == (status, "stopped", 128 + signum)
    assert (result["culprit"], result["attempts"]) == (None, 1)


def test_children_are_left_alone_until_their_rank_has_exited(lab):
    script = lab.script("""
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, lambda *_: (note("child signalled"), os._exit(0)))
            mark("child")
            idle()
        signal.signal(signal.SIGTERM, lambda *_: (mark("saving"), await_mark("go"), note("rank done"), os._exit(0)))
        mark("up")
        idle()
    """)
    job = lab.start(script)
    lab.await_marks("up", "child")
    job.signal(signal.SIGTERM)
    lab.await_marks("saving")
    (lab / "go").touch()
    job.wait()
    assert lab.notes == ["rank done", "child signalled"]


def test_a_save_that_outlasts_the_grace_is_cut_short(lab):
    job = lab.start("--shutdown-timeout", "500ms", lab.script(SAVE_ON_SIGNAL))
    (pid,) = lab.await_marks("up0")
    job.signal(signal.SIGTERM).wait()
    assert [(each["rank"], each["pid"]) for each in job.result["cut_short"]] == [(0, int(pid))]
    assert "cut short: rank 0" in job.stderr
    assert job.await_event("process_killed")["time"] - job.await_event("stop_requested")["time"] > 0.4


def test_the_grace_also_holds_for_the_survivors_of_a_failure(lab):
    script = lab.script("\n    if RANK: await_mark('up0'); sys.exit(3)" + SAVE_ON_SIGNAL)
    job = lab.run("--nproc-per-node", 2, "--grace", "200ms", script)
    assert (job.status, job.culprit["rank"], job.result["cut_short"][0]["rank"]) == (3, 1, 0)


def test_a_repeated_sigterm_changes_nothing(lab):
    job = lab.start(lab.script(SAVE_ON_SIGNAL))
    lab.await_marks("up0")
    job.signal(signal.SIGTERM)
    lab.await_marks("saving0")
    # Signals are handled in order, so once the warning appears, SIGTERM has been handled too.
    job.signal(signal.SIGTERM).signal(signal.SIGUSR2).await_event("signal_unwanted")
    (lab / "go").touch()
    job.wait()
    assert (lab.notes, job.result["cut_short"]) == (["0 SIGTERM"], [])


def test_a_second_ctrl_c_kills_the_ranks(lab):
    terminal = lab.terminal()
    job = lab.start("--grace", "1h", lab.script(SAVE_ON_SIGNAL), terminal=terminal)
    lab.await_marks("up0")
    terminal.type("\x03")
    terminal.await_text("Ctrl-C again kills the ranks")
    lab.await_marks("saving0")
    terminal.type("\x03")
    assert (job.wait().status, len(job.result["cut_short"])) == (-signal.SIGINT, 1)
    assert lab.notes == ["0 SIGINT"]


def test_one_sigint_to_both_of_our_processes_counts_once(lab):
    job = lab.start(lab.script(SAVE_ON_SIGNAL))
    lab.await_marks("up0")
    for pid in (job.supervisor_pid, job.pid):
        os.kill(pid, signal.SIGINT)
    job.signal(signal.SIGUSR2).await_event("signal_unwanted")
    (lab / "go").touch()
    assert job.wait().result["cut_short"] == []
    assert (lab / "saved0").exists()


def test_a_frozen_rank_is_woken_to_save(lab):
    (lab / "go").touch()
    job = lab.start(lab.script(SAVE_ON_SIGNAL))
    os.kill(int(lab.await_marks("up0")[0]), signal.SIGSTOP)
    job.signal(signal.SIGTERM).wait()
    assert (lab / "saved0").exists()


def test_sigterm_to_every_process_is_a_stop_and_no_crash(lab):
    job = lab.start("--nproc-per-node", 3, "--max-restarts", 3, "--no-python", "sleep", 1000)
    job.await_event("group_ready")
    job.signal_every_process(signal.SIGTERM)
    result = job.wait().result
    assert (result["outcome"], result["attempts"], result["history"]) == ("stopped", 1, [])


def test_closing_the_terminal_stops_the_job_in_order(lab):
    (lab / "go").touch()
    terminal = lab.terminal()
    job = lab.start(lab.script(SAVE_ON_SIGNAL), terminal=terminal)
    lab.await_marks("up0")
    terminal.close()
    assert (job.wait().status, lab.notes) == (-signal.SIGHUP, ["0 SIGHUP"])


def test_under_nohup_the_job_outlives_its_terminal(lab):
    terminal = lab.terminal()
    script = lab.script("mark('up'); await_mark('go'); print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)")
    job = lab.start(script, terminal=terminal, prefix=["nohup"])
    lab.await_marks("up")
    terminal.close()
    job.signal(signal.SIGHUP).signal(signal.SIGUSR2).await_event("signal_unwanted")
    (lab / "go").touch()
    assert job.wait().status == 0
    assert "True" in (lab / "nohup.out").read_text()


def test_sigusr1_reaches_the_ranks_that_catch_it_and_the_job_goes_on(lab):
    script = lab.script("""
        if RANK < 2:
            signal.signal(signal.SIGUSR1, lambda *_: note(RANK))
        mark(f"up{RANK}")
        await_mark("go")
    """)
    job = lab.start("--nproc-per-node", 3, script)
    lab.await_marks("up0", "up1", "up2")
    for saves in (2, 4):
        job.signal(signal.SIGUSR1)
        wait_for(lambda saves=saves: len(lab.notes) == saves)
    job.signal(signal.SIGUSR2).await_event("signal_unwanted")
    (lab / "go").touch()
    assert (job.wait().status, sorted(lab.notes)) == (0, ["0", "0", "1", "1"])
    assert "no rank catches SIGUSR2" in job.stderr


def test_a_signal_listed_in_signals_to_handle_stops_the_job(lab):
    (lab / "go").touch()
    job = lab.start("--signals-to-handle", "SIGTERM,usr1", lab.script(SAVE_ON_SIGNAL))
    lab.await_marks("up0")
    job.signal(signal.SIGUSR1).wait()
    assert (job.status, job.result["outcome"], lab.notes) == (138, "stopped", ["0 SIGUSR1"])


@pytest.mark.parametrize(
    "wrapper",
    [
        "python job.py; echo after",
        "trap 'echo trapped' TERM; python job.py; echo after",
        "python job.py | tee out.txt",
        "exec > >(tee out.txt); python job.py; true",
        "echo input | python job.py",
        "sh -c 'python job.py; true' & wait",
    ],
)
def test_the_program_under_a_shell_is_signalled_once_and_its_helpers_are_spared(lab, wrapper):
    lab.script("""
        helper = subprocess.Popen(["sleep", "1000"], stdout=subprocess.DEVNULL)
        def save(*_):
            note("signalled")
            mark("saving")
            await_mark("go")
            print("saved with helper", helper.poll(), flush=True)
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        mark("up")
        idle()
    """)
    job = lab.start("--no-python", "bash", "-c", wrapper)
    lab.await_marks("up")
    job.signal(signal.SIGTERM)
    lab.await_marks("saving")
    if "trap" not in wrapper:
        job.await_event("process_exited")
    (lab / "go").touch()
    job.wait()
    assert (lab.notes, job.result["cut_short"]) == (["signalled"], [])
    assert "saved with helper None" in job.stdout


def test_ranks_start_with_no_signal_blocked_or_ignored(lab):
    deaf = ["sh", "-c", "trap '' INT QUIT; exec \"$@\"", "sh"]
    job = lab.run("--no-python", "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status", prefix=deaf)
    # glibc keeps signals 32 and 33 for itself.
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in job.stdout.splitlines()] == [0, 0]


def test_a_reading_loop_in_the_pipeline_is_spared_too(lab):
    lab.script("on_term(lambda: (await_mark('go'), print('saved', flush=True))); mark('up'); idle()")
    job = lab.start("--no-python", "bash", "-c", 'python job.py | while read -r line; do echo "> $line"; done')
    lab.await_marks("up")
    job.signal(signal.SIGTERM).await_event("process_exited")
    (lab / "go").touch()
    assert job.wait().stdout == "> saved\n"


def test_a_shells_exit_trap_is_no_handler_for_sigusr1(lab):
    lab.script("mark('up'); await_mark('go')")
    job = lab.start("--no-python", "bash", "-c", "trap 'echo cleanup' EXIT; python job.py")
    lab.await_marks("up")
    job.signal(signal.SIGUSR1).await_event("signal_unwanted")
    (lab / "go").touch()
    assert job.wait().status == 0


def test_a_rank_that_a_slow_console_holds_back_can_still_save(lab):
    script = lab.script("""
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))
        while not stopping:
            os.write(1, b"x" * 9999 + b"\\n")
        mark("saved")
    """)
    job = lab.start(script, stdout=subprocess.PIPE)
    with job.process.stdout as pipe:
        wait_for(lambda: os.read(pipe.fileno(), 10) and job.log(0).exists() and job.log(0).stat().st_size > 4e6)
        job.signal(signal.SIGTERM)
        wait_for(lambda: os.read(pipe.fileno(), 10) and (lab / "saved").exists())
    assert job.wait().result["cut_short"] == []
