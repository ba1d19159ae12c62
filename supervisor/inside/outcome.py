"""How the script has ended: its uncaught exception, reported as it is raised, and its exit code."""

from __future__ import annotations

import sys

from . import channel
from .disguise import StandIn, hide_our_frames, quietly, replace, without_our_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType

_LONGEST_TEXT = 8000

raised = False
#: The code of the latest SystemExit that we know of.
requested_code: int | None = None
_outermost_frame: FrameType | None = None


def install() -> None:
    original_hook, original_exit = sys.excepthook, sys.exit

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        quietly(look_for_uncaught)
        hide_our_frames(error if isinstance(error, BaseException) else None)
        original_hook(kind, error, without_our_frames(traceback))

    def exit(code: str | int | None = None, /) -> None:
        global requested_code
        requested_code = code_of(code)
        original_exit(code)

    # Libraries compare the two to see whether a hook is installed.
    stand_in = StandIn(original_hook, excepthook)
    if sys.excepthook is sys.__excepthook__:
        sys.__excepthook__ = stand_in
    sys.excepthook = stand_in
    replace(sys, "exit", exit)


def code_of(requested: object) -> int:
    return int(requested) & 0xFF if isinstance(requested, int) else int(requested is not None)


def look_for_uncaught() -> None:
    """Python notes an uncaught exception before it calls any hook, so this works whoever owns that."""
    global raised
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # pytest and consoles set these too, but only a real one has come up through the outermost frame.
    # A script that does not compile has no frames at all.
    is_real = _is_outermost(traceback.tb_frame) if traceback else isinstance(error, SyntaxError) and _never_ran()
    if not raised and error is not None and is_real:
        raised = True
        report(error, uncaught=True)


def _is_outermost(frame: FrameType) -> bool:
    return frame.f_back is None and _runs_the_script(frame)


def _never_ran() -> bool:
    return all(name.startswith("__") for name in vars(sys.modules["__main__"]))


def _runs_the_script(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("<module>", "_run_module_as_main")


def report(error: BaseException, uncaught: bool) -> None:
    from time import monotonic

    at = monotonic()
    import traceback

    hide_our_frames(error)
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    # A SyntaxError starts with its indented source.
    lines = [line for line in traceback.format_exception_only(type(error), error) if not line.startswith(" ")]
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 4]}\n  ...\n{text[-_LONGEST_TEXT * 3 // 4 :]}"
    channel.send("raised", at=at, message="".join(lines[:1]).strip()[:2000], traceback=text, uncaught=uncaught)


def watch_the_script() -> None:
    """Call from the main thread while the script runs."""
    global _outermost_frame
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    if _runs_the_script(frame) and frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _outermost_frame = frame


def exit_code() -> int | None:
    """What Python is about to exit with, which it tells no exit hook. None if we cannot know."""
    global _outermost_frame
    frame, _outermost_frame = _outermost_frame, None
    if raised:
        return 1
    if frame is None:
        return requested_code or 0
    import opcode

    returned = opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
    return 0 if returned else requested_code


def forget_after_fork() -> None:
    global _outermost_frame
    _outermost_frame = None
