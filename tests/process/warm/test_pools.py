"""DataLoader workers that the supervisor launches."""

import json
import signal

import pytest

from harness import role

LOADERS = """
    import random, numpy
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
    TAG = "module"

    def tag_worker(index):
        global TAG
        TAG = f"{TAG} {index} {os.environ['SET_LATE']}"

    class Draws(Numbers):
        def __len__(self):
            return 12
        def __getitem__(self, index):
            info = get_worker_info()
            draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
            return [index, info.id, info.seed, TAG, __name__, *draws]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(10 * get_worker_info().id, 10 * get_worker_info().id + 3 + 4 * get_worker_info().id))

    class Broken(Draws):
        def __getitem__(self, index):
            raise KeyError(index)

    def epochs(dataset, count=2, **options):
        loader = DataLoader(dataset, batch_size=2, num_workers=2, worker_init_fn=tag_worker, **options)
        return [list(loader) for _ in range(count)]

    if __name__ == "__main__":
        torch.manual_seed(0)
        TAG, os.environ["SET_LATE"] = "main", "late"
        seen = [
            epochs(Draws(), shuffle=True, collate_fn=list, persistent_workers=True),
            epochs(Stream(), collate_fn=list, persistent_workers=True),
            [batch.tolist() for (batch,) in epochs(TensorDataset(torch.arange(9)), 1, drop_last=True)[0]],
        ]
        try:
            epochs(Broken(), 1)
        except KeyError as error:
            seen.append(str(error))
        print(json.dumps(seen))
"""


def test_pool_workers_behave_as_under_spawn(lab):
    script = lab.torch_script(LOADERS)
    pool, spawn = (lab.start("--loader-start", method, script) for method in ("pool", "spawn"))
    assert (pool.wait().status, spawn.wait().status) == (0, 0)
    assert json.loads(pool.stdout) == json.loads(spawn.stdout)
    assert "module 1 late" in pool.stdout
    assert not pool.log(0, "stderr").exists()


def loader_script(lab, on_item, loop, dataset="Numbers()", options="num_workers=2"):
    return lab.torch_script(f"""
        from torch.utils.data import DataLoader, IterableDataset, Subset
        class Stream(IterableDataset):
            def __iter__(self):
                return map(Numbers().__getitem__, range(100))
        def die_once(name):
            if not (HERE / name).exists():
                mark(name, os.getpid())
                os.kill(os.getpid(), signal.SIGKILL)
        def on_item(index):
            {on_item}
        if __name__ == "__main__":
            loader = DataLoader({dataset}, batch_size=4, {options})
            {loop}
    """)


def on_stop(action):
    # After a SIGTERM to every process, the supervisor sends the rank a second one. The handler must run only once.
    once = f"(signal.signal(signal.SIGTERM, lambda *_: None), {action})"
    return f"batches = iter(loader); next(batches); on_term(lambda: {once}); mark('up'); idle()"


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("flags", [[], ["--start", "cold"]], ids=["warm ranks", "cold ranks"])
def test_workers_are_the_supervisors_children_and_stop_between_the_ranks_and_the_sinks(lab, flags):
    loop = on_stop("note(sum(len(next(batches)) for _ in range(9)))")
    loader_script(lab, "mark(f'worker{index // 4 % 2}', f'{os.getpid()} {os.getppid()}')", loop)
    sink = """
        exists = lambda n: Path("/proc", (HERE / f"worker{n}").read_text().split()[0]).exists()
        on_term(lambda: note([exists(0), exists(1)]))
        idle()
    """
    job = lab.up(
        role("sink", sink, kind="sink"), role("rank", "", command="python job.py"), loader_start="pool", flags=flags
    )
    workers = [text.split() for text in lab.await_marks("worker0", "worker1", "up")[:2]]
    assert {int(parent) for _, parent in workers} == {job.supervisor_pid}
    children = json.loads(lab.rankwarden("status", "--json").stdout)["processes"][1]["children"]
    assert {str(child["pid"]) for child in children if "loader_worker" in child} == {pid for pid, _ in workers}
    job.signal(signal.SIGTERM).wait()
    assert lab.notes == ["36", "[False, False]"]


def test_a_sigterm_to_everyone_spares_pool_workers(lab):
    loop = on_stop("(await_mark('go'), note(len([next(batches) for _ in range(9)])))")
    job = lab.start("--loader-start", "pool", loader_script(lab, "pass", loop))
    lab.await_marks("up")
    job.signal_every_process(signal.SIGTERM)
    (lab / "go").touch()
    assert (job.wait().result["outcome"], job.events("worker_replaced")) == ("stopped", [])
    assert set(lab.notes) == {"9"}


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("persistent", [False, True])
def test_killed_workers_are_replaced_with_no_sample_lost_repeated_or_reordered(lab, persistent):
    script = loader_script(
        lab,
        "index in (0, 21, 22, 63) and die_once(f'died{index}')",
        "print([torch.cat(list(loader)).tolist() == list(range(64)) for _ in range(2)])",
        dataset="Subset(Numbers(), range(64))",
        options=f"num_workers=3, persistent_workers={persistent}",
    )
    job = lab.run("--loader-start", "pool", script)
    assert (job.status, job.stdout, job.result["attempts"]) == (0, "[True, True]\n", 1)
    assert len(job.events("worker_replaced")) == job.stderr.count("it was replaced") == 4


@pytest.mark.sweep
def test_workers_killed_at_any_moment_are_replaced(lab):
    loop = """import random; rng = random.Random(0)
            for epoch in range(3):
                batches, got = iter(loader), []
                for batch in batches:
                    got += batch.tolist()
                    if len(got) % 80 == 0:
                        time.sleep(rng.random() * 0.003)
                        os.kill(batches._workers[len(got) // 80 % 2].pid, signal.SIGKILL)
                print(got == list(range(800)))"""
    script = loader_script(lab, "pass", loop, "Subset(Numbers(), range(800))", "num_workers=2, persistent_workers=True")
    job = lab.run("--loader-start", "pool", script)
    assert (job.status, job.stdout) == (0, "True\n" * 3)
    assert len(job.events("worker_replaced")) >= 25


def test_an_item_that_keeps_killing_workers_fails_the_rank_and_is_named(lab):
    script = loader_script(
        lab, "index == 21 and os.kill(os.getpid(), signal.SIGSEGV)", "[note(batch[0].item()) for batch in loader]"
    )
    job = lab.run("--loader-start", "pool", script)
    assert (job.culprit["cause"], lab.notes) == ("loader", ["0", "4", "8", "12", "16"])
    assert "indices [20, 21, 22, 23]" in job.culprit["message"]
    assert "in on_item" in job.culprit["traceback"]


def renaming(old, new):
    """Code that gives a parameter of torch's worker loop another name, as a release of torch might."""
    return (
        "import inspect; loop = torch.utils.data._utils.worker._worker_loop; known = inspect.signature(loop); "
        f"renamed = [p.replace(name={new!r}) if p.name == {old!r} else p for p in known.parameters.values()]; "
        "loop.__signature__ = known.replace(parameters=renamed)"
    )


def test_workers_are_replaced_whatever_torch_calls_its_version(lab):
    loop = "torch.__version__ = '9.0.0'; print(torch.cat(list(loader)).tolist() == list(range(16)))"
    script = loader_script(lab, "index == 9 and die_once('died')", loop, "Subset(Numbers(), range(16))")
    job = lab.run("--loader-start", "pool", script)
    assert (job.stdout, len(job.events("worker_replaced"))) == ("True\n", 1)


@pytest.mark.parametrize(
    ("dataset", "setup", "reason"),
    [("Stream()", "pass", "iterable dataset"), ("Numbers()", renaming("shared_seed", "cursor"), "its workers cursor")],
    ids=["an iterable dataset", "an unknown parameter"],
)
def test_where_healing_cannot_be_exact_the_rank_fails(lab, dataset, setup, reason):
    job = lab.run(
        "--loader-start",
        "pool",
        loader_script(lab, "index == 9 and die_once('died')", f"{setup}; list(loader)", dataset),
    )
    assert (job.culprit["cause"], job.events("worker_replaced")) == ("loader", [])
    assert reason in job.culprit["message"]


def test_what_cannot_be_pickled_is_named(lab):
    loop = """import threading
            loader.dataset.lock = threading.Lock()
            try:
                iter(DataLoader(Numbers(), num_workers=1, collate_fn=lambda batch: batch))
            except RuntimeError as error:
                print(error)
            iter(loader)"""
    job = lab.run("--loader-start", "pool", loader_script(lab, "pass", loop))
    assert "cannot pickle the DataLoader's collate_fn, <lambda>" in job.stdout
    assert "cannot pickle the DataLoader's dataset, Numbers" in job.culprit["message"]


def test_a_worker_starts_afresh_if_the_rank_has_changed_what_its_libraries_read(lab):
    loop = """os.environ["TORCHDYNAMO_VERBOSE"] = os.environ["TORCH_SHOW_CPP_STACKTRACES"] = "1"
            print(next(iter(loader)).tolist())"""
    script = loader_script(
        lab, "note(Path('/proc/self/cmdline').read_text().count('pool.worker'))", loop, options="num_workers=1"
    )
    job = lab.run("--loader-start", "pool", script)
    assert (job.stdout, set(lab.notes)) == ("[0, 1, 2, 3]\n", {"1"})


def test_a_hung_pool_worker_is_named(lab):
    loop = "import rankwarden; [rankwarden.heartbeat() for batch in loader]"
    job = lab.run("--loader-start", "pool", "--hang-timeout", 3, loader_script(lab, "index == 21 and idle()", loop))
    assert (job.status, job.culprit["cause"]) == (124, "loader")
    assert "DataLoader worker 1" in job.culprit["message"]


TRACKER = """
    import grpc
    from concurrent.futures import ThreadPoolExecutor
    echo = {"Log": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("Tracker", echo)])
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    idle()
"""
TRAINER = """
    import functools, threading, grpc, rankwarden, torch

    @functools.cache
    def log():
        channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
        return channel.unary_unary("/Tracker/Log")

    class Logged(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            return len(log()(b"item"))

    def chatter():
        while not done:
            log()(b"metric")

    if __name__ == "__main__":
        done = False
        log()(b"start")
        threading.Thread(target=chatter, daemon=True).start()
        for epoch in range(int(sys.argv[2])):
            rankwarden.heartbeat()
            list(torch.utils.data.DataLoader(Logged(), num_workers=4))
        done = True
"""


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "epochs"), [("script", 10**6), ("pool", 8)])
def test_workers_forked_beside_a_busy_grpc_channel_hang_and_pool_workers_do_not(lab, method, epochs):
    job = lab.up(
        role(
            "tracker", TRACKER, kind="sink", command="python tracker.py ${port.p}", ready={"tcp": "127.0.0.1:${port.p}"}
        ),
        role("rank", TRAINER, command=f"python rank.py ${{port.p}} {epochs}"),
        loader_start=method,
        hang_timeout=4 if method == "script" else 60,
        grace=1,
    ).wait()
    assert job.stderr.count("forked with gRPC threads live") == (method == "script")
    if method == "pool":
        assert job.status == 0
    else:
        assert job.culprit["cause"] == "loader"
        assert "--loader-start pool" in job.culprit["advice"]


def test_a_worker_with_nothing_left_to_finalize_does_not_free_the_libraries(lab):
    hook = "import ctypes; c = ctypes.CDLL(None); getattr(c, '__cxa_atexit')(c.puts, text := b'full exit', None)"
    lab.file("site-packages/einops.py", hook + "; ctypes.pythonapi.Py_IncRef(ctypes.py_object(text))")
    loop = "if __name__ == '__main__':\n    list(torch.utils.data.DataLoader(range(4), num_workers=2))"
    script = lab.file("job.py", "import einops, torch\n" + loop)
    job = lab.run("--loader-start=pool", script, env={"PYTHONPATH": str(lab / "site-packages")})
    assert (job.status, job.stdout) == (0, "full exit\n")
