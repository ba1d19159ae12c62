"""The script's open files, for when Python's own finalization may never reach them."""

from __future__ import annotations

import _io
import gc
import sys

from .disguise import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLAIN = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)


def flush_all() -> None:
    for file in [each for each in gc.get_objects() if type(each) in _PLAIN]:
        quietly(file.flush)


def close_all() -> None:
    """Outer layers first, since a compressed file writes its trailer to the one below."""
    flush_all()
    kinds: set[type] = {*_subclasses(_io._IOBase), *_archive_types()}
    standard = {id(layer) for stream in (sys.__stdout__, sys.__stderr__) for layer in _layers(stream)}
    files: list[Any] = [each for each in gc.get_objects() if type(each) in kinds and id(each) not in standard]
    for file in sorted(files, key=_depth):
        # Closing a reader waits for whichever thread is blocked in it.
        if not isinstance(file, _io.BufferedReader):
            quietly(file.close)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            quietly(stream.flush)


def _depth(file: object) -> int:
    if isinstance(file, _io.TextIOWrapper):
        return 0
    return 3 if isinstance(file, _io.FileIO) else 2 if isinstance(file, _PLAIN) else 1


def _layers(stream: Any) -> list[object]:
    buffer = getattr(stream, "buffer", None)
    return [stream, buffer, getattr(buffer, "raw", None)]


def _archive_types() -> list[type]:
    return _subclasses(sys.modules["zipfile"].ZipFile) if "zipfile" in sys.modules else []


def _subclasses(root: type) -> list[type]:
    found = [root]
    for kind in found:
        found += type.__subclasses__(kind)
    return found
