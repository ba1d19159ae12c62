"""`--state-dir`: a folder for each kept step, with a safetensors file for each rank. All of this runs on threads.

A file appears whole or not at all, and a step counts only if every rank's file is there. So the nodes need not
agree on anything while they write.
"""

import contextlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ...core.state.choice import Holding
from ...inside.state import slot_format as form
from ...inside.state.slot_format import CHECKSUM_AT, HEAD_SIZE, Head, Key

CHUNK = 4 * 2**20
GIVEN_UP = "given-up-"
_FOLDER = re.compile(r"step-([0-9]{1,18})-([0-9a-f]{1,15})-([0-9a-f]{1,15})")
_FILE = re.compile(r"rank-([0-9]{1,9})-of-([0-9]{1,9})\.safetensors")
_CHECKED_FROM = CHECKSUM_AT + 8


class Overwritten(Exception):
    """A rank has put a later step in the slot while it was being read."""


class Damaged(Exception):
    pass


def chunks_of(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for at in range(start, end, CHUNK):
        yield os.pread(descriptor, min(CHUNK, end - at), at)


def write_all(descriptor: int, data: bytes | memoryview, at: int) -> int:
    """Returns where it ends."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, at)
        rest, at = rest[written:], at + written
    return at


class StateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path_of(self, key: Key, prefix: str = "") -> Path:
        return self.root / f"{prefix}step-{key.step}-{key.lineage:x}-{key.origin:x}"

    def file_of(self, key: Key, rank: int, world: int, prefix: str = "") -> Path:
        return self.path_of(key, prefix) / f"rank-{rank}-of-{world}.safetensors"

    def holdings(self) -> list[Holding]:
        ranks = defaultdict(list)
        for key in self._keys():
            for found in filter(None, map(_FILE.fullmatch, _names_in(self.path_of(key)))):
                ranks[key, int(found[2])].append(int(found[1]))
        return [Holding(key=key, world=world, ranks=tuple(each), on_disk=True) for (key, world), each in ranks.items()]

    def _keys(self) -> list[Key]:
        found = filter(None, map(_FOLDER.fullmatch, _names_in(self.root)))
        return [Key(int(each[3], 16), int(each[1]), int(each[2], 16)) for each in found]

    def remove(self, is_unwanted: Callable[[Key], bool]) -> None:
        """Only files of ours. Other nodes may be removing the same ones."""
        for folder in map(self.path_of, filter(is_unwanted, self._keys())):
            with contextlib.suppress(OSError):
                for name in filter(_FILE.search, _names_in(folder)):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


def write(slot: int, key: Key, path: Path, on_progress: Callable[[], None]) -> None:
    """It closes `slot`."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_draft(slot, key, draft, on_progress)
            draft.replace(path)
            for folder in (path.parent, path.parent.parent):
                _sync(folder)
    finally:
        os.close(slot)
        with contextlib.suppress(OSError):
            draft.unlink()


def _write_draft(slot: int, key: Key, draft: Path, on_progress: Callable[[], None]) -> None:
    if (head := form.read_head(slot)) is None or head.key != key:
        raise Overwritten
    with open(draft, "xb", buffering=0) as file:
        checksum, at = 0, write_all(file.fileno(), os.pread(slot, _CHECKED_FROM, HEAD_SIZE), 0)
        for chunk in chunks_of(slot, HEAD_SIZE + at, HEAD_SIZE + head.size):
            checksum, at = zlib.crc32(chunk, checksum), write_all(file.fileno(), chunk, at)
            on_progress()
        if form.read_head(slot) != head:
            raise Overwritten
        write_all(file.fileno(), b"%08x" % checksum, CHECKSUM_AT)
        os.fsync(file.fileno())


def read(path: Path, key: Key, slot: int, has_room: Callable[[int], bool], on_progress: Callable[[], None]) -> None:
    """It closes `slot`."""
    try:
        with open(path, "rb", buffering=0) as file:
            start, size = file.read(_CHECKED_FROM), os.fstat(file.fileno()).st_size
            if not has_room(size):
                raise Damaged(f"{path} does not fit in memory")
            checksum, at = 0, write_all(slot, start, HEAD_SIZE)
            for chunk in chunks_of(file.fileno(), len(start), size):
                checksum, at = zlib.crc32(chunk, checksum), write_all(slot, chunk, at)
                on_progress()
        stated_length = int.from_bytes(start[:8], "little")
        if start[8:] != b"%s%08x" % (form.BEFORE_CHECKSUM, checksum) or (stated_length + 8) % HEAD_SIZE:
            raise Damaged(f"{path} is damaged: its checksum does not match")
        form.write_head(slot, Head(key, size))
    finally:
        os.close(slot)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _sync(folder: Path) -> None:
    # Not every file system can sync a folder.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)
