"""Replacing a function so that the script cannot tell, by its name, by a pickle or by a traceback."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, TracebackType
    from typing import Any

OUR_FOLDER = os.path.dirname(__file__) + os.sep
#: On PYTHONPATH, it has Python load this package at start-up.
BOOT_FOLDER = OUR_FOLDER + "boot"
#: In place of an empty PYTHONPATH. In `$PYTHONPATH:src` that means the current folder, and `sitecustomize` keeps it so.
BOOT_FOR_EMPTY = os.path.join(BOOT_FOLDER, ".")


class PatchedFunction:
    """Calls the replacement, and has the original's attributes: with `__class__`, enough to satisfy `inspect`.

    It is not a function, because like the built-ins that it replaces it must not bind as a method.
    """

    __slots__ = ("__weakref__", "original", "replacement")

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        object.__setattr__(self, "original", original)
        object.__setattr__(self, "replacement", replacement)

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        try:
            return _own_attribute(self, "replacement")(*arguments, **keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __getattribute__(self, name: str) -> Any:
        return (
            _own_attribute(self, name)
            if name in ("__call__", "__reduce_ex__")
            else getattr(_own_attribute(self, "original"), name)
        )

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_own_attribute(self, "original"), name, value)

    def __reduce_ex__(self, protocol: object) -> str:
        return str(_own_attribute(self, "original").__name__)

    def __repr__(self) -> str:
        return repr(_own_attribute(self, "original"))


_own_attribute = object.__getattribute__


def replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    setattr(owner, name, PatchedFunction(getattr(owner, name), replacement))


def replace_method(owner: type, name: str, before: Callable[..., object]) -> None:
    """Have `before` called first with the same arguments. Its errors are ignored."""
    original = getattr(owner, name)

    def method(*arguments: object, **keywords: object) -> object:
        try_call(lambda: before(*arguments, **keywords))
        return original(*arguments, **keywords)

    setattr(owner, name, _PatchedMethod(original, method))


def wrap_method(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    """Have `wrapper` called in its place, with the original method and then the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, _PatchedMethod(original, lambda *given, **named: wrapper(original, *given, **named)))


class _PatchedMethod(PatchedFunction):
    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else _BoundMethod(self, instance)


#: `types.MethodType`, without the import.
_BoundMethod: Any = type(PatchedFunction.__init__.__get__(object))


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


def try_call(function: Callable[..., object], *arguments: object) -> None:
    """Call a function of ours, and ignore its errors so that they never reach the script."""
    try:
        function(*arguments)
    except Exception as error:
        if os.environ.get("RANKWARDEN_DEBUG"):
            sys.stderr.write(f"rankwarden: probe: {function!r} failed: {error!r}\n")
