"""The final summary names the process that caused a failure, and why."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import require_root


def faulty(lab, fault, ranks=3, before="", timeout=300, flags=()):
    """Rank 1 runs `fault` at its sixth step."""
    script = lab.torch_script(f"""
        import atexit, ctypes
        {before}
        def fault():
            {fault}
        join({timeout})
        for number in range(10**6):
            if (RANK, number) == (1, 5):
                fault()
            step()
    """)
    return lab.start("--nproc-per-node", ranks, *flags, script)


def verdict(job):
    return job.wait().status, job.culprit["rank"], job.culprit["cause"]


def test_a_slow_rank_that_raises_is_blamed_and_not_the_peers_that_lose_it_first(lab, each_backend):
    script = lab.torch_script("""
        join()
        try:
            for number in range(10**6):
                if (RANK, number) == (2, 5):
                    raise ValueError("bad batch")
                step()
        finally:
            if RANK == 2:
                dist.destroy_process_group()
                time.sleep(1000)
    """)
    job = lab.run("--nproc-per-node", 4, script)
    assert verdict(job) == (1, 2, "exception")
    assert bool(re.search("Connection (closed by peer|reset)", job.stderr)) == (each_backend == "gloo")
    last_screen = "\n".join(job.stderr.splitlines()[-30:])
    assert 'raise ValueError("bad batch")' in last_screen
    assert "victims: ranks 0, 1, 3" in last_screen


def test_a_rank_that_raises_and_then_blocks_in_an_exit_hook(lab, each_backend):
    job = faulty(lab, "atexit.register(idle); raise ValueError('bad batch')", flags=["--grace", 5])
    assert verdict(job) == (1, 1, "exception")
    assert "stuck while exiting" in job.culprit["message"]
    assert "in idle" in job.stderr
    names = [(entry["event"], entry["rank"]) for entry in job.events("process_exited", "process_killed")]
    assert names[2:] == [("process_killed", 1), ("process_exited", 1)]


def test_a_slow_exit_with_a_code_is_still_the_cause(lab, each_backend):
    # On NCCL the script would never get past destroying its group.
    leave = "dist.destroy_process_group(); " * (each_backend == "gloo")
    job = faulty(lab, f"{leave}atexit.register(time.sleep, 2); sys.exit(7)")
    assert verdict(job) == (7, 1, "exit")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_from_outside(lab, each_backend, signum):
    job = faulty(lab, "mark('victim', os.getpid())", ranks=2)
    os.kill(int(lab.await_marks("victim")[0]), signum)
    assert verdict(job) == (128 + signum, 1, "signal")
    assert f"killed by {signum.name}, which rankwarden did not send" in job.stderr


def test_a_segfault_shows_its_python_line(lab, each_backend):
    job = faulty(lab, "ctypes.string_at(0)", ranks=2)
    assert verdict(job) == (139, 1, "signal")
    assert re.search(r"in fault\n    \|     ctypes.string_at\(0\)", job.stderr)


def test_a_segfault_under_a_shell(lab):
    lab.script("import ctypes; ctypes.string_at(0)")
    job = lab.run("--no-python", "sh", "-c", "python job.py; exit $?")
    assert verdict(job) == (139, 0, "signal")
    assert "ctypes.string_at(0)" in job.culprit["traceback"]


@pytest.fixture
def small_memory(lab):
    """A command prefix that enters a memory cgroup of 200 MiB."""
    require_root()
    cgroups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = "memory" in cgroups
    parent = Path("/sys/fs/cgroup/memory" + cgroups["memory"] if v1 else "/sys/fs/cgroup")
    if not os.access(parent, os.W_OK):
        pytest.skip("no memory cgroup can be made here")
    cgroup = parent / lab.folder.name
    cgroup.mkdir()
    (cgroup / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(200 * 2**20))
    yield ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"]
    cgroup.rmdir()


@pytest.mark.parametrize("container", [[], ["unshare", "--pid", "--fork", "--mount-proc"]], ids=["log", "counter"])
def test_oom_is_said_only_with_evidence(lab, small_memory, container):
    script = lab.script("""
        hoard = []
        while ATTEMPT == 0:
            hoard.append(b"x" * 2**24)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = lab.run("--max-restarts", 1, script, prefix=small_memory + container)
    first, second = (past["culprit"] for past in job.result["history"])
    assert (first["cause"], second["cause"]) == ("oom", "signal")
    assert "ask for more memory" in first["advice"]


def loader_job(lab, fault, *flags):
    script = lab.torch_script(f"""
        def on_item(index):
            if (RANK, index) == (1, 11):
                mark("worker", os.getpid())
                {fault}
        join()
        for batch in torch.utils.data.DataLoader(Numbers(), num_workers=2):
            step()
    """)
    job = lab.run("--nproc-per-node", 2, *flags, script)
    assert (job.culprit["rank"], job.culprit["cause"]) == (1, "loader")
    assert f"DataLoader worker 1 (pid {(lab / 'worker').read_text()})" in job.culprit["message"]
    return job


def test_a_killed_loader_worker_and_its_rank_are_named(lab, each_backend):
    assert loader_job(lab, "os.kill(os.getpid(), signal.SIGKILL)").status == 1


def test_a_loader_worker_that_sleeps_for_ever_and_its_rank_are_named(lab, each_backend):
    job = loader_job(lab, "time.sleep(1000)", "--hang-timeout", 3)
    assert job.status == 124
    assert "in on_item" in job.culprit["traceback"]


def test_a_full_dev_shm_gets_advice(lab):
    require_root()
    script = lab.torch_script("next(iter(torch.utils.data.DataLoader([torch.ones(2**20)] * 9, num_workers=1)))")
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    assert "advice: /dev/shm is full" in lab.run(script, prefix=small).stderr


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("time.sleep(1000)", "waiting for it in a collective"),
        # The signal that takes a stack cuts the sleep short.
        ("while True: ctypes.PyDLL(None).sleep(1000)", "it holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "paused"),
    ],
)
def test_the_rank_that_hangs_is_the_culprit(lab, each_backend, fault, reason):
    job = faulty(lab, fault, flags=["--hang-timeout", 3])
    assert verdict(job) == (124, 1, "hang")
    assert reason in job.culprit["message"]
    assert reason == "paused" or fault in job.culprit["traceback"]
    assert len(job.result["victims"]) == 2


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("fault", ["time.sleep(1000)", "re.match('(a*)*b', 'a' * 99)"])
def test_so_is_one_that_the_others_time_out_waiting_for(lab, each_backend, fault):
    job = faulty(lab, fault, before="import re", timeout=3)
    assert verdict(job) == (124, 1, "hang")
    assert fault in job.culprit["traceback"]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "fault",
    [
        "sys.exit(0)",
        "os._exit(0)",
        "dist.destroy_process_group(); time.sleep(1000)",
        # Its child keeps its sockets open, so the others get no error, as under NCCL.
        "os.fork() and sys.exit(0); idle()",
    ],
)
def test_a_rank_that_leaves_early_is_the_culprit(lab, each_backend, fault):
    assert verdict(faulty(lab, fault)) == (1, 1, "early_exit")


def test_a_rank_that_only_works_longer_than_its_peers_is_left_alone(lab, each_backend):
    script = lab.torch_script("""
        join()
        for _ in range(5):
            step()
        if RANK == 0:
            time.sleep(7)  # Longer than the hang timeout, and than the wait allowed after a peer has exited.
    """)
    assert lab.run("--nproc-per-node", 2, "--hang-timeout", 2, script).status == 0
