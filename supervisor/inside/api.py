"""The implementation of the public functions. It works with the probe, without it, and with no supervisor."""

from __future__ import annotations

import os
import sys

from . import channel, listener, probe, progress, teardown
from .agreement import StopAgreement
from .compat.cpython.threads import allocate_lock
from .patching import try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

_READY_LIMIT = 30.0

_prepared_pid = 0
_agreement: StopAgreement | None = None


def _prepare() -> None:
    """Connect, once in each process."""
    global _prepared_pid, _agreement
    if _prepared_pid == os.getpid():
        return
    forked, _prepared_pid, _agreement = _prepared_pid != 0, os.getpid(), None
    if forked:
        for hooks in teardown.hooks.values():
            hooks.clear()
    try_call(probe.attach_helper)
    if not probe.active:
        if forked:
            listener.forget_after_fork()
            channel.close()
        if channel.connect():
            channel.send("hello", program=False, answers=False)
    teardown.install()


def should_stop() -> bool:
    global _agreement
    _prepare()
    _agreement = _agreement or StopAgreement()
    return _agreement.should_stop()


def heartbeat(step: int | None) -> None:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    if compiler is None or not hasattr(compiler, "is_compiling") or not compiler.is_compiling():
        _prepare()
        progress.heartbeat(None if step is None else int(step))


def keep_state(step: int, objects: Mapping[str, object]) -> object:
    _prepare()
    from .state.kept_state import KeptState

    return KeptState(step, objects)


def ready() -> None:
    _prepare()
    if channel.descriptor() is None:
        return
    # Wait for the answer, so that the supervisor has recorded it even if the script exits right away.
    acknowledged = allocate_lock()
    acknowledged.acquire()
    listener.orders["noted"] = acknowledged.release
    try_call(listener.start)
    channel.notice("ready")
    acknowledged.acquire(timeout=_READY_LIMIT)


def on_shutdown(function: Callable[[], object], stage: str) -> None:
    if str(stage).lower() not in teardown.STAGES:
        raise ValueError(f"stage must be one of {', '.join(teardown.STAGES)}, not {stage!r}")
    if not callable(function):
        raise TypeError(f"{function!r} is not callable")
    _prepare()
    teardown.hooks[stage.lower()].append(function)
