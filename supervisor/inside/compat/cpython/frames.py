"""Stack frames, and the bytecode instruction at which a frame stands."""

from __future__ import annotations

import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

get_frame = sys._getframe

#: The function at the bottom of the main thread's stack, under `python SCRIPT` and `python -m MODULE`.
SCRIPT_ENTRY_POINTS = ("<module>", "_run_module_as_main")
#: Prefixes of instruction names.
RETURNS = ("RETURN_",)
CALLS_AND_LOOP_ENDS = ("CALL", "JUMP_BACKWARD", "POP_JUMP_BACKWARD", "JUMP_ABSOLUTE")
_ENTERS_WITH = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
#: DUP_TOP, DUP_TOP, CALL_FUNCTION 3
_EXIT_CALL_IN_3_9 = b"\x04\x00\x04\x00\x83\x03"


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by thread id."""
    return _without_collections(sys._current_frames)


def _without_collections(of_each_thread: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    # Some releases of 3.11 deadlock if a garbage collection starts inside such a call.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return of_each_thread()
    finally:
        if collecting:
            gc.enable()


def may_be_handling_exception(thread: int) -> bool:
    """Always true on Python 3.9, which cannot tell."""
    return sys.version_info < (3, 10) or exception_in(thread) is not None


def exception_in(thread: int) -> BaseException | None:
    """The exception that a thread is handling. Always None on Python 3.9."""
    if sys.version_info < (3, 10):
        return None
    found: Any = _without_collections(sys._current_exceptions).get(thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error


def names_on_line(frame: FrameType) -> list[str]:
    """The variables and attributes that the frame's current line has loaded so far."""
    import dis

    starts, line, names = dict(dis.findlinestarts(frame.f_code)), None, []
    last, current_line = frame.f_lasti, frame.f_lineno
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset, line)
        is_load = instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST"
        if is_load and line == current_line and instruction.offset < last and isinstance(instruction.argval, str):
            names.append(instruction.argval)
    return names


def names_of_call(frame: FrameType) -> list[str]:
    """The dotted name of what the frame is calling. Where that is not known, all the names on its line so far.

    In `weights.cpu().numpy().tofile(path)` only `tofile` can be running, and it waits for no GPU.
    """
    import dis

    names: list[str] = []
    if sys.version_info >= (3, 11):
        last = frame.f_lasti
        spans = [(each.positions, each.argval) for each in dis.get_instructions(frame.f_code) if each.offset <= last]
        call, previous = spans[-1][0], None
        for span, value in spans:
            # The parts of the callee begin where the call does, and each takes in the one before.
            is_part = span and call and (span.lineno, span.col_offset) == (call.lineno, call.col_offset)
            if is_part and span not in (call, previous):
                names, previous = [*names, value] if isinstance(value, str) else [], span
    return names or names_on_line(frame)


def current_opcode(frame: FrameType) -> int:
    """An index into `opcode.opname`. For a frame that has ended, it is the last instruction that ran."""
    return frame.f_code.co_code[frame.f_lasti]


def is_calling_exit_in_3_9(frame: FrameType) -> bool:
    """Python 3.9 gives a `with` block's call of `__exit__` the line of its last statement, so the line cannot tell."""
    return sys.version_info < (3, 10) and frame.f_code.co_code.endswith(_EXIT_CALL_IN_3_9, 0, frame.f_lasti + 2)


def has_enter_ahead(frame: FrameType, lines: range) -> bool:
    """Whether the frame has yet to call an `__enter__` of the `with` statement on these lines."""
    import dis

    starts, line = dict(dis.findlinestarts(frame.f_code)), None
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset, line)
        if instruction.opname in _ENTERS_WITH and instruction.offset > frame.f_lasti and line in lines:
            return True
    return False
