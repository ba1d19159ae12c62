"""Python stacks: on request, and at a crash."""

from __future__ import annotations

import faulthandler
import os
import sys
from time import monotonic

from . import channel, listener
from .compat.cpython.frames import current_frames, names_of_call
from .compat.cpython.signals import ASK_SIGNAL, DUMP_SIGNAL, c_signal, get_handler, set_handler
from .compat.cpython.threads import get_ident, interrupt_main, thread_objects
from .patching import is_ours, replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_MOST_FRAMES, _MOST_NAMES = 100, 20
_MOST_BYTES = channel.LONGEST_MESSAGE // 2

#: Functions that return further fields for a report of the stacks.
details: list[Callable[[], dict[str, object]]] = []
#: The same for what it waits for, which is read only when the supervisor asks for it.
wait_details: list[Callable[[], dict[str, object]]] = []
main_thread = get_ident()
#: When the main thread was asked to show that it runs Python, if it has not done so yet.
_asked_at: float | None = None
_dump_file: int | None = None
#: Only the probe has enabled faulthandler, so the script is told that it is disabled.
_reports_crashes = False
_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled


def hide_faulthandler() -> None:
    def enable(*arguments: Any, **keywords: Any) -> None:
        global _reports_crashes
        _enable(*arguments, **keywords)
        _reports_crashes = False

    def disable(*arguments: Any, **keywords: Any) -> object:
        return False if _reports_crashes and not (arguments or keywords) else _disable(*arguments, **keywords)

    replace(faulthandler, "enable", enable)
    replace(faulthandler, "disable", disable)
    replace(faulthandler, "is_enabled", lambda *given, **named: _is_enabled(*given, **named) and not _reports_crashes)


def install() -> int:
    """Returns the file that faulthandler writes to, for the supervisor to read even after our death."""
    global _dump_file, _reports_crashes
    inherited = _dump_file
    _dump_file = channel.move_to_high_number(anonymous_file())
    if inherited is None:
        _reports_crashes = not _is_enabled()
        listener.orders["stacks"] = report
        listener.on_start.append(_register_dump)
        if get_ident() == main_thread and get_handler(ASK_SIGNAL) == c_signal.SIG_DFL:
            set_handler(ASK_SIGNAL, on_stack_request)
            c_signal.siginterrupt(ASK_SIGNAL, False)
        if _reports_crashes:
            _enable(_dump_file)
    else:
        # After a fork: faulthandler keeps its descriptor, or the file that the script has given it since.
        os.dup2(_dump_file, inherited, inheritable=False)
        os.close(_dump_file)
        _dump_file = inherited
    _register_dump()
    return _dump_file


def forget_after_fork() -> None:
    global main_thread, _asked_at
    main_thread, _asked_at = get_ident(), None


def on_stack_request(signum: int, frame: FrameType | None) -> None:
    global _asked_at
    if _asked_at is None:
        try_call(report)
    _asked_at = None


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rankwarden")
    return os.open("/tmp", os.O_RDWR | os.O_TMPFILE, 0o600)


def _register_dump() -> None:
    # faulthandler reads stacks without the GIL, which is safe only for threads that are not running. The signal is
    # sent when the probe's thread cannot answer, and then none is. Without that thread, dump only the current one.
    if _dump_file is not None and get_handler(DUMP_SIGNAL) == c_signal.SIG_DFL:
        faulthandler.register(DUMP_SIGNAL, _dump_file, all_threads=listener.running)


def prepare_for_finalization() -> None:
    """Finalization resets Python's handlers, and a late request for stacks would then kill the process."""
    if _dump_file is not None and get_handler(ASK_SIGNAL) is on_stack_request:
        only_dump_on(ASK_SIGNAL)
    if _dump_file is not None and get_handler(DUMP_SIGNAL) == c_signal.SIG_DFL:
        only_dump_on(DUMP_SIGNAL)


def only_dump_on(signum: int) -> None:
    """Make the signal only dump the stack. SIG_IGN alone would be inherited by programs that destructors start."""
    mask = c_signal.pthread_sigmask(c_signal.SIG_BLOCK, [signum])
    try:
        faulthandler.unregister(signum)
        # faulthandler goes back to this when the last destructor has run.
        set_handler(signum, c_signal.SIG_IGN)
        if _dump_file is not None:
            faulthandler.register(signum, _dump_file, all_threads=False)
    finally:
        c_signal.pthread_sigmask(c_signal.SIG_SETMASK, mask)


def around_native_handlers(install_them: Callable[[], None]) -> None:
    """Install native crash handlers so that ours still dumps the stack first, and then calls them."""
    if _reports_crashes and _dump_file is not None:
        _disable()
        install_them()
        _enable(_dump_file)
    else:
        install_them()


def report(wanted: str = "") -> None:
    """`wanted` is `waits` to add what the process waits for."""
    known = thread_objects()
    threads, bytes_left = [], _MOST_BYTES
    for ident, frame in sorted(current_frames().items(), key=lambda item: item[0] != main_thread):
        frames = _frames_from(frame)
        bytes_left -= sum(len(file) + len(function) + 20 for file, _, function in frames)
        is_main = ident == main_thread
        if bytes_left > 0 and (is_main or (frames and ident != listener.thread_id)):
            threads.append(
                {"name": "MainThread" if is_main else getattr(known.get(ident), "name", "thread"), "frames": frames}
            )
    extra: dict[str, object] = {}
    for detail in [*details, *wait_details, _current_line] if wanted else details:
        try_call(lambda more: extra.update(more()), detail)
    if extra.get("unfinished"):
        extra["native_for"] = _time_in_native_code()
    channel.send("stacks", threads=threads, **extra)  # type: ignore[arg-type]


def _current_line() -> dict[str, object]:
    """A stack does not show the native function that its innermost frame has called, but that frame's line does."""
    return {"line_names": names_of_call(current_frames()[main_thread])[-_MOST_NAMES:]}


def _time_in_native_code() -> float:
    """The seconds for which the main thread has run no Python, counted from an earlier call of this.

    A loop can be at the same line in every sample. But a signal's handler runs at its next instruction.
    No real signal is sent, so no system call is interrupted.
    """
    global _asked_at
    if (asked_at := _asked_at) is not None:
        return monotonic() - asked_at
    if sys.version_info >= (3, 10) and get_handler(ASK_SIGNAL) is on_stack_request:
        _asked_at = monotonic()
        interrupt_main(ASK_SIGNAL)
    return 0.0


def _frames_from(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """Outermost first."""
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _MOST_FRAMES:
        if not is_ours(frame):
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]
