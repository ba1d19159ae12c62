"""The store at MASTER_PORT: the launcher serves it, it outlives rank 0, and it is empty in each attempt."""

import os
import signal
import socket
import sys
import venv

import psutil
import pytest

from harness import wait_for
from rankwarden.system import procfs

SUM = """
    def show_sum(group=None):
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        note(f"sum {int(total)}")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def store_servers(job):
    children = psutil.Process(job.supervisor_pid).children()
    commands = {each: " ".join(procfs.command_line(each.pid)) for each in children}
    return [each for each, command in commands.items() if "rankwarden-store" in command or "server.py" in command]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("flags", [[], ["--start=cold"], ["--no-probe"]], ids=["warm", "cold", "no probe"])
def test_the_store_outlives_rank_0(lab, flags):
    script = lab.torch_script(
        SUM
        + """
    dist.init_process_group("gloo")
    dist.barrier()
    if RANK != 0:
        await_mark("rank 0 has gone")
    scorers = dist.new_group([1, 2])
    if RANK != 0:
        show_sum(scorers)
        dist.barrier(scorers)
    dist.destroy_process_group()
    """
    )
    job = lab.start("--nproc-per-node=3", *flags, script)
    assert job.await_event("process_exited")["rank"] == 0
    (lab / "rank 0 has gone").touch()
    assert (job.wait().status, lab.notes) == (0, ["sum 2"] * 2)


def test_a_script_that_sets_the_port_of_a_c10d_endpoint_has_a_store_that_outlives_rank_0(lab):
    script = lab.torch_script("""
        os.environ["MASTER_PORT"] = sys.argv[1]
        join()
        if RANK == 1:
            await_mark("rank 0 has gone")
            dist.distributed_c10d._get_default_store().add("key", 1)
    """)
    port = free_port()
    job = lab.start("--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}", script, port)
    job.await_event("process_exited")
    (lab / "rank 0 has gone").touch()
    assert job.wait().status == 0


def test_a_group_can_be_made_again_whoever_comes_first_and_at_any_size(lab):
    script = lab.torch_script(
        SUM
        + """
    for phase, size in enumerate([3, 3, 2, 3]):
        if RANK < size:
            if RANK == phase % size:
                await_mark(*(f"{phase}.{other}" for other in range(size) if other != RANK))
            mark(f"{phase}.{RANK}")
            dist.init_process_group("gloo", rank=RANK, world_size=size, timeout=timedelta(seconds=60))
            show_sum()
            dist.barrier()
            dist.destroy_process_group()
    """
    )
    assert (lab.run("--nproc-per-node=3", script).status, sorted(lab.notes)) == (0, ["sum 2"] * 2 + ["sum 3"] * 9)


def test_each_phase_of_a_wrapper_gets_a_working_group(lab):
    script = lab.torch_script(SUM + "\n    join(); show_sum(); dist.barrier(); dist.destroy_process_group()")
    job = lab.run("--nproc-per-node=2", "--no-python", "bash", "-ec", f"python {script}; python {script}")
    assert (job.status, lab.notes) == (0, ["sum 2"] * 4)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("fixed", [False, True], ids=["free port", "given port"])
def test_any_client_finds_an_empty_store_in_each_attempt_and_one_process_serves_them_all(lab, fixed):
    script = lab.torch_script("""
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        mark(f"count{ATTEMPT}", store.add("count", 1))
        await_mark(f"go{ATTEMPT}")
        sys.exit(ATTEMPT < 2)
    """)
    job = lab.start("--max-restarts=2", "--max-backoff=0", *[f"--master-port={free_port()}"] * fixed, script)
    servers = set()
    for attempt in range(3):
        assert lab.await_marks(f"count{attempt}") == ["1"]
        servers.update(each.pid for each in store_servers(job))
        (lab / f"go{attempt}").touch()
    assert (job.wait().status, len(servers)) == (0, 1)


def test_a_script_may_serve_stores_on_ports_of_its_own(lab):
    script = lab.torch_script(
        SUM
        + """
    def engine(index, port):
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=index, world_size=2)
        show_sum()
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(engine, (sys.argv[1],), nprocs=2, start_method="fork")
        os.environ["MASTER_PORT"] = sys.argv[2]
        dist.init_process_group("gloo")
        show_sum()
    """
    )
    assert (lab.run(script, free_port(), free_port()).status, lab.notes) == (0, ["sum 2", "sum 2", "sum 1"])


def test_a_launcher_inside_a_rank_may_be_given_that_ranks_master_port(lab):
    script = lab.torch_script(SUM + "\n    join(); show_sum(); dist.barrier()")
    inner = f"rankwarden run --nproc-per-node=2 --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT {script}"
    assert (lab.run("--no-python", "sh", "-c", inner).status, lab.notes) == (0, ["sum 2"] * 2)


def test_a_store_that_the_script_already_serves_is_joined(lab):
    script = lab.torch_script(
        SUM
        + """
    if RANK == 0:
        own = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{sys.argv[1]}", rank=RANK, world_size=2)
    show_sum()
    dist.barrier()
    """
    )
    assert (lab.run("--nproc-per-node=2", script, free_port()).status, lab.notes) == (0, ["sum 2"] * 2)


def test_a_short_timeout_is_not_spent_on_the_servers_start(lab):
    script = lab.torch_script("""
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=0.2)))
        print(store.timeout.total_seconds())
    """)
    job = lab.run("--start=cold", script)
    assert (job.status, job.stdout, "c10d" in job.stderr) == (0, "0.2\n", False)


def test_a_signal_to_every_process_leaves_the_store_to_a_rank_that_saves(lab):
    script = lab.torch_script("""
        store, _, _ = next(dist.rendezvous("env://"))
        store.set("key", "kept")
        on_term(lambda: (await_mark("all signalled"), note(store.get("key").decode())))
        mark("up")
        idle()
    """)
    job = lab.start(script)
    lab.await_marks("up")
    (server,) = store_servers(job)
    for signum in (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
        server.send_signal(signum)
    job.signal_every_process(signal.SIGTERM)
    (lab / "all signalled").touch()
    assert (job.wait().result["outcome"], lab.notes) == ("stopped", ["kept"])


def test_a_server_that_dies_is_named_and_replaced(lab):
    script = lab.torch_script("""
        store, _, _ = next(dist.rendezvous("env://"))
        mark("up")
        await_mark("killed")
        store.add("key", 1)
    """)
    job = lab.start("--max-restarts=1", script)
    lab.await_marks("up")
    store_servers(job)[0].kill()
    job.await_event("store_lost")
    (lab / "killed").touch()
    assert (job.wait().status, job.result["attempts"]) == (0, 2)
    assert "the ranks' store has died" in job.stderr


@pytest.mark.parametrize(
    ("flags", "env", "runs"),
    [([], {}, 2), (["--ranks-store=rank0"], {}, 1), ([], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, 1)],
    ids=["unasked", "flag", "torch's variable"],
)
def test_a_script_that_listens_at_master_port_is_given_it(lab, flags, env, runs):
    script = lab.script("""
        import socket
        note(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
        socket.create_server(("", int(os.environ["MASTER_PORT"])))
    """)
    job = lab.run(*flags, script, env=env)
    assert (job.status, job.result["attempts"], lab.notes) == (0, 1, ["True", "False"][-runs:])
    assert ("--ranks-store rank0" in job.stderr) == (runs == 2)


def test_master_port_accepts_connections_from_the_start_and_a_job_without_torch_starts_no_server(lab):
    job = lab.start(lab.script("mark('port', os.environ['MASTER_PORT']); await_mark('go')"))
    port = int(lab.await_marks("port")[0])
    assert store_servers(job) == []
    socket.create_connection(("127.0.0.1", port)).close()
    wait_for(lambda: store_servers(job), "the server")
    (lab / "go").touch()
    assert (job.wait().status, "warning" in job.stderr) == (0, False)


def test_if_only_the_script_can_find_torch_rank_0_serves_the_store(lab):
    venv.create(lab / "bare", symlinks=True)
    lab.file("hides/torch.py", "raise ImportError('not here')")
    script = lab.script(f"""
        import socket
        if not (HERE / "scanned").exists():
            with socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))) as scanner:
                scanner.sendall(b"GET /")
                scanner.recv(1)
            mark("scanned")
        sys.path[:0] = {[entry for entry in sys.path if entry.endswith("site-packages")]!r}
        import torch.distributed as dist
        note(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
        dist.init_process_group("gloo")
    """)
    env = {"PYTHON_EXEC": os.fspath(lab / "bare/bin/python"), "PYTHONPATH": os.fspath(lab / "hides")}
    job = lab.run("--start=cold", script, env=env)
    assert (job.status, lab.notes) == (0, ["True", "False"])
    assert "no Python that the launcher can run has torch" in job.stderr
