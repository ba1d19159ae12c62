"""One of a rank's two slots: mapping it, laying a state out in it, and reading that back."""

from __future__ import annotations

import json
import mmap
import os

from ..connection import Descriptor
from . import arrays, slot_format
from .arrays import Array, CannotKeep
from .slot_format import HEAD_SIZE, Head, Key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

#: Room for the header and the data to grow a little, as a log does, before the slot has to be laid out again.
_SLACK = 1 / 8
_MOST_SLACK = 2**20


class Layout:
    """Where each array goes. The largest items come first, which aligns them all with no gaps, as safetensors asks."""

    def __init__(self, found: Sequence[Array]) -> None:
        self.key = _key_of(found)
        self.offsets = [0] * len(found)
        self.data_size = 0
        entries = {}
        for index in sorted(range(len(found)), key=lambda index: -found[index].item_size):
            each, start = found[index], self.data_size
            self.offsets[index], self.data_size = start, start + each.size
            entries[each.name] = {"dtype": each.type_name, "shape": each.shape, "data_offsets": [start, self.data_size]}
        self._entries = f",{_compact(entries)[1:]}".encode() if entries else b"}"

    def fits(self, found: Sequence[Array]) -> bool:
        return self.key == _key_of(found)

    def header(self, metadata: Mapping[str, str]) -> bytes:
        return b'%s00000000",%s%s' % (slot_format.BEFORE_CHECKSUM, _compact(metadata)[1:].encode(), self._entries)


class Slot:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = Descriptor(descriptor)
        self.memory = memoryview(b"")
        self._data_start = 0
        self._layout: Layout | None = None
        #: For each array of the layout, a tensor or a memoryview in this slot.
        self._targets: list[Any] = []

    def size_needed(self, header: bytes, layout: Layout) -> int:
        size = HEAD_SIZE + self._start_for(header) + layout.data_size
        return len(self.memory) if size <= len(self.memory) else _with_slack(size)

    def _start_for(self, header: bytes) -> int:
        return self._data_start if 8 + len(header) <= self._data_start else _with_slack(8 + len(header))

    @property
    def file_size(self) -> int:
        return os.fstat(self._number).st_size

    def map(self, size: int) -> None:
        """It never shrinks, since that would crash whoever has it mapped."""
        self.memory, self._layout, self._targets = memoryview(b""), None, []
        if size > self.file_size:
            os.posix_fallocate(self._number, 0, size)
        mapped = mmap.mmap(self._number, self.file_size, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        mapped.madvise(mmap.MADV_DONTDUMP)
        self.memory = memoryview(mapped)

    def clear(self) -> None:
        slot_format.clear_head(self._number)

    def lay_out(self, header: bytes, layout: Layout, found: Sequence[Array]) -> list[Any]:
        """Writes the header, and returns where to copy each array."""
        start = self._start_for(header)
        self.memory[HEAD_SIZE : HEAD_SIZE + start] = (start - 8).to_bytes(8, "little") + header.ljust(start - 8)
        if layout is not self._layout or start != self._data_start:
            data = self.memory[HEAD_SIZE + start :]
            self._targets = [_target(data[at : at + each.size], each) for at, each in zip(layout.offsets, found)]
            self._layout, self._data_start = layout, start
        return self._targets

    def seal(self, key: Key) -> None:
        assert self._layout
        slot_format.write_head(self._number, Head(key, self._data_start + self._layout.data_size))

    def read(self) -> tuple[dict[str, str], dict[str, memoryview]]:
        """The metadata, and each array's bytes by its name."""
        if (head := slot_format.read_head(self._number)) is None:
            raise CannotKeep("it is incomplete")
        self.map(0)
        file = self.memory[HEAD_SIZE : HEAD_SIZE + head.size]
        self._data_start = 8 + int.from_bytes(file[:8], "little")
        entries, data = json.loads(bytes(file[8 : self._data_start])), file[self._data_start :]
        metadata = entries.pop("__metadata__")
        return metadata, {name: data[slice(*each["data_offsets"])] for name, each in entries.items()}

    def close(self) -> None:
        self.memory, self._targets = memoryview(b""), []
        self._descriptor.close()

    @property
    def _number(self) -> int:
        if not self._descriptor.status():
            raise CannotKeep("the script has closed a descriptor of rankwarden's")
        return self._descriptor.number


def _target(data: memoryview, array: Array) -> object:
    return data if type(array.source) is bytes else arrays.view_of(data, array.source.dtype, array.source.shape)


def _key_of(found: Sequence[Array]) -> object:
    return [(*each[:5], getattr(each.source, "dtype", None), getattr(each.source, "shape", None)) for each in found]


def _with_slack(size: int) -> int:
    return -(-int(size + min(size * _SLACK, _MOST_SLACK)) // HEAD_SIZE) * HEAD_SIZE


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
