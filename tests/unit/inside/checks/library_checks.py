"""`compat/torch` and `compat/other_libraries` against the installed libraries."""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import os
import signal
import socket
import sys
import sysconfig
import tempfile
import threading
import time
import warnings
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from runner import error_of, functions_called_by, passes_in_a_fork, record_calls, run
from torch.utils.data import DataLoader

# isort: split
from _rankwarden_probe import probe, unfinished
from _rankwarden_probe.compat import other_libraries
from _rankwarden_probe.compat import torch as functions
from _rankwarden_probe.compat.torch import dataloader, distributed, recorder, state

PACKAGES = Path(sysconfig.get_path("purelib"))
LOADER_MODULE = sys.modules["torch.utils.data.dataloader"]
c10d = dist.distributed_c10d
os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
warnings.simplefilter("ignore")
# The first optimizer imports this, which takes seconds. Import it once, and not in each fork.
importlib.import_module("torch._dynamo")


# Saves and steps


def check_that_every_save_calls_an_inner_function():
    calls = [record_calls(sys.modules[module], name) for module, name in functions.INNER_SAVE_FUNCTIONS]
    torch.save(1, io.BytesIO())
    torch.save(1, io.BytesIO(), _use_new_zipfile_serialization=False)
    assert list(map(bool, calls)) == [True, True, False]
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"weight": torch.ones(1)}, checkpoint_id=folder)
    assert all(calls)


def check_the_frames_of_a_save():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        called = set()
        threading.setprofile(lambda frame, *_: called.add((frame.f_code.co_filename, frame.f_code.co_name)))
        dcp.async_save({"weight": torch.ones(1)}, checkpoint_id=folder).result()
    in_thread = {name for file, name in called if functions.CHECKPOINT_FOLDER in file}
    if torch.__version__ < "2.9":
        assert "save" in in_thread
        return
    # An asynchronous save runs in one of these: the first in a thread, the second in a process.
    sources = "".join(path.read_text() for path in Path(dcp.__file__).parent.glob("*_executor.py"))
    assert [name in in_thread for name in functions.SAVE_FRAMES] == [True, False]
    assert all(f"def {name}(" in sources for name in functions.SAVE_FRAMES)


def check_the_frames_of_a_step():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(next(iter(DataLoader(torch.ones(1, 1)))))
        torch.compile(lambda: None, backend="eager")()
        optimizer.step()

    called = functions_called_by(step)
    missing = {
        name
        for name, parts in functions.STEP_FRAMES.items()
        if not any(function == name and part in file for file, function in called for part in parts)
    }
    assert missing <= ({"compile_wrapper"} if torch.__version__ < "2.8" else set()), missing


# dataloader


class Gated:
    """Item 1 is not ready until a byte is written to the pipe."""

    def __init__(self):
        self.reader, self.writer = os.pipe()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.read(self.reader, index)


def check_which_worker_is_awaited():
    dataset = Gated()
    iterator = iter(DataLoader(dataset, num_workers=2))
    assert type(iterator) is dataloader.iterator_class(LOADER_MODULE)
    next(iterator)
    assert dataloader.awaited_worker(iterator) is dataloader.workers_of(iterator)[1]
    os.write(dataset.writer, b"x")
    list(iterator)
    assert dataloader.awaited_worker(iterator) is None


def check_that_torch_ignores_deaths_after_the_shutdown():
    iterator = iter(DataLoader(Gated(), num_workers=1))
    next(iterator)
    before = set(vars(iterator))
    dataloader.mark_shut_down(iterator)
    assert set(vars(iterator)) == before
    assert dataloader.awaited_worker(iterator) is None
    (worker,) = dataloader.workers_of(iterator)
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)
    time.sleep(0.01)
    worker.join()


def check_that_the_shutdown_stops_the_pinning_thread():
    # Pinning needs a GPU, so the event's name is taken from torch's own code.
    iterator_class = dataloader.iterator_class(LOADER_MODULE)
    (name,) = (each for each in iterator_class.__init__.__code__.co_names if "pin" in each and "event" in each)
    iterator = type("Iterator", (), {name: threading.Event()})()
    dataloader.mark_shut_down(iterator)
    assert getattr(iterator, name).is_set()


def check_how_a_worker_starts():
    def at_start():
        seen.append(sys._getframe(1).f_locals[dataloader.WORKER_ID])

    def report(batch):
        changed = [name for name, module in modules.items() if vars(module).get("_worker_info") is not None]
        return seen, changed

    seen, modules = [], {name: each for name, each in sys.modules.items() if name.startswith(state.WORKER_MODULES)}
    setattr(dataloader.signal_module(LOADER_MODULE), dataloader.SET_WORKER_HANDLERS, at_start)
    batches = list(DataLoader(range(2), num_workers=2, collate_fn=report))
    assert [(ids, len(changed)) for ids, changed in batches] == [([0], 1), ([1], 1)]


def check_the_arguments_of_a_worker():
    context = torch.multiprocessing.get_context("fork")
    make_process, started = context.Process, []

    def process(target, args):
        started.append(dict(zip(inspect.signature(target).parameters, args, strict=False)))
        return make_process(target=target, args=args)

    context.Process, queues = process, []
    make_queue = context.Queue
    context.Queue = lambda: queues.append(make_queue()) or queues[-1]
    list(DataLoader("a", num_workers=1, collate_fn=list, worker_init_fn=abs, multiprocessing_context=context))
    expected = {
        dataloader.RESULT_QUEUE: queues[0],
        dataloader.TASK_QUEUE: queues[1],
        dataloader.DATASET_KIND: dataloader.MAP_STYLE,
        dataloader.COLLATE_FUNCTION: list,
        dataloader.INIT_FUNCTION: abs,
    }
    assert {name: started[0][name] for name in expected} == expected
    assert started[0][dataloader.DONE_EVENT].is_set()
    assert (dataloader.dataset_of(started[0]), dataloader.unknown_parameters(started[0])) == ("a", [])


def check_that_an_error_as_a_batch_is_raised():
    def being_handled(batch):
        try:
            raise KeyError("first")
        except KeyError:
            return dataloader.error_as_batch("here")

    error = error_of(lambda: list(DataLoader("a", num_workers=1, collate_fn=being_handled)))
    assert type(error) is KeyError and "KeyError here" in str(error)
    error = error_of(dataloader.error_as_batch("there", RuntimeError("second")).reraise)
    assert type(error) is RuntimeError and "second" in str(error)


# distributed


def check_the_arguments_for_the_store():
    def refuse(*arguments, **keywords):
        raise LookupError(*arguments[:3])

    setattr(sys.modules["torch.distributed.rendezvous"], distributed.CREATE_STORE, refuse)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        host, port = reserved.getsockname()
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        error = error_of(lambda: dist.init_process_group("gloo", rank=1, world_size=2, timeout=timedelta(seconds=1)))
    assert error.args == (host, port, 1)


def check_launchers_store():
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    setattr(rendezvous, distributed.USES_LAUNCHERS_STORE, lambda: True)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.port), TORCHELASTIC_RESTART_COUNT="0")
    keys, calls = server.num_keys(), record_calls(c10d, distributed.RENDEZVOUS)
    dist.init_process_group("gloo", rank=0, world_size=1)
    assert server.num_keys() > keys
    assert len(calls) == 1


def check_process_groups():
    calls = record_calls(c10d, distributed.SET_DEFAULT_GROUP)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    world, other = dist.group.WORLD, dist.new_group()
    module, owner, attribute = distributed.DEFAULT_GROUP_ATTRIBUTE
    assert attribute in vars(getattr(sys.modules[module], owner))
    assert distributed.default_group(c10d) is world
    assert distributed.named_groups(c10d) == [(world, world.group_name), (other, other.group_name)]
    before = distributed.collectives_begun(world), distributed.collectives_begun(other)
    dist.all_reduce(torch.ones(1))
    assert (distributed.collectives_begun(world) - 1, distributed.collectives_begun(other)) == before
    dist.destroy_process_group()
    assert calls == [(world,), (None,)]


def check_the_parameters_of_joining():
    assert tuple(inspect.signature(dist.init_process_group).parameters)[:4] == distributed.JOIN_PARAMETERS


def check_the_peer_of_a_transfer():
    def refuse(group, *arguments):
        raise LookupError(*distributed.peer_of_transfer(sys._getframe(1)))

    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=3)
    dist.ProcessGroup.send = dist.ProcessGroup.recv = refuse
    for transfer in (dist.send, dist.recv, dist.isend, dist.irecv):
        assert error_of(functools.partial(transfer, torch.ones(1), 2)).args in ((2, 2), (2, None), (None, 2))


def check_the_flight_recorder():
    recorder.start_recorders()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(3))
    reports = [recorder.read_recorder(dump, entries=True) for dump in recorder.recorders()]
    entries = [entry for report in reports for entry in report.get("entries", ())]
    assert len(entries) == hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
    for entry in entries:
        found = unfinished.among([entry | {"retired": False, "state": "started"}], {dist.group.WORLD.group_name: [0]})
        assert [(each["name"], each["number"], each["elements"]) for each in found] == [("all_reduce", 1, 3)]


def check_the_rpc_agent():
    from torch.distributed import rpc

    calls = record_calls(rpc.api, distributed.AFTER_RPC_BARRIER)
    assert not distributed.has_rpc_agent(rpc.api)
    with tempfile.TemporaryDirectory() as folder:
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store", num_worker_threads=1)
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        assert distributed.has_rpc_agent(rpc.api) and not calls
        rpc.shutdown()
    assert calls == [()]


# state


def check_the_counts_of_modes():
    from torch.utils.flop_counter import FlopCounterMode

    def counts():
        native = vars(sys.modules[state.NATIVE_MODULE])
        return native[state.COUNT_FUNCTION_MODES](), native[state.COUNT_DISPATCH_MODES]()

    assert counts() == (0, 0)
    with FlopCounterMode(display=False):
        assert counts() == (0, 1)
    torch.set_default_device("meta")
    assert counts() == (1, 0)


def check_the_finalizer_of_a_library_of_operators():
    library = torch.library.Library("rankwarden_check", "DEF")
    library.define("nothing() -> ()")
    (finalizer,) = (each for each in weakref.finalize._registry if (each.peek() or [None])[0] is library)
    assert finalizer.peek()[1].__name__ == state.UNREGISTER_OPERATORS


def check_what_torch_does_when_it_is_imported():
    module, draws = importlib.import_module(state.DRAWS_UNIQUE_NAMES), record_calls(os, "urandom")
    importlib.reload(module)
    assert len(draws) == 2
    generator = importlib.import_module(f"torch.distributed.nn.jit.{state.MODULE_GENERATOR}")
    assert state.GENERATED_MODULE.strip("/") in inspect.getsource(generator)


def check_that_an_optimizer_marks_its_class():
    assert not state.has_been_instantiated(torch.optim.Adam)
    torch.optim.Adam([torch.ones(1)])
    assert state.has_been_instantiated(torch.optim.Adam)


def check_the_count_of_changes_in_place():
    weights = torch.nn.Parameter(torch.ones(1))
    before = state.changes_of(detached := weights.detach())
    with torch.no_grad():
        weights.add_(1)
    assert state.changes_of(detached) == before + 1


def check_cuda_in_a_fork():
    def in_fork():
        assert state.parent_used_cuda(torch.cuda) == torch.backends.cuda.is_built()

    assert not state.parent_used_cuda(torch.cuda)
    # In a CUDA build the question alone leaves the mark, even with no GPU.
    torch.cuda.is_available()
    assert passes_in_a_fork(in_fork)


# Other libraries. Importing Lightning and Transformers would take too long, so their source is read.


def check_the_save_functions_of_trainers():
    files = {
        "/transformers/": ["transformers/trainer.py"],
        "/lightning/": ["lightning/pytorch/callbacks/model_checkpoint.py"],
        "/pytorch_lightning/": ["pytorch_lightning/callbacks/model_checkpoint.py"],
    }
    assert all((PACKAGES / folder.strip("/")).is_dir() for folder in other_libraries.LIGHTNING_FOLDERS)
    for name, folders in other_libraries.SAVE_FRAMES.items():
        for file in (each for folder in folders for each in files.get(folder, ())):
            assert f"def {name}(" in (PACKAGES / file).read_text(), (name, file)


def check_the_lines_that_a_rank_repeats():
    drawing = {module: line for module, (line, _) in other_libraries.DRAWING_LINES.items()}
    for module, line in (other_libraries.RANK_LINES | drawing).items():
        if importlib.util.find_spec(module.partition(".")[0]):
            assert line in (PACKAGES / f"{module.replace('.', '/')}.py").read_text().splitlines(), module


def check_lightnings_chain_of_handlers():
    source = (PACKAGES / "lightning/pytorch/trainer/connectors/signal_connector.py").read_text()
    classes = [each for each in ast.parse(source).body if isinstance(each, ast.ClassDef)]
    (chain,) = (each for each in classes if "def __call__" in ast.unparse(each))
    exec(f"from __future__ import annotations\n{ast.unparse(chain)}", namespace := {})
    assert other_libraries.lightning_chained_handlers(namespace[chain.name]([print])) == [print]
    assert other_libraries.lightning_chained_handlers(print) is None


def check_the_loops_of_trainers():
    """`frameworks/test_kept_trainers.py` runs them."""
    trainer = (PACKAGES / "transformers/trainer.py").read_text()
    assert (
        f"def {other_libraries.TRAINER_LOOP}(" in trainer and "resume_from_checkpoint=resume_from_checkpoint" in trainer
    )
    loops = "".join(path.read_text() for path in (PACKAGES / "lightning/pytorch/loops").glob("*loop.py"))
    assert all(f"class {name}(" in loops for name in (other_libraries.FIT_LOOP, other_libraries.EPOCH_LOOP))
    fit_loop = (PACKAGES / "lightning/pytorch/loops/fit_loop.py").read_text()
    assert all(
        f"def {name}(self)" in fit_loop for name in (other_libraries.FIT_LOOP_BEGINS, other_libraries.FIT_LOOP_ENDS)
    )
    for function in (other_libraries.train_loader_of, other_libraries.progress_of, other_libraries.restore_progress):
        assert all(f".{name}" in loops for name in function.__code__.co_names), function


def check_whether_a_stateful_loader_has_an_iterator():
    if importlib.util.find_spec("torchdata"):
        loader = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader([1])
        assert not other_libraries.has_iterator(loader)
        iter(loader)
        assert other_libraries.has_iterator(loader)


def check_grpcs_native_module():
    importlib.import_module("grpc")
    assert sys.modules[other_libraries.GRPC_NATIVE_MODULE].__file__.endswith(".so")


def check_sympys_dummy_index():
    from sympy.core import symbol

    before = symbol.Dummy().dummy_index
    other_libraries.redraw_sympy_dummy_index(symbol)
    assert symbol.Dummy().dummy_index != before + 1


# All together


def check_that_every_hook_of_the_probe_installs():
    from _rankwarden_probe import imports

    os.environ["RANKWARDEN_DEBUG"] = "1"
    hooks = record_calls(imports, "after_import")
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        probe.install()
        for module, _ in hooks:
            importlib.import_module(module)
    assert len(hooks) > 10
    assert "rankwarden" not in errors.getvalue(), errors.getvalue()


run(globals())
