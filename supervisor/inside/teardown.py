"""The end of a process, in the order of the job's own stages.

    rank   the script's threads and exit hooks
    pool   DataLoader workers
    rpc    the RPC agent, then process groups
    sink   logging and trackers

Python runs exit hooks newest first, so ours, being the oldest, comes after the script's. Those of
logging and of trackers would come before it, and are put off.
"""

from __future__ import annotations

import atexit
import os
import sys
from _thread import allocate_lock
from time import monotonic

from . import channel, listener, outcome, progress, sigterm, stacks
from .disguise import hide_our_frames, quietly, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STAGES = ("rank", "pool", "rpc", "sink")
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
# These remove temporary folders and end child processes, so they must stay behind a tracker's upload.
_HOUSEKEEPERS = frozenset(("multiprocessing", "shutil", "tempfile", "weakref"))

#: The script's `on_shutdown` functions, and then our own steps, for each stage.
hooks: dict[str, list[Callable[[], object]]] = {stage: [] for stage in STAGES}
steps: dict[str, list[Callable[[], object]]] = {stage: [] for stage in STAGES}
#: Run last of all, after every exit hook.
before_finalizing: list[Callable[[], object]] = []
#: The supervisor will start the next attempt as soon as this process has gone.
restart_is_waiting = False
_register, _unregister = atexit.register, atexit.unregister
_put_off: list[Callable[[], object]] = []
_tracker_put_off = False
_owner = 0
_exiting = False
_exit_code: int | None = None
_step_is_stuck = False


def install(probing: bool) -> None:
    global _owner
    if not _owner:
        _register(_run_stages)
    _owner = os.getpid()
    if probing:
        replace(atexit, "register", _register_in_order)


def notice_exit_through(threading: Any, is_rank: Callable[[], bool]) -> None:
    """Python waits for the script's threads before any exit hook, and the supervisor must not wait for that."""
    wait_for_threads = threading._shutdown

    def shutdown() -> None:
        could_raise = sigterm.may_raise
        quietly(_begin_exit)
        # A server's threads may be the server. A rank's may be saving, and get the whole grace.
        sigterm.may_raise = could_raise and not is_rank()
        try:
            wait_for_threads()
        except SystemExit:
            pass
        finally:
            sigterm.may_raise = False

    replace(threading, "_shutdown", shutdown)


def forget_after_fork() -> None:
    global _exiting
    _exiting = False


def is_clean_finish() -> bool:
    return not (_exit_code or sigterm.received)


def within(limit: float, step: Callable[[], object], abandon_if: Callable[[], bool] = lambda: False) -> None:
    """Run a step that might never return. If it does not, the process ends without finalizing."""
    global _step_is_stuck
    if _step_is_stuck or not listener.running:
        return
    done = allocate_lock()
    done.acquire()

    def errand() -> None:
        try:
            step()
        finally:
            done.release()

    listener.hand_over(errand)
    deadline = monotonic() + limit
    while not done.acquire(timeout=0.05):
        if monotonic() > deadline or abandon_if():
            _step_is_stuck = True
            return


class _LateHook:
    """Equal to the function that it holds, so that `atexit.unregister` finds it."""

    def __init__(self, function: Callable[..., object], package: str) -> None:
        self._function = function
        self._package = package

    def __call__(self, /, *arguments: object, **keywords: object) -> None:
        global _tracker_put_off
        _tracker_put_off |= self._package in _TRACKERS

        def call() -> None:
            self._function(*arguments, **keywords)

        if os.getpid() == _owner and (_tracker_put_off or self._package == "logging"):
            _put_off.append(call)
        else:
            _run_hook(call)

    def __eq__(self, other: object) -> bool:
        return self._function == other


def _register_in_order(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    is_late = package == "logging" or package in _TRACKERS or package in _HOUSEKEEPERS
    _register(_LateHook(function, package) if is_late else function, *arguments, **keywords)
    if "threading" not in sys.modules:
        # Then nothing else tells us that the exit has begun, so this has to be the newest hook.
        _unregister(_begin_exit)
        _register(_begin_exit)
    return function


def _begin_exit() -> None:
    global _exiting, _exit_code
    if _exiting:
        return
    _exiting, sigterm.may_raise, at = True, False, monotonic()
    quietly(outcome.look_for_uncaught)
    _exit_code = outcome.exit_code()
    channel.send("exiting", at=at, code=_exit_code)


def _run_stages() -> None:
    if os.getpid() != _owner:
        return
    quietly(_begin_exit)
    for stage in STAGES:
        while hooks[stage]:
            _run_hook(hooks[stage].pop())
        for step in steps[stage]:
            quietly(step)
    while _put_off:
        _run_hook(_put_off.pop(0))
    quietly(_finish)


def _run_hook(hook: Callable[[], object]) -> None:
    """As under `atexit`, a hook that fails is reported and the rest still run."""
    try:
        hook()
    except SystemExit:
        pass
    except BaseException as error:
        import traceback

        hide_our_frames(error)
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        quietly(sys.stderr.writelines, ["Exception ignored in an exit hook:\n", *lines])


def _finish() -> None:
    if not _step_is_stuck:
        listener.halt()
        quietly(listener.take_orders)
        quietly(progress.report)
    channel.send("finalizing", code=_exit_code)
    if listener.running:
        from . import files

        # A framework's destructor may deadlock from here on, and then nothing would flush them.
        quietly(files.flush_all)
        if _step_is_stuck:
            quietly(files.run_destructors)
            quietly(files.close_all)
            os._exit(1 if _exit_code is None else _exit_code)
    sigterm.ignore_from_now_on()
    stacks.retire()
    channel.leave_open()
    for step in before_finalizing:
        quietly(step)


def _on_restart() -> None:
    global restart_is_waiting
    restart_is_waiting = True


listener.orders["restarting"] = _on_restart
