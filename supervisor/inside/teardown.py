"""The end of a process, in the order of the job's own stages.

    rank   the script's threads and exit hooks
    pool   DataLoader workers
    rpc    the RPC agent, then process groups
    sink   logging and trackers

Python's own finalization always follows, and the exit status is Python's.
"""

from __future__ import annotations

import os
from time import monotonic, sleep

from . import channel, checkpoints, exit_hooks, hidden_errors, listener, outcome, progress, sigterm, stacks, unwinding
from .compat.cpython.threads import WAIT_FOR_THREADS, allocate_lock
from .patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STAGES = ("rank", "pool", "rpc", "sink")
#: Seconds allowed for a step of ours that might never return: after a clean finish, and otherwise.
_CLEAN_LIMIT, _FAILED_LIMIT = 60.0, 3.0

#: The script's `on_shutdown` functions, and then our own steps, for each stage.
hooks: dict[str, list[Callable[[], object]]] = {stage: [] for stage in STAGES}
steps: dict[str, list[Callable[[], object]]] = {stage: [] for stage in STAGES}
#: Run last of all, after every exit hook.
before_finalizing: list[Callable[[], object]] = []
#: The supervisor will start the next attempt as soon as this process has gone.
restart_is_waiting = False
_exiting = False
_exit_code: int | None = None
_step_is_stuck = False


def install() -> None:
    exit_hooks.run_last(_run_stages)


def order_exit_hooks() -> None:
    exit_hooks.put_in_order(first=_before_hooks)


def patch_thread_shutdown(threading: Any, is_rank: Callable[[], bool]) -> None:
    """Report the exit before Python waits for the script's threads, which it does before any exit hook."""
    wait_for_threads = getattr(threading, WAIT_FOR_THREADS)

    def shutdown(*arguments: object, **keywords: object) -> None:
        if outcome.script_is_running():
            # Called by running code, as multiprocessing does in its children. This is not Python's exit.
            wait_for_threads(*arguments, **keywords)
            return
        # SIGTERM may interrupt the wait for a server's threads. A rank's may be saving, and get the whole grace.
        interruptible = unwinding.allowed and not sigterm.received and not is_rank()
        try_call(_begin_exit)
        try:
            unwinding.allowed = interruptible
            wait_for_threads()
        except SystemExit:
            unwinding.allowed = False
        finally:
            unwinding.allowed = False

    replace(threading, WAIT_FOR_THREADS, shutdown)


def forget_after_fork() -> None:
    global _exiting
    _exiting = False


def is_clean_finish() -> bool:
    return not (outcome.raised or sigterm.received)


def is_needed_by(check: Callable[[], bool]) -> bool:
    """The check walks the whole heap. Skip it after SIGTERM (torchrun runs no destructors then), or for a restart."""
    return not (sigterm.received or restart_is_waiting) and check()


def has_failed() -> bool:
    return bool(_exit_code) or not is_clean_finish()


def run_with_timeout(step: Callable[[], object], limit: float | None = None) -> None:
    """Run a step that might never return. If it does not, the exit goes on without it."""
    global _step_is_stuck
    if _step_is_stuck or not listener.running:
        return
    done = allocate_lock()
    done.acquire()

    def task() -> None:
        try:
            step()
        finally:
            done.release()

    listener.submit(task)
    deadline = monotonic() + (limit or _CLEAN_LIMIT)
    while not done.acquire(timeout=0.05):
        if not is_clean_finish():
            deadline = min(deadline, monotonic() + _FAILED_LIMIT)
        if monotonic() > deadline:
            _step_is_stuck = True
            return


def _before_hooks() -> None:
    if not outcome.script_is_running():
        try_call(_begin_exit)


def _begin_exit() -> None:
    global _exiting, _exit_code
    if _exiting:
        return
    _exiting, unwinding.allowed, at = True, False, monotonic()
    unwinding.stop_tracing()
    try_call(outcome.check_for_uncaught)
    _exit_code = outcome.exit_code()
    try_call(hidden_errors.report_exit, _exit_code)
    channel.send("exiting", at=at, code=_exit_code)
    checkpoints.close()
    while sigterm.received and checkpoints.is_open_elsewhere():
        sleep(0.01)


def _run_stages() -> None:
    if os.getpid() != exit_hooks.owner:
        return
    # A script may run the exit hooks itself, and then go on.
    if is_exit := not outcome.script_is_running():
        try_call(_begin_exit)
    for stage in STAGES:
        while hooks[stage]:
            exit_hooks.run(hooks[stage].pop())
        for step in steps[stage] if is_exit else ():
            try_call(step)
    while exit_hooks.postponed:
        exit_hooks.run(exit_hooks.postponed.pop(0)[1])
    if is_exit:
        try_call(_finish)
        for step in before_finalizing:
            try_call(step)


def _finish() -> None:
    if not _step_is_stuck:
        listener.pause_for_good()
        try_call(listener.take_orders)
        try_call(progress.report)
    channel.send("finalizing", code=_exit_code)
    sigterm.ignore_from_now_on()
    stacks.prepare_for_finalization()
    channel.keep_until_exit()


def _on_restart() -> None:
    global restart_is_waiting
    restart_is_waiting = True


listener.orders["restarting"] = _on_restart
