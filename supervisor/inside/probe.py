"""Starting the probe in a process, and again in each of its forks."""

from __future__ import annotations

import os
import sys

from . import (
    channel,
    checkpoints,
    hidden_errors,
    imports,
    listener,
    outcome,
    progress,
    sigterm,
    stacks,
    teardown,
    unwinding,
)
from .compat.other_libraries import GRPC_NATIVE_MODULE
from .compat.torch import INNER_SAVE_FUNCTIONS
from .patching import try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_FRAMEWORKS = ("torch", "tensorflow", "jax", "paddle")
_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_GRPC_THREADS = (b"event_engine", b"grpc_global_tim", b"lifeguard")
#: Module and function. Every save of that module calls one of these.
_SAVE_FUNCTIONS = (
    *INNER_SAVE_FUNCTIONS,
    ("safetensors.torch", "serialize_file"),
    ("safetensors.numpy", "serialize_file"),
)

#: Connected to a supervisor. In the template it is installed, but not active.
active = False
_reported_grpc = False
_kind = ""
#: True in a Python that the unit's main program has started. Until it imports a framework or calls rankwarden,
#: nothing in it is patched, and it connects only to report shared memory.
_is_helper = False
_is_patched = False


def start() -> None:
    global _is_helper
    if not os.environ.get(channel.PROBE_VARIABLE):
        return
    _is_helper = not _is_program()
    if _is_helper:
        install()
        for name in _FRAMEWORKS:
            imports.before_import(name, _on_framework)
    elif channel.connect():
        install()
        attach()
        if (wanted := os.environ.pop(channel.WATCH_VARIABLE, None)) is not None:
            try_call(_lazy("warm.watch", "start_in_cold_rank"), wanted)


def install() -> None:
    """Install the hooks that must precede any library's import. Forks of the template inherit them."""
    teardown.install()
    os.register_at_fork(before=lambda: try_call(_report_grpc_threads), after_in_child=lambda: try_call(_start_in_fork))
    imports.install()
    if not _is_helper:
        _install_patches()
    for module, name in _SAVE_FUNCTIONS:
        imports.after_import(module, checkpoints.patcher_for(name))
    imports.after_import("multiprocessing.resource_tracker", _on_resource_tracker)
    imports.after_import("torch.utils.data.dataloader", _lazy("loaders", "watch"))
    imports.after_import("torch.optim.optimizer", _lazy("torch_hooks", "watch_optimizers"))
    imports.after_import("torch.distributed.rendezvous", _lazy("store.client", "choose_the_server"))
    imports.after_import("torch.distributed.distributed_c10d", _lazy("store.client", "separate_default_groups"))
    imports.after_import("torch.distributed.distributed_c10d", _lazy("groups", "ProcessGroups"))
    imports.after_import("torch.distributed.launcher.api", _lazy("nested", "mark_launches"))
    imports.after_import("torch.cuda.graphs", _lazy("torch_hooks", "watch_graphs"))
    imports.after_import("transformers.trainer_callback", _lazy("trainer_steps", "follow_transformers"))
    for module in _FIT_LOOPS:
        imports.after_import(module, _lazy("trainer_steps", "follow_lightning"))
    if os.environ.get(channel.KEEP_STATE_VARIABLE):
        imports.after_import("transformers.trainer", _lazy("state.transformers_trainer", "keep_state"))
        for module in _FIT_LOOPS:
            imports.after_import(module, _lazy("state.lightning_trainer", "keep_state"))
    imports.after_import("torch.distributed.rpc.api", _lazy("torch_hooks", "RpcAgent"))


def attach() -> None:
    """Connect this process to the supervisor."""
    global active, _kind
    active = True
    channel.connect()
    _kind, is_program = os.environ.get(channel.PROBE_VARIABLE, "").partition(":")[0], _is_program()
    if is_program:
        os.environ[channel.PROBE_VARIABLE] = f"{_kind}:{os.getpid()}"
        checkpoints.is_program = outcome.is_program = True
        sigterm.unwind_by_default()
    _send_hello(is_program)
    teardown.install()
    for name in _FRAMEWORKS:
        imports.before_import(name, _on_framework)


def attach_helper() -> None:
    if _is_helper and not _is_patched:
        _install_patches()
        attach()


def _on_resource_tracker(module: Any) -> None:
    if _is_helper and not active:
        attach()
    _lazy("segments", "watch")(module)


def _is_program() -> bool:
    """The unit's first Python process is its program. What that starts is a helper."""
    return not _is_helper and os.environ.get(channel.PROBE_VARIABLE, "").partition(":")[2] in ("", str(os.getpid()))


def _install_patches() -> None:
    global _is_patched
    _is_patched = True
    sigterm.install()
    stacks.hide_faulthandler()
    teardown.order_exit_hooks()
    if not _is_helper:
        hidden_errors.install()
        imports.after_import("threading", hidden_errors.watch_threads)
    imports.after_import(
        "threading", lambda threading: teardown.patch_thread_shutdown(threading, lambda: _kind == "rank")
    )


def _lazy(module: str, function: str) -> Callable[[Any], None]:
    """A function of ours whose module is imported at the first call. Errors are ignored, so a test checks the names."""
    return lambda target: getattr(__import__(module, globals(), None, [function], 1), function)(target)


def _send_hello(is_program: bool) -> None:
    try:
        dump_files = [stacks.install()] if _is_patched else []
    except OSError:
        dump_files = []
    channel.send("hello", dump_files, program=is_program, answers=_is_patched, nested=_place_in_launch())


def _place_in_launch() -> tuple[str, int, int] | None:
    if not (launch := os.environ.get(channel.LAUNCH_VARIABLE)):
        return None
    attempt, rank = (os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
    return (launch, int(attempt), int(rank)) if attempt.isdecimal() and rank.isdecimal() else None


def _on_framework() -> None:
    attach_helper()
    outcome.remember_script_frame()
    listener.orders["unwind"] = sigterm.unwind_if_swallowed
    channel.notice("framework")
    listener.start()


def _start_in_fork() -> None:
    """A fork gets its own connection, so that the supervisor does not take it for its parent."""
    stacks.forget_after_fork()
    if not active:
        return
    for module in (sigterm, unwinding, checkpoints, listener, progress, outcome, teardown):
        try_call(module.forget_after_fork)
    channel.close()
    if channel.connect():
        _send_hello(is_program=False)


def _report_grpc_threads() -> None:
    global _reported_grpc
    if _reported_grpc or GRPC_NATIVE_MODULE not in sys.modules:
        return
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm", "rb") as name:
            if name.read().startswith(_GRPC_THREADS):
                _reported_grpc = True
                channel.notice("forked_with_grpc")
                return
