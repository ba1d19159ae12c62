"""SIGTERM to a script with no handler: unwind it, so that `finally` and `atexit` run.

To the script the signal keeps its default action. Asking for the handler gives SIG_DFL, so a
framework installs or chains its own exactly as it would without us.
"""

from __future__ import annotations

import sys
from time import sleep

from . import channel, outcome, stacks, unwinding
from .compat.cpython.frames import get_frame
from .compat.cpython.signals import ASK_SIGNAL, DUMP_SIGNAL, c_signal, get_handler, set_handler, set_wakeup_fd
from .compat.cpython.threads import c_thread, interrupt_main
from .lightning_sigterm import DeferredHandler, is_lightning_handler
from .patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

SIGTERM: int = c_signal.SIGTERM

#: Seconds for the real signal to reach our handler, if it is going to.
_WAIT_FOR_SIGNAL = 0.1

received = False
#: Set by `should_stop`, which takes the signal over.
taken_over_by: Callable[[], None] | None = None
#: Called when the script sets a handler for SIGTERM.
on_own_handler: Callable[[], None] | None = None
_unwinds = False
_script_wakeup_fd = -1
_wakeup_is_ours = False


def install() -> None:
    replace(c_signal, "signal", _signal)
    replace(c_signal, "getsignal", lambda *given, **named: _as_the_script_sees(get_handler(*given, **named)))
    replace(c_signal, "set_wakeup_fd", _set_wakeup_fd)
    replace(c_thread, "interrupt_main", _interrupt_unless_default)
    if "signal" in sys.modules:
        vars(sys.modules["signal"])["set_wakeup_fd"] = c_signal.set_wakeup_fd


def unwind_by_default() -> None:
    global _unwinds
    _unwinds = True
    if get_handler(SIGTERM) == c_signal.SIG_DFL:
        _signal(SIGTERM, c_signal.SIG_DFL)


def is_ours() -> bool:
    return get_handler(SIGTERM) is _on_sigterm


def forget_after_fork() -> None:
    """A forked child dies of SIGTERM at once, as `Process.terminate` expects."""
    global _unwinds, taken_over_by, on_own_handler, received
    _unwinds, taken_over_by, on_own_handler, received = False, None, None, False
    if is_ours():
        _signal(SIGTERM, c_signal.SIG_DFL)


def ignore_from_now_on() -> None:
    """Finalization resets handlers, and a late SIGTERM would then cost the exit code and unflushed files."""
    if is_ours():
        stacks.only_dump_on(SIGTERM)
        _update_wakeup_fd()


def _on_sigterm(signum: int, frame: FrameType | None) -> None:
    global received
    if taken_over_by:
        taken_over_by()
        return
    received = True
    try_call(outcome.check_for_uncaught)
    if unwinding.allowed and not outcome.raised:
        unwinding.on_sigterm(frame)
    else:
        channel.notice("unwinding")


def raise_if_held() -> None:
    """Run our handler again, since what it was waiting for may be over."""
    if received and is_ours() and not taken_over_by and not unwinding.raises:
        c_signal.raise_signal(SIGTERM)


def unwind_if_swallowed(*handler_classes: str) -> None:
    """Run our handler if a framework's native one took the signal, unless an object of these classes acts on it."""
    import gc

    sleep(_WAIT_FOR_SIGNAL)
    if received or not is_ours() or any(type(each).__name__ in handler_classes for each in gc.get_objects()):
        return
    channel.notice("sigterm_pending")
    if sys.version_info >= (3, 10):
        interrupt_main(SIGTERM)


def _signal(*arguments: Any, **keywords: object) -> object:
    if len(arguments) != 2 or keywords:
        return set_handler(*arguments, **keywords)
    signum, handler = arguments
    is_default = type(handler) is int and handler == c_signal.SIG_DFL
    # A script that restores the default inside its handler, or while it exits, wants to die of the signal.
    can_unwind = _unwinds and unwinding.allowed and not unwinding.in_flight
    ours = signum == SIGTERM and is_default and can_unwind and not _inside_handler()
    if signum == SIGTERM and is_lightning_handler(handler):
        handler = DeferredHandler(handler)
    previous = set_handler(signum, _on_sigterm if ours else handler)
    if signum == SIGTERM:
        _update_wakeup_fd()
        if on_own_handler and not is_default:
            on_own_handler()
    elif signum in (ASK_SIGNAL, DUMP_SIGNAL):
        channel.notice("owns_stack_signal")
    return _as_the_script_sees(previous)


def _inside_handler() -> bool:
    handler = get_handler(SIGTERM)
    code = getattr(handler, "__code__", None)
    frame: FrameType | None = get_frame()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def _as_the_script_sees(handler: object) -> object:
    if type(handler) is DeferredHandler:
        return handler.handler
    return c_signal.SIG_DFL if handler is _on_sigterm or handler is stacks.on_stack_request else handler


def _interrupt_unless_default(*arguments: object, **keywords: object) -> None:
    """Python's `interrupt_main` does nothing for a signal with the default action, which SIGTERM seems to have."""
    if not (arguments == (SIGTERM,) and is_ours()):
        interrupt_main(*arguments, **keywords)


def _set_wakeup_fd(*arguments: int, **options: bool) -> int:
    global _script_wakeup_fd, _wakeup_is_ours
    previous = set_wakeup_fd(*arguments, **options)
    was_ours, _script_wakeup_fd = _wakeup_is_ours, arguments[0]
    _wakeup_is_ours = False
    _update_wakeup_fd()
    return -1 if was_ours else int(previous)


def _update_wakeup_fd() -> None:
    """Make our socket the wakeup descriptor while our handler is in force and the script has set none.

    Python's C handler writes the signal's number there even while the script is blocked in native code.
    That is how the supervisor tells a process that cannot begin to unwind from one whose own
    handler, in Python or in C, is entitled to the whole grace.
    """
    global _wakeup_is_ours
    connection = channel.descriptor() if is_ours() and not taken_over_by else None
    if _script_wakeup_fd == -1 and (_wakeup_is_ours or connection is not None):
        set_wakeup_fd(-1 if connection is None else connection, warn_on_full_buffer=False)
        _wakeup_is_ours = connection is not None


def take_over(handler: Callable[[], None]) -> None:
    """Call `handler` on SIGTERM, and after it any handler that the script has."""
    global taken_over_by
    taken_over_by = handler
    previous = get_handler(SIGTERM)

    def both(signum: int, frame: FrameType | None) -> None:
        handler()
        previous(signum, frame)

    try:
        set_handler(SIGTERM, both if callable(previous) and not is_ours() else _on_sigterm)
        if _unwinds:
            _update_wakeup_fd()
    except ValueError:
        return  # Not the main thread; our handler, if it is there, still sees `taken_over_by`.
