"""Lines of code for stacks. Reading them can block, so it is a step of its own, for a thread."""

import contextlib
import os
import re
import tokenize
from collections.abc import Iterable

from ..core.records.stacks import Snapshot

_FRAME = re.compile(r'^  File "(.*)", line ([0-9]+), in .*\n(?!    )', re.MULTILINE)
_MOST_OLDER_FILES, _LARGEST_FILE = 32, 2 * 2**20

#: Text by path, the most recently read last. It is replaced and never changed, since threads share it.
_files: dict[str, str] = {}


def read_for(stack: str) -> None:
    _read(path for path, _ in _FRAME.findall(stack))


def read_for_snapshots(snapshots: Iterable[Snapshot]) -> None:
    _read(frame.file for each in snapshots for thread in each.threads for frame in thread.frames)


def with_source(stack: str) -> str:
    """Add each frame's line of code, where its file has been read."""

    def annotated(frame: re.Match[str]) -> str:
        number = int(frame[2])
        code = "".join(_files.get(frame[1], "").split("\n", number)[number - 1 : number]).strip()
        return frame[0] + f"    {code[:200]}\n" * bool(code)

    return _FRAME.sub(annotated, stack)


def _read(paths: Iterable[str]) -> None:
    global _files
    found = {}
    for path in set(paths):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if os.path.isfile(path):
                with tokenize.open(path) as file:
                    found[path] = file.read(_LARGEST_FILE)
    older = [each for each in _files.items() if each[0] not in found]
    _files = dict([*older[-_MOST_OLDER_FILES:], *found.items()])
