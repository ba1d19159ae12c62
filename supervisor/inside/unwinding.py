"""Raising SystemExit for SIGTERM: not inside a checkpoint, and again if it is swallowed.

Nothing here runs before the signal. After it, a trace function finds the exact place to raise, and
a thread sends the signal again when what it waited for has ended somewhere else.
"""

from __future__ import annotations

import atexit
import os
import sys
from time import monotonic, sleep

from . import channel, checkpoints, listener, outcome, saves, stacks
from .compat.cpython import RUN_HOOKS, frames, importing
from .compat.cpython.signals import c_signal, set_handler
from .compat.cpython.threads import get_ident, start_new_thread
from .patching import is_ours, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_POLL_INTERVAL = 0.02
#: How long a destructor that SIGTERM has found running gets to finish.
_DESTRUCTOR_LIMIT = 1.0
#: After this many polls in a row with no exception being handled, the script has caught ours and stored it.
_POLLS_UNTIL_KEPT = 10
_MOST_RAISES = 10
_PLACES_TO_RAISE = (*frames.CALLS_AND_LOOP_ENDS, *frames.RETURNS)

#: False once the script has ended, when raising would only break its clean-up.
allowed = True
#: How many times we have raised.
raises = 0
#: Which raise, counted from 1, is propagating now. 0 if none is.
in_flight = 0
_signalled_at: float | None = None
_deciding = False
_resent = False
_held = False
_script_unraisablehook: Any = None
#: By file: the lines of its `finally` blocks, and for each line of a `with` header, all of that header's.
_cleanup_lines: dict[str, tuple[set[int], dict[int, range]]] = {}


def on_sigterm(frame: FrameType | None) -> None:
    global _signalled_at, _resent
    if _is_in_site(frame):
        # There is no script to unwind yet, and Python would report SystemExit as a fatal error.
        set_handler(c_signal.SIGTERM, c_signal.SIG_DFL)
        os.kill(os.getpid(), c_signal.SIGTERM)
    _resent = False
    if _signalled_at is None:
        _signalled_at = monotonic()
        # The news that a peer is saving comes just before the signal, and the probe's thread may not have run since.
        try_call(listener.take_orders_now)
        try_call(start_new_thread, _resend_when_due, ())
    if not (in_flight or _deciding) and _may_raise_at(frame):
        raise _new_exit()


def _is_in_site(frame: FrameType | None) -> bool:
    """Whether Python is still starting up, in the import of `site`."""
    return any(each.f_back is None and importing.is_import_of("site", each) for each in saves.walk_stack(frame))


def forget_after_fork() -> None:
    global _signalled_at, _held, raises, in_flight
    _signalled_at, _held, raises, in_flight = None, False, 0, 0
    stop_tracing()


def stop_tracing() -> None:
    if sys.gettrace() is _on_call:
        sys.settrace(None)


def _may_raise_at(frame: FrameType | None) -> bool:
    """Call in the main thread. If the answer is no, a trace function is set to find a later place."""
    global _deciding, _held
    _deciding = True
    try:
        if checkpoints.hold_sigterm(frame):
            if not _held:
                _held = True
                listener.start()
                channel.notice("holding_sigterm")
            _trace(frame, opcodes=False)
            return False
        if _is_in_cleanup(frame, isinstance(sys.exc_info()[1], GeneratorExit)):
            _trace(frame, opcodes=True)
            return False
        return True
    except Exception:
        return True
    finally:
        _deciding = False


def _is_in_cleanup(frame: FrameType | None, closing_generator: bool = False) -> bool:
    stack = list(saves.walk_stack(frame))
    is_destructor = closing_generator or any(each.f_code.co_name == "__del__" for each in stack)
    if is_destructor and monotonic() < (_signalled_at or 0) + _DESTRUCTOR_LIMIT:
        return True
    # The code after the `except` that swallowed our exception is often the clean-up that has to run.
    return raises > 0 and not saves.in_step(frame) and any(map(is_on_cleanup_line, stack))


def is_on_cleanup_line(frame: FrameType) -> bool:
    """In a `finally` block, or in the `__enter__` or `__exit__` of a `with`."""
    if frames.is_calling_exit_in_3_9(frame):
        return True
    file = frame.f_code.co_filename
    if file not in _cleanup_lines:
        _cleanup_lines[file] = set(), {}
        if file.endswith(".py") and not is_ours(frame):
            try_call(_find_cleanup_lines, file)
    finally_lines, with_headers = _cleanup_lines[file]
    header = with_headers.get(frame.f_lineno)
    # What comes before `__enter__` is not clean-up: `open(path, "w")` would empty a file that is then not written.
    return frame.f_lineno in finally_lines or (header is not None and not frames.has_enter_ahead(frame, header))


def _find_cleanup_lines(file: str) -> None:
    import ast

    with open(file, "rb") as source:
        tree = ast.parse(source.read())
    finally_lines, with_headers = _cleanup_lines[file]
    for node in ast.walk(tree):
        if isinstance(node, ast.With):
            header = range(node.lineno, node.body[0].lineno)
            with_headers.update(dict.fromkeys(header, header))
        elif block := getattr(node, "finalbody", None):
            finally_lines.update(range(block[0].lineno, block[-1].end_lineno + 1))


def _trace(frame: FrameType | None, opcodes: bool) -> None:
    if opcodes:
        __import__("opcode")
    for each in saves.walk_stack(frame):
        if not is_ours(each):
            each.f_trace, each.f_trace_opcodes = _on_opcode if opcodes else None, opcodes
    sys.settrace(_on_call)


def _on_call(frame: FrameType, event: str, argument: object) -> None:
    code = frame.f_code
    if saves.is_step(code.co_filename, code.co_name) and _needs_raise() and _may_raise_at(frame):
        raise _new_exit()


def _on_opcode(frame: FrameType, event: str, argument: object) -> Any:
    """It raises only at a call, a loop's end or a return. Elsewhere the script's `finally` may not cover it."""
    if event == "opcode" and _needs_raise():
        name = sys.modules["opcode"].opname[frames.current_opcode(frame)]
        is_last = name.startswith(frames.RETURNS) and frame.f_back is None and raises > 0
        if is_last or (name.startswith(_PLACES_TO_RAISE) and _may_raise_at(frame)):
            raise _new_exit()
    return frame.f_trace


def _needs_raise() -> bool:
    return allowed and not (in_flight or _deciding or outcome.raised)


def _new_exit() -> SystemExit:
    global raises, in_flight, _script_unraisablehook
    stop_tracing()
    in_flight = raises = raises + 1
    channel.notice("unwinding")
    if raises > _MOST_RAISES:
        _die_of_sigterm()
    # We may be interrupting the `finally` of the error that made the group stop, so report that error.
    if raises == 1 and isinstance(pending := sys.exc_info()[1], Exception):
        try_call(outcome.report, pending, False)
    if sys.unraisablehook is not _on_unraisable:
        _script_unraisablehook, sys.unraisablehook = sys.unraisablehook, _on_unraisable
    error = SystemExit(128 + c_signal.SIGTERM)
    vars(error)["_rankwarden"] = _SwallowDetector(raises)
    return error


class _SwallowDetector:
    """Stored on our SystemExit, and freed with it. If the script is still running then, it has swallowed the exit."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()

    def __del__(self) -> None:
        global allowed, in_flight
        if not allowed or in_flight != self._number:
            return
        if frame := frames.get_frame().f_back:
            if get_ident() == stacks.main_thread:
                _trace(frame, opcodes=True)
            in_flight = 0
        else:
            allowed = False


def _on_unraisable(unraisable: Any) -> None:
    if not isinstance(getattr(unraisable.exc_value, "_rankwarden", None), _SwallowDetector):
        _script_unraisablehook(unraisable)


def _die_of_sigterm() -> None:
    """The script catches everything, so it dies of the signal as it would without us."""
    try_call(getattr(atexit, RUN_HOOKS))
    for stream in (sys.stdout, sys.stderr):
        try_call(lambda each: each.flush(), stream)
    set_handler(c_signal.SIGTERM, c_signal.SIG_DFL)
    os.kill(os.getpid(), c_signal.SIGTERM)


def _resend_when_due() -> None:
    global in_flight, _resent
    c_signal.pthread_sigmask(c_signal.SIG_BLOCK, c_signal.valid_signals())
    polls = 0
    while allowed:
        sleep(_POLL_INTERVAL)
        if not allowed or outcome.raised or not (main := frames.current_frames().get(stacks.main_thread)):
            continue
        if in_flight:
            polls = 0 if frames.may_be_handling_exception(stacks.main_thread) else polls + 1
            if polls >= _POLLS_UNTIL_KEPT:
                in_flight = polls = 0
        elif not (checkpoints.hold_sigterm(main) or _resent or _is_in_cleanup(main)):
            _resent = True
            c_signal.pthread_kill(stacks.main_thread, c_signal.SIGTERM)
        del main
