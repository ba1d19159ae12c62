"""Standing in for a function without showing: not by name, not in a pickle, not in a traceback."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, TracebackType
    from typing import Any

OUR_FOLDER = os.path.dirname(__file__) + os.sep


class StandIn:
    """Not a function, because like the built-ins that it replaces it must not bind as a method."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self._replacement = replacement
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(original, name, None))

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        try:
            return self._replacement(*arguments, **keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    setattr(owner, name, StandIn(getattr(owner, name), replacement))


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_FOLDER)


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback:
        if not is_ours(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback


def hide_our_frames(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        BaseException.with_traceback(error, without_our_frames(error.__traceback__))
        error = error.__cause__ if error.__cause__ is not None else error.__context__


def quietly(step: Callable[..., object], *arguments: object) -> None:
    """Run a step of our own. If it fails, the script must not notice."""
    try:
        step(*arguments)
    except Exception as error:
        if os.environ.get("RANKWARDEN_DEBUG"):
            sys.stderr.write(f"rankwarden: probe: {step!r} failed: {error!r}\n")
