"""How the script has ended: its uncaught exception, and its exit code where that is certain."""

from __future__ import annotations

import sys

from . import channel
from .compat.cpython.frames import RETURNS, SCRIPT_ENTRY_POINTS, current_opcode, get_frame
from .patching import OUR_FOLDER, hide_our_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_LONGEST_TEXT = 8000
_WAYS_TO_EXIT = frozenset(("exit", "quit", "SystemExit"))

#: Only the exception of a unit's program is reported.
is_program = False
raised = False
#: The code of the latest `sys.exit`. Used only for blame.
requested_code: int | None = None
_outermost_frame: FrameType | None = None


def check_for_uncaught() -> None:
    """Python sets `sys.last_value` before it calls `sys.excepthook`, so this works whatever hook is installed."""
    global raised
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # pytest and consoles set these too, but only a real one has come up through the outermost frame.
    # A script that does not compile has no frames at all.
    is_real = _is_outermost(traceback.tb_frame) if traceback else isinstance(error, SyntaxError) and _never_ran()
    if not raised and error is not None and is_real:
        raised = True
        try:
            report(error, uncaught=not _hook_may_exit())
        finally:
            if type(error) is KeyboardInterrupt:
                _exit_by_sigint_again()


def _hook_may_exit() -> bool:
    """A `sys.excepthook` that exits chooses the status, which may be 0. Then only the real one can fail the job."""
    hooks = [getattr(sys, "excepthook", None)]
    for hook in hooks:
        if _WAYS_TO_EXIT.intersection(getattr(getattr(hook, "__code__", None), "co_names", ())):
            return True
        # torch.distributed wraps the hook that it finds.
        for cell in getattr(hook, "__closure__", None) or ():
            try:
                inner = cell.cell_contents
            except ValueError:
                continue
            if type(inner) is type(_hook_may_exit) and inner not in hooks:
                hooks.append(inner)
    return False


def _exit_by_sigint_again() -> None:
    """Python exits by SIGINT if the last source string that it ran raised this. Our imports have run others since."""
    try:
        exec("raise KeyboardInterrupt")
    except KeyboardInterrupt:
        pass


def _is_outermost(frame: FrameType) -> bool:
    return frame.f_back is None and _runs_the_script(frame)


def _never_ran() -> bool:
    return all(name.startswith("__") for name in vars(sys.modules["__main__"]))


def _runs_the_script(frame: FrameType) -> bool:
    return frame.f_code.co_name in SCRIPT_ENTRY_POINTS


def report(error: BaseException, uncaught: bool) -> None:
    if is_program:
        hide_our_frames(error)
        channel.send("raised", **describe(error), uncaught=uncaught)


def describe(error: BaseException) -> dict[str, Any]:
    """It changes nothing in the exception, which another thread may be handling."""
    from time import monotonic

    at = monotonic()
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{OUR_FOLDER}'))
    # A SyntaxError starts with its indented source.
    lines = [line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" ")]
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 4]}\n  ...\n{text[-_LONGEST_TEXT * 3 // 4 :]}"
    return {"at": at, "message": "".join(lines[:1]).strip()[:2000], "traceback": text}


def script_is_running() -> bool:
    """Whether it is the script that has called us, and not Python as it exits."""
    return _runs_the_script(_bottom_frame())


def remember_script_frame() -> None:
    """Call from the main thread while the script runs."""
    global _outermost_frame
    frame = _bottom_frame()
    if _runs_the_script(frame) and frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _outermost_frame = frame


def _bottom_frame() -> FrameType:
    frame = get_frame(1)
    while frame.f_back:
        frame = frame.f_back
    return frame


def exit_code() -> int | None:
    """The status that Python is about to exit with, or None if unknown. Exit hooks are not told it."""
    global _outermost_frame
    frame, _outermost_frame = _outermost_frame, None
    if raised:
        return None if _hook_may_exit() else 1
    if frame is None:
        return requested_code
    import opcode

    returned = opcode.opname[current_opcode(frame)].startswith(RETURNS)
    return 0 if returned else requested_code


def forget_after_fork() -> None:
    global _outermost_frame, is_program
    _outermost_frame, is_program = None, False
