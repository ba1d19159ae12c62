"""Progress, hangs and stacks. The fixed waits here are the pauses under test."""

import json
import os
import signal

import pytest

from harness import role, wait_for

BEAT = """
    import rankwarden, threading
    def beat(times):
        for _ in range(times):
            rankwarden.heartbeat()
            time.sleep(0.05)
"""


def test_by_default_stillness_gets_one_warning_with_folded_stacks(lab):
    script = lab.script(
        BEAT
        + """
    def odd_one():
        await_mark("go")
    def the_rest():
        threading.Event().wait()
    beat(10)
    threading.Thread(target=lambda: (await_mark("go"), os._exit(0))).start()
    odd_one() if RANK == 2 else the_rest()
    """
    )
    job = lab.start("--nproc-per-node", 4, "--hang-warning", 1, script)
    assert job.await_event("group_still")["rank"] == 2
    wait_for(lambda: "ranks 0, 1, 3 (3 processes):" in job.stderr)
    assert job.stderr.count("in the_rest") == job.stderr.count("in odd_one") == 1
    (lab / "go").touch()
    assert (job.wait().status, len(job.events("group_still"))) == (0, 1)


def test_chatter_and_busy_threads_are_no_progress_and_a_hang_is_restarted(lab):
    script = lab.script(
        BEAT
        + """
    beat(5)
    while ATTEMPT == 0:
        print("polling")
        sum(range(10**6))
    """
    )
    job = lab.run("--hang-timeout", 1, "--max-restarts", 1, script)
    assert (job.status, job.result["history"][0]["culprit"]["cause"]) == (0, "hang")


def test_output_is_progress_where_there_is_nothing_better(lab):
    job = lab.run(
        "--hang-timeout", 1.5, "--no-python", "sh", "-c", "for i in $(seq 30); do echo $i; sleep 0.1; done; sleep 1000"
    )
    assert (job.status, job.stdout.split()[-1]) == (124, "30")


def test_when_no_rank_differs_none_is_named(lab):
    job = lab.run("--nproc-per-node", 2, "--hang-timeout", 1, lab.script(BEAT + "\n    beat(5); time.sleep(1000)"))
    assert (job.status, job.culprit["cause"], job.culprit["rank"]) == (124, "hang", None)


def test_a_slow_first_step_is_no_hang_but_stillness_after_steps_is(lab, each_backend):
    script = lab.torch_script("""
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        join()
        for _ in range(30):
            print("setting up")
            step()
        time.sleep(3)
        optimizer.step()
        mark("stepped")
        time.sleep(1000)
    """)
    assert (lab.run("--hang-timeout", 1.5, script).status, (lab / "stepped").exists()) == (124, True)


def test_hang_detection_waits_for_a_debugger(lab):
    terminal = lab.terminal()
    script = lab.script(
        BEAT
        + """
    beat(5)
    threading.Timer(4, print, ["waited"]).start()
    breakpoint()
    beat(5)
    """
    )
    job = lab.start("--hang-timeout", 1, script, terminal=terminal)
    terminal.await_text("waited")
    terminal.type("c\r")
    assert job.wait().status == 0


def test_a_job_that_was_suspended_as_a_whole_has_not_hung(lab):
    job = lab.start("--hang-timeout", 1, lab.script(BEAT + "\n    while not (HERE / 'go').exists(): beat(1)"))
    job.await_event("group_progressed")
    job.signal_every_process(signal.SIGSTOP)
    lab.call("sleep", 4)
    os.kill(job.supervisor_pid, signal.SIGCONT)
    job.signal_every_process(signal.SIGCONT)
    (lab / "go").touch()
    assert job.wait().status == 0


@pytest.mark.parametrize("native", ["--native", "--no-native"])
def test_stacks_on_demand_even_with_the_gil_held(lab, native):
    script = lab.script("""
        import ctypes, rankwarden
        def holds_the_gil():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            mark(f"up{RANK}")
            libc.pthread_mutex_lock(mutex)
        def sleeps():
            mark(f"up{RANK}")
            time.sleep(1000)
        if RANK % 2:
            rankwarden.heartbeat()
        holds_the_gil() if RANK < 2 else sleeps()
    """)
    job = lab.start("--nproc-per-node", 4, "--grace", 0, script)
    lab.await_marks("up0", "up1", "up2", "up3")
    shown = lab.rankwarden("stacks", native).stdout
    assert "rank 1 (holding the GIL" in shown
    assert "ranks 2, 3 (2 processes)" in shown
    assert (shown.count("in holds_the_gil"), shown.count("in sleeps")) == (2, 1)
    assert ("libc.so" in shown) == (native == "--native")
    assert "inside/" not in shown
    assert not job.events("process_exited")
    job.signal(signal.SIGTERM).wait()


@pytest.mark.sweep
def test_status_marks_a_persistent_straggler(lab, each_backend):
    script = lab.torch_script("""
        join()
        while True:
            time.sleep(0.1 * (RANK == 1))
            step()
    """)
    job = lab.start("--nproc-per-node", 3, script)
    job.await_event("straggler")
    processes = json.loads(lab.rankwarden("status", "--json").stdout)["processes"]
    assert [each["rank"] for each in processes if each["straggler"]] == [1]
    job.signal(signal.SIGTERM).wait()


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    ("opening", "preparing"),
    [
        ("[dist.barrier() for _ in range(3)]", "print('shard'); time.sleep(0.1)"),
        ("[dist.broadcast(torch.ones(1), 0) for _ in range(150)]", "sys.stderr.write('.'); time.sleep(0.1)"),
        ("[dist.barrier() for _ in range(3)]", "sum(range(10**5))"),
    ],
    ids=["printing", "after many collectives", "computing"],
)
def test_preparing_data_before_the_first_step_is_no_hang(lab, each_backend, opening, preparing):
    script = lab.torch_script(f"""
        join()
        {opening}
        until = time.monotonic() + 3
        while RANK == 0 and time.monotonic() < until:
            {preparing}
        dist.barrier()
    """)
    assert lab.run("--nproc-per-node", 2, "--hang-timeout", 1, script).status == 0


def test_a_rank_that_spins_while_the_others_reduce_has_hung(lab, each_backend):
    script = lab.torch_script("""
        join()
        for number in range(10):
            while (RANK, number) == (1, 5):
                pass
            step()
    """)
    job = lab.run("--nproc-per-node", 2, "--hang-timeout", 1, script)
    assert (job.status, job.culprit["rank"]) == (124, 1)


def test_the_second_program_of_a_shell_has_a_start_up_of_its_own(lab):
    first = lab.script(BEAT + "\n    beat(5)", "first.py")
    second = lab.script(BEAT + "\n    time.sleep(2); beat(1)", "second.py")
    assert lab.run("--hang-timeout", 1, "--no-python", "sh", "-c", f"python {first} && python {second}").status == 0


def test_a_hang_that_was_cured_counts_neither_against_the_next_life_nor_in_its_failure(lab):
    code = """
    if not (HERE / "hung").exists():
        beat(5)
        mark("hung")
        idle()
    time.sleep(2)
    beat(5)
    sys.exit(42)
    """
    trainer = role("trainer", BEAT + code, on_failure="restart-self")
    job = lab.up(trainer, hang_timeout=1, fatal_exit_codes=[42], max_restarts=1).wait()
    assert (job.status, job.culprit["cause"], job.result["attempts"]) == (42, "exit", 1)
    assert len(job.events("group_hung")) == 1
    assert json.loads(lab.rankwarden("report", "--json").stdout)["attempts"][0]["failed"] > 3
