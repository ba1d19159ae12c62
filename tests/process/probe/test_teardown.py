"""The order of things inside a process as it ends, its DataLoader workers, and its shared memory."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from harness import ROOT, role, wait_for

ORDERED = """
    import atexit, logging, multiprocessing, threading, rankwarden, wandb
    from torch.distributed import rpc

    def state(who):
        workers = len(multiprocessing.active_children())
        note(f"{who}: workers {workers} rpc {rpc._is_current_rpc_agent_set()} group {dist.is_initialized()}")

    class Sink(logging.Handler):
        def close(self):
            state("logging")

    atexit.register(state, "oldest hook")
    join()
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{HERE}/rpc")
    rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    logging.getLogger().addHandler(Sink())
    wandb.init(state)
    for stage in ("sink", "rpc", "pool", "rank"):
        rankwarden.on_shutdown(lambda stage=stage: state(f"{stage} hook"), stage)
    batches = iter(torch.utils.data.DataLoader(Numbers(), num_workers=2))
    next(batches)
    threading.Thread(target=lambda: (threading.main_thread().join(), state("thread"))).start()
"""


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1), ("mark('up'); idle()", -15)])
def test_the_order_inside_a_process(lab, ending, status):
    lab.file("wandb.py", "import atexit\ndef init(state): atexit.register(lambda: state('tracker'))")
    job = lab.start(lab.torch_script(f"{ORDERED}\n    {ending}"))
    if status < 0:
        lab.await_marks("up")
        job.signal(signal.SIGTERM)
    assert job.wait().status == status
    assert lab.notes == [
        *(f"{who}: workers 2 rpc True group True" for who in ("thread", "oldest hook", "rank hook", "pool hook")),
        "rpc hook: workers 0 rpc True group True",
        *(f"{who}: workers 0 rpc False group False" for who in ("sink hook", "tracker", "logging")),
    ]


def test_the_functions_are_harmless_with_no_supervisor(lab):
    script = lab.script("""
        import rankwarden
        rankwarden.on_shutdown(lambda: print("sink"), "sink")
        rankwarden.on_shutdown(lambda: 1 / 0)
        rankwarden.heartbeat(3)
        print(rankwarden.should_stop())
        os.kill(os.getpid(), signal.SIGTERM)
        print(rankwarden.should_stop())
    """)
    done = lab.call("python", script)
    assert (done.returncode, done.stdout) == (0, "False\nTrue\nsink\n")
    assert "ZeroDivisionError" in done.stderr
    assert "inside/" not in done.stderr


def test_after_a_clean_finish_threads_and_hooks_take_as_long_as_they_need(lab):
    script = lab.script("""
        import atexit, threading, rankwarden
        rankwarden.heartbeat()
        threading.Thread(target=lambda: (time.sleep(2), note("thread"))).start()
        atexit.register(lambda: (time.sleep(2), note("hook")))
    """)
    job = lab.run("--grace", 0.1, "--hang-timeout", 1, script)
    assert (job.status, lab.notes) == (0, ["thread", "hook"])


SLOW_DESTRUCTOR = """
    class Upload:
        def __del__(self, exists=os.path.exists, sleep=time.sleep):
            while not exists("go"):
                sleep(0.05)
    upload = Upload()
"""


def test_a_slow_destructor_gets_one_warning_with_its_stack_and_the_status_stands(lab):
    endings = {"pass": 0, "raise SystemExit(3)": 3}
    jobs = [
        lab.start("--grace", 1, lab.script(f"{SLOW_DESTRUCTOR}\n    {each}", f"{len(each)}.py")) for each in endings
    ]
    wait_for(lambda: all("in __del__" in job.stderr or job.process.poll() is not None for job in jobs))
    (lab / "go").touch()
    assert [job.wait().status for job in jobs] == list(endings.values())
    assert [job.stderr.count("has been in its destructors") for job in jobs] == [1, 1]


def test_the_users_own_limit_ends_it_and_that_is_no_success(lab):
    job = lab.run("--exit-timeout", 0.5, lab.script(SLOW_DESTRUCTOR))
    assert (job.status, len(job.result["cut_short"])) == (137, 1)
    assert "stuck while exiting" in job.culprit["message"]


def test_a_proven_deadlock_in_a_destructor_is_ended(lab):
    script = lab.script("""
        import threading, rankwarden
        rankwarden.heartbeat()
        class Deadlock:
            def __del__(self, lock=threading.Lock()):
                with lock, lock:
                    pass
        held = Deadlock()
    """)
    job = lab.run(script)
    assert (job.status, "stuck in a destructor" in job.stderr) == (137, True)


def test_a_slow_teardown_of_ours_costs_neither_finalization_nor_the_status(lab):
    script = lab.torch_script("""
        join()
        destroy = dist.distributed_c10d.destroy_process_group
        dist.distributed_c10d.destroy_process_group = lambda: (time.sleep(3.5), destroy(), note("destroyed"))
        raise SystemExit(3)
    """)
    assert (lab.run(script).status, lab.notes) == (3, ["destroyed"])


def test_a_destructor_still_has_the_process_group(lab):
    script = lab.torch_script("""
        join()
        class Reporter:
            def __del__(self):
                print(dist.get_world_size())
                dist.destroy_process_group()
        reporter = Reporter()
        reporter.cycle = reporter
        __import__("gc").collect()
        del reporter  # Left for the collection that Python makes after the exit hooks.
    """)
    job = lab.run("--start", "cold", script)
    assert (job.status, job.stdout, "Exception ignored" in job.stderr) == (0, "1\n", False)


def test_a_program_that_a_destructor_starts_inherits_no_ignored_signal(lab):
    script = lab.script("""
        class Sync:
            def __del__(self, system=os.system):
                system("grep -E 'SigIgn|SigBlk' /proc/self/status")
        sync = Sync()
    """)
    assert lab.run(script).stdout == lab.run("--no-probe", script).stdout != ""


def test_a_workers_own_handler_is_waited_for_after_a_clean_finish(lab):
    script = lab.torch_script("""
        def prepare(_):
            on_term(lambda: (time.sleep(1.5), note("flushed")))
        batches = iter(torch.utils.data.DataLoader(Numbers(), num_workers=1, worker_init_fn=prepare))
        next(batches)
    """)
    assert (lab.run(script).status, lab.notes) == (0, ["flushed"])


RPC_IN_FLIGHT = """
    import operator, torch
    from torch.distributed import rpc
    rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=2)
    rpc.rpc_sync(f"worker{1 - RANK}", operator.add, (1, 2))
    calls = [rpc.rpc_async(f"worker{1 - RANK}", time.sleep, (0.02,)) for _ in range(100)]
"""


def test_rpc_calls_in_flight_at_the_end_do_not_abort_the_process(lab):
    """`make bench ONLY=rpc_exit` repeats this 50 times, beside torchrun."""
    job = lab.run("--nproc-per-node", 2, lab.script(RPC_IN_FLIGHT))
    assert [entry["status"] for entry in job.events("process_exited")] == [0, 0]
    assert "Error" not in job.stderr


def test_teardown_does_not_wait_for_a_dead_rpc_peer(lab):
    script = lab.script(RPC_IN_FLIGHT + "\n    mark(f'up{RANK}', os.getpid()); idle()")
    job = lab.start("--nproc-per-node", 2, "--grace", "1h", script)
    os.kill(int(lab.await_marks("up0", "up1")[0]), signal.SIGKILL)
    assert (job.wait().culprit["rank"], job.result["cut_short"]) == (0, [])


def test_a_parameter_server_may_finish_its_own_work_after_the_trainers(lab):
    meet = "from torch.distributed import rpc; rpc.init_rpc(str(RANK), rank=RANK, world_size=2); rpc.shutdown()"
    job = lab.up(
        role("ps", meet + "; await_mark('go'); mark('saved')", kind="rpc"), role("rank", meet), framework="torch-rpc"
    )
    job.await_event("leftovers_lingering")
    (lab / "go").touch()
    assert (job.wait().status, (lab / "saved").exists()) == (0, True)


def test_sigterm_to_every_process_still_lets_the_checkpoint_finish(lab):
    training = [ROOT / "examples/ddp_train.py", "--checkpoint=model.pt", "--steps=1000000", "--save-every=1000000"]
    job = lab.start("--nproc-per-node", 2, "--max-restarts", 2, *training, "--step-time=0.05")
    wait_for(lambda: "step 10 " in job.stdout)
    processes = json.loads(lab.rankwarden("status", "--json").stdout)["processes"]
    assert [[child.get("loader_worker") for child in rank["children"]] for rank in processes] == [[0, 1], [0, 1]]
    assert all(rank["step"] >= 1 for rank in processes)
    job.signal_every_process(signal.SIGTERM)
    result = job.wait().result
    assert (result["outcome"], result["attempts"], result["history"], result["cut_short"]) == ("stopped", 1, [], [])
    assert torch.load(lab / "model.pt")["step"] >= 10
    assert [entry["status"] for entry in job.events("process_exited")] == [0, 0]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_shielded_worker_still_obeys_its_rank_and_can_end_its_own_children(lab, method):
    script = lab.torch_script("""
        def on_item(index):
            if index == 0:
                decoder = subprocess.Popen(["sleep", "1000"])
                decoder.terminate()
                note(decoder.wait())

        if __name__ == "__main__":
            batches = iter(torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context=sys.argv[1]))
            next(batches)
            (worker,) = batches._workers
            subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"])
            note(sum(next(batches).item() for _ in range(10)))
            worker.terminate()
            worker.join()
            note(worker.exitcode)
    """)
    job = lab.run(script, method, env={"OMP_NUM_THREADS": "1"} if method == "forkserver" else {})
    assert (job.status, lab.notes) == (0, ["-15", "55", "0"])


def test_the_blocked_workers_of_a_killed_rank_do_not_use_up_the_grace(lab):
    script = lab.torch_script("""
        def on_item(index):
            os.kill(os.getppid(), signal.SIGKILL)
            idle()
        next(iter(torch.utils.data.DataLoader(Numbers(), num_workers=1)))
    """)
    assert lab.run("--grace", "1h", script).status == 137


SHOULD_STOP = """
    import random, rankwarden
    step = 0
    while not rankwarden.should_stop():
        step += 1
        if step == 3:
            mark(f"up{ATTEMPT}-{RANK}", os.getpid())
        time.sleep(random.random() * 0.004)
    note(f"{ATTEMPT} {step}")
"""


@pytest.mark.sweep
def test_should_stop_turns_true_at_the_same_step_fifty_times(lab):
    script = lab.script(SHOULD_STOP)
    for trial in range(50):
        job = lab.start("--nproc-per-node", 3, *["--no-probe"] * (trial % 10 == 9), script)
        pids = lab.await_marks("up0-0", "up0-1", "up0-2")
        # To rankwarden, to one rank alone, or to everyone.
        [job.signal, lambda signum, pids=pids: os.kill(int(pids[1]), signum), job.signal_every_process][trial % 3](
            signal.SIGTERM
        )
        assert job.wait().result["outcome"] == "stopped"
        assert (len(lab.notes), len(set(lab.notes))) == (3, 1)
        for path in [lab / "notes", *lab.folder.glob("up0-*")]:
            path.unlink()


def test_should_stop_agrees_while_a_rank_waits_in_a_collective(lab):
    script = lab.torch_script("""
        import rankwarden
        join()
        steps = 0
        while not rankwarden.should_stop():
            steps += 1
            if (RANK, steps) == (1, 5):
                mark("slow")
                await_mark("go")
            step()
        note(steps)
    """)
    job = lab.start("--nproc-per-node", 2, script)
    lab.await_marks("slow")
    job.signal(signal.SIGTERM).await_event("process_signalled", count=2)
    (lab / "go").touch()
    assert (job.wait().result["cut_short"], len(lab.notes), len(set(lab.notes))) == ([], 2, 1)


def test_the_survivors_of_a_failure_stop_together_and_the_job_restarts(lab):
    job = lab.start(
        "--nproc-per-node", 3, "--max-restarts", 1, lab.script("\n    ATTEMPT and sys.exit()" + SHOULD_STOP)
    )
    os.kill(int(lab.await_marks("up0-0", "up0-1", "up0-2")[0]), signal.SIGKILL)
    assert (job.wait().status, len(lab.notes), len(set(lab.notes))) == (0, 2, 1)


@pytest.fixture
def shm(lab):
    yield lambda: sorted(
        path.name.removeprefix(lab.folder.name) for path in Path("/dev/shm").glob(f"{lab.folder.name}*")
    )
    for path in Path("/dev/shm").glob(f"{lab.folder.name}*"):
        path.unlink()


def test_shared_memory_of_killed_ranks_is_reclaimed_and_nothing_else(lab, shm):
    Path(f"/dev/shm/{lab.folder.name}-bystander").write_bytes(b"x" * 64)
    script = lab.script("""
        from multiprocessing import resource_tracker
        from multiprocessing.shared_memory import SharedMemory
        prefix = HERE.name
        held = [SharedMemory(f"{prefix}-leak", create=True, size=64), SharedMemory(f"{prefix}-bystander")]
        if ATTEMPT == 0:
            Path(f"/dev/shm/{prefix}-saved").write_text("a checkpoint")
            held += [SharedMemory(f"{prefix}-{name}", create=True, size=64) for name in ("cache", "released")]
            resource_tracker.unregister(f"/{prefix}-released", "shared_memory")
        os.kill(resource_tracker._resource_tracker._pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = lab.run("--max-restarts=4", "--max-backoff=0", "--keep-shm=*-cache", script)
    assert [past["culprit"]["cause"] for past in job.result["history"]] == ["signal"] * 5
    assert shm() == ["-bystander", "-cache", "-released", "-saved"]


def test_torchs_shared_memory_is_reclaimed(lab):
    script = lab.torch_script("""
        import psutil
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared = torch.ones(10).share_memory_()
        print(*Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))
        for manager in psutil.Process().children():
            manager.kill()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    (segment,) = lab.run(script).stdout.split()
    assert not Path(segment).exists()


def test_a_data_loader_works_after_the_script_has_replaced_threads_functions(lab):
    """As gevent's `patch_all` does. Its threads would not run while a worker waits in native code."""
    script = lab.script("""
        import _thread, threading
        _thread.start_new_thread = lambda *arguments: note("replaced function called")
        import torch
        print(list(torch.utils.data.DataLoader(range(2), num_workers=1, timeout=60, collate_fn=list)))
    """)
    job = lab.run("--start=cold", script)
    assert (job.status, job.stdout, lab.notes) == (0, "[[0], [1]]\n", [])
