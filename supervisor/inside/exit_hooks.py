"""Ordering the `atexit` hooks. Ours runs last, and the script can neither count nor remove it.

The hooks of logging and of trackers would run before ours, so they are postponed until after it.
"""

from __future__ import annotations

import atexit
import os
import sys

from .compat.cpython import CLEAR_HOOKS, COUNT_HOOKS, RUN_HOOKS
from .patching import hide_our_frames, replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TRACKERS = frozenset(
    (
        "aim",
        "clearml",
        "comet_ml",
        "dvclive",
        "loguru",
        "mlflow",
        "neptune",
        "sentry_sdk",
        "swanlab",
        "tensorboard",
        "tensorboardX",
        "trackio",
        "wandb",
    )
)
# These remove temporary folders and end child processes, so they must still run after a tracker's upload.
_CLEANUP_PACKAGES = frozenset(("multiprocessing", "shutil", "tempfile", "weakref"))

#: Package and hook, in the order in which they are to run.
postponed: list[tuple[str, Callable[[], object]]] = []
#: The pid of the process that `_last` is to run in.
owner = 0
_register, _unregister, _count = atexit.register, atexit.unregister, getattr(atexit, COUNT_HOOKS)
_last: Callable[[], None] | None = None
_first: Callable[[], None] | None = None
_our_count = 0
_tracker_postponed = False


def run_last(hook: Callable[[], None]) -> None:
    global owner, _last
    if _last is None:
        _last = hook
        _add_ours(hook)
        for name in (CLEAR_HOOKS, RUN_HOOKS):
            replace(atexit, name, _keeping_ours(getattr(atexit, name)))
        replace(atexit, COUNT_HOOKS, lambda *given, **named: _count(*given, **named) - _our_count)
    owner = os.getpid()


def put_in_order(first: Callable[[], None]) -> None:
    """`first` is run before every other hook, in a script without `threading`."""
    global _first
    _first = first
    replace(atexit, "register", _register_in_order)


def run(hook: Callable[[], object]) -> None:
    """As under `atexit`, a hook that fails is reported and the rest still run."""
    try:
        hook()
    except SystemExit:
        pass
    except BaseException as error:
        import traceback

        hide_our_frames(error)
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        try_call(sys.stderr.writelines, ["Exception ignored in an exit hook:\n", *lines])


def _add_ours(hook: Callable[[], None]) -> None:
    global _our_count
    before = _count()
    _unregister(hook)
    _register(hook)
    _our_count += _count() - before


def _keeping_ours(remove_all: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object, **keywords: object) -> None:
        global _our_count, _tracker_postponed
        remove_all(*arguments, **keywords)
        _our_count, _tracker_postponed = 0, False
        if _last:
            _add_ours(_last)

    return call


class _LateHook:
    """Equal to the function that it holds, so that `atexit.unregister` finds it."""

    def __init__(self, function: Callable[..., object], package: str) -> None:
        self._function = function
        self._package = package

    def __call__(self, /, *arguments: object, **keywords: object) -> None:
        global _tracker_postponed
        _tracker_postponed |= self._package in _TRACKERS

        def call() -> None:
            self._function(*arguments, **keywords)

        if os.getpid() == owner and (_tracker_postponed or self._package == "logging"):
            postponed.append((self._package, call))
        else:
            run(call)

    def __eq__(self, other: object) -> bool:
        return self._function == other


def _register_in_order(*arguments: Any, **keywords: object) -> object:
    if not (arguments and callable(function := arguments[0])):
        return _register(*arguments, **keywords)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    is_late = package == "logging" or package in _TRACKERS or package in _CLEANUP_PACKAGES
    _register(_LateHook(function, package) if is_late else function, *arguments[1:], **keywords)
    if _first and "threading" not in sys.modules:
        _add_ours(_first)
    return function
