"""Exceptions that never reach the top of the script, though they may be why the job fails.

They are kept as text. A reference to one would keep its frames, and their tensors, alive.
"""

from __future__ import annotations

import builtins
import os
import sys

from . import channel, listener, outcome, progress, stacks, unwinding
from .compat.cpython import frames
from .compat.cpython.threads import MAKE_THREAD_ERROR_HOOK, get_ident
from .patching import replace, replace_method, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: After this many of the probe's ticks with no progress, it looks at the main thread's exception.
_STILL_TICKS = 4

#: Run by `os._exit`, which skips the teardown.
before_exit_at_once: list[Callable[[], None]] = []
#: What was being handled at the latest call of `sys.exit`.
_behind_exit: dict[str, Any] | None = None
#: The id of the exception that the supervisor has been told that we are stuck in, or 0.
_stuck_in = 0


def install() -> None:
    """Exit hooks are told neither the code of a SystemExit nor its context."""
    exit_by_exception, exit_at_once, site_exit = sys.exit, os._exit, type(getattr(builtins, "exit", None))

    def exit(*arguments: Any, **keywords: Any) -> None:
        try_call(_before_exit, *arguments)
        exit_by_exception(*arguments, **keywords)

    def exit_now(*arguments: Any, **keywords: Any) -> None:
        try:
            if outcome.is_program:
                report_handled()
                for action in before_exit_at_once:
                    action()
        finally:
            exit_at_once(*arguments, **keywords)

    replace(sys, "exit", exit)
    replace(os, "_exit", exit_now)
    # pickle looks for it in the module that it came from.
    vars(sys.modules[exit_at_once.__module__])["_exit"] = os._exit
    if site_exit.__name__ == "Quitter":
        replace_method(site_exit, "__call__", lambda _, *code, **named: _before_exit(*code, *named.values()))
    stacks.details.append(_being_handled)
    listener.on_tick.append(_report_if_stuck)


def watch_threads(threading: Any) -> None:
    """Report a thread's uncaught exception, whatever `threading.excepthook` is."""
    make_hook = getattr(threading, MAKE_THREAD_ERROR_HOOK)

    def make_reporting_hook() -> Callable[[Any], None]:
        hook = make_hook()

        def report_first(thread: Any) -> None:
            try_call(_report_dead_thread, thread)
            hook(thread)

        return report_first

    replace(threading, MAKE_THREAD_ERROR_HOOK, make_reporting_hook)


def report_handled() -> None:
    """Tell of the exception that the calling thread is handling, if there is one."""
    if outcome.is_program and isinstance(error := sys.exc_info()[1], Exception):
        channel.send("handled", **outcome.describe(error))


def report_exit(code: int | None) -> None:
    """Call once the script has ended. With another code than it asked for, it has caught that SystemExit."""
    if outcome.is_program and _behind_exit and code == outcome.requested_code:
        channel.send("handled", **_behind_exit)


def _before_exit(code: object = None) -> None:
    global _behind_exit
    if get_ident() == stacks.main_thread and outcome.is_program:
        outcome.requested_code = code & 0xFF if isinstance(code, int) else int(code is not None)
        _behind_exit = None
        if isinstance(error := sys.exc_info()[1], Exception):
            _behind_exit = outcome.describe(error)


def _report_dead_thread(thread: Any) -> None:
    if outcome.is_program and isinstance(error := sys.exc_info()[1], Exception):
        channel.send("thread_died", name=str(thread.name)[:200], **outcome.describe(error))


def _report_if_stuck() -> None:
    """NCCL's watchdogs can abort all ranks at once, and then none can be asked what it was handling."""
    global _stuck_in
    is_still = outcome.is_program and progress.still_reports >= _STILL_TICKS
    error = frames.exception_in(stacks.main_thread) if is_still else None
    if not isinstance(error, Exception):
        if _stuck_in:
            _stuck_in = 0
            channel.send("stuck_in")
    elif id(error) != _stuck_in:
        _stuck_in = id(error)
        channel.send("stuck_in", **outcome.describe(error))


def _being_handled() -> dict[str, object]:
    error = frames.exception_in(stacks.main_thread)
    if not isinstance(error, Exception) or error.__traceback__ is None:
        return {}
    # The first entry of a traceback is the frame that the exception has reached.
    propagates = unwinding.is_on_cleanup_line(error.__traceback__.tb_frame)
    described = outcome.describe(error)
    return {
        "handling": {"message": described["message"], "traceback": described["traceback"], "propagates": propagates}
    }
