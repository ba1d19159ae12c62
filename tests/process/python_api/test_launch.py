"""What `rankwarden.launch` runs, and what it gives back. The functions are local, so that ranks import no test."""

import gc
import importlib.util
import json
import os
import pickle
import socket
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import rankwarden
from harness import Job, descendants


def test_a_closure_gives_each_ranks_value_with_the_callers_path_folder_and_streams(here, monkeypatch, capsys):
    here.file("library/mine.py", "FACTOR = 10")
    monkeypatch.syspath_prepend(here / "library")
    here.file("extra/other.py", "")
    monkeypatch.setattr(sys, "argv", ["sweep.py", "--lr", "3"])
    offset, large = 5, os.urandom(20 * 2**20)

    def scale(data):
        import mine
        import other  # noqa: F401

        rank = int(os.environ["RANK"])
        print(f"out {rank} \u00e9")
        print(f"err {rank}", file=sys.stderr)
        return rank * mine.FACTOR + offset, os.getcwd(), os.environ["EXTRA"], sys.argv, data[rank:]

    env = {"EXTRA": 3, "PYTHONPATH": here / "extra"}
    result = rankwarden.launch(scale, (large,), nproc_per_node=2, run_dir=here / "run", env=env)
    assert [each[:4] for each in result.values] == [(value, str(here.folder), "3", sys.argv) for value in (5, 15)]
    assert [each[4] == large[rank:] for rank, each in enumerate(result.values)] == [True, True]
    assert dict(result) == json.loads((result.run_dir / "result.json").read_text())
    assert (result.outcome, result["exit_code"], result.culprit, result.name) == ("completed", 0, None, "scale")
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["out 0 \u00e9", "out 1 \u00e9"] and "err 1" in err
    assert not descendants()


def test_a_failed_job_is_returned_with_its_culprit_and_no_value_of_an_earlier_attempt(here):
    def train(fatal):
        rank, attempt = int(os.environ["RANK"]), int(os.environ["RANKWARDEN_ATTEMPT"])
        if rank == 0 and attempt == 1 and fatal:
            time.sleep(1000)
        if rank == 1 and (attempt == 0 or fatal):
            while attempt == 0 and b"\n\x80" not in b"".join(map(Path.read_bytes, saved())):
                time.sleep(0.01)
            raise ValueError("bad batch")
        return rank, attempt

    def saved():
        return Path(os.environ["RANKWARDEN_CALL"]).glob("value-*")

    options = {"nproc_per_node": 2, "max_restarts": 1, "grace": timedelta(seconds=20)}
    result = rankwarden.launch(train, (False,), **options)
    assert (result.values, result.attempts, result.history[0].culprit.rank) == ([(0, 1), (1, 1)], 2, 1)

    result = pickle.loads(pickle.dumps(rankwarden.launch(train, (True,), **options)))
    assert (result.outcome, result.exit_code, result.values) == ("failed", 1, [None, None])
    assert (result.culprit.rank, result["culprit"]["message"]) == (1, "ValueError: bad batch")
    assert 'raise ValueError("bad batch")' in result.culprit.traceback and "bad batch" in repr(result)


def test_a_value_of_an_earlier_attempt_is_dropped_when_the_last_one_never_reaches_the_function(here):
    def train():
        if os.environ["RANK"] == "0":
            return "stale"
        folder = Path(os.environ["RANKWARDEN_CALL"])
        while not any(b"stale" in each.read_bytes() for each in folder.glob("value-*")):
            time.sleep(0.01)
        (folder / "path").unlink()
        sys.exit(1)

    result = rankwarden.launch(train, nproc_per_node=2, max_restarts=1)
    assert (result.attempts, result.values) == (2, [None, None]) and "FileNotFoundError" in result.culprit.message


def test_the_values_are_freed_with_the_result(here):
    # A sweep may make too few objects for the collector to run, however large its tensors are.
    gc.disable()
    try:
        value = weakref.ref(rankwarden.launch(set).values[0])
        assert value() is None
    finally:
        gc.enable()


def test_a_value_that_cannot_come_back_costs_neither_the_job_nor_the_other_values(here, capsys):
    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    result = rankwarden.launch(
        lambda: [1, {"lock": threading.Lock()}, Unreadable()][int(os.environ["RANK"])], nproc_per_node=3, max_restarts=1
    )
    assert (result.outcome, result.attempts, result.values[0]) == ("completed", 1, 1)
    assert [type(each) for each in result.values[1:]] == [rankwarden.LostValue] * 2
    said = capsys.readouterr().err
    assert "rank 1 returned a dict that cannot be pickled: cannot pickle '_thread.lock'" in said
    assert "the value of rank 2 cannot be unpickled: ValueError" in said


def test_a_script_takes_its_arguments_in_either_form(here):
    script = Path(here.script("note(sys.argv[1:]); sys.exit(3 * (len(sys.argv) == 4))"))
    result = rankwarden.launch(script, ["--lr", 0.5, Path("a b")])
    assert (result.exit_code, result.culprit.cause, result.values) == (3, "exit", [None])
    assert rankwarden.launch(["job", "--", "x"], module=True).outcome == "completed"
    assert here.notes == [str(["--lr", "0.5", "a b"]), str(["--", "x"])]


def test_a_program_with_no_main_guard_runs_once_and_its_classes_work_in_spawned_workers(here):
    program = here.script("""
        import dataclasses, multiprocessing, rankwarden

        SCALE = 2

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self):
                return Point(self.x * SCALE)

        def work(point):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(Point.scaled, (point,))

        print("before")
        (point,) = rankwarden.launch(work, (Point(3),)).values
        SCALE = 10
        print(point == Point(6), point.scaled())
    """)
    done = here.call(sys.executable, program)
    assert done.stdout == "before\nTrue Point(x=60)\n", done.stderr


def test_a_module_that_launches_as_it_is_imported_does_not_launch_again_in_its_ranks(here):
    here.file("sweep.py", "import rankwarden\ndef f(): pass\nprint(rankwarden.launch(f).culprit.message)")
    assert "a module starts a job as it is imported" in here.call(sys.executable, "-c", "import sweep").stdout


def test_an_async_function_of_a_module_that_was_loaded_from_a_path(here, monkeypatch):
    path = here.file("far/away.py", "N = 4\nasync def f(): return N")
    spec = importlib.util.spec_from_file_location("loaded", path)
    monkeypatch.setitem(sys.modules, "loaded", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert rankwarden.launch(module.f).values == [4]


def test_what_is_refused_raises_and_leaves_nothing(here):
    lock = threading.Lock()
    with pytest.raises(rankwarden.LaunchError, match=r"lambda cannot be sent to the ranks: cannot pickle '_thread"):
        rankwarden.launch(lambda: lock)
    with pytest.raises(rankwarden.LaunchError, match=r"^node_rank: a job on one node has no node 1; give nnodes too"):
        rankwarden.start(print, node_rank=1, master_port=1234)
    assert not descendants() and not list(here.folder.glob("state/**/events.jsonl"))


def test_each_node_has_the_values_of_its_own_ranks(here):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = free.getsockname()

    def node(number):
        options = {"nnodes": 2, "node_rank": number, "rdzv_endpoint": endpoint, "run_dir": here / "run"}
        return rankwarden.launch(lambda: "rank " + os.environ["RANK"], **options)

    with ThreadPoolExecutor() as pool:
        assert [each.values for each in pool.map(node, (0, 1))] == [["rank 0", None], [None, "rank 1"]]


def test_a_function_that_uses_torch_starts_and_restarts_warm_and_passes_tensors(here):
    program = here.script("""
        import torch, rankwarden

        def train(weights):
            torch.distributed.init_process_group("gloo")
            torch.distributed.all_reduce(weights)
            if os.environ["RANKWARDEN_ATTEMPT"] == "0" and torch.distributed.get_rank() == 1:
                os._exit(1)
            torch.distributed.barrier()
            return weights

        result = rankwarden.launch(train, (torch.arange(3.0),), nproc_per_node=2, max_restarts=1, run_dir="run")
        print([each.tolist() for each in result.values])
    """)
    done = here.call(sys.executable, program)
    assert done.stdout.splitlines()[-1:] == [str([[0.0, 2.0, 4.0]] * 2)], done.stderr
    job = Job(types.SimpleNamespace(pid=None), here / "run")
    assert [each["start"] for each in job.events("process_started")] == ["warm"] * 4
    assert job.events("template_ready")[0]["modules"] > 500 and not job.events("not_preloaded", "warm_start_differs")


def test_on_event_has_been_told_of_the_end_when_launch_returns(here):
    result = rankwarden.launch(lambda: None, on_event=["tee", "-a", Path("told")])
    started, finished = map(json.loads, (here / "told").read_text().splitlines())
    assert (started["event"], finished["result"]) == ("started", dict(result))
