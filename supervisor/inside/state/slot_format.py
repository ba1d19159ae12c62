"""A slot is a file in memory: a head of one page, and then the bytes of a safetensors file.

The supervisor reads only the head. It stores and sends the rest as it is.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

HEAD_SIZE = 4096
VERSION = "1"
#: Every header begins with this and eight hexadecimal digits. On disk they are the CRC-32 of all that follows them.
BEFORE_CHECKSUM = b'{"__metadata__":{"crc32":"'
CHECKSUM_AT = 8 + len(BEFORE_CHECKSUM)

_STEP, _REST = struct.Struct("<q"), struct.Struct("<3q")


class Key(NamedTuple):
    """Ranks' states belong together only if their keys are equal. The greater key is the newer."""

    #: The attempt that made it, by when that began, in milliseconds since 1970.
    origin: int
    step: int
    #: The origin of the first attempt in its chain of resumes.
    lineage: int


class Head(NamedTuple):
    key: Key
    size: int


def read_head(descriptor: int) -> Head | None:
    """None if the slot is empty, or is being written."""
    data = os.pread(descriptor, _STEP.size + _REST.size, 0).ljust(_STEP.size + _REST.size, b"\0")
    (step,), (origin, lineage, size) = _STEP.unpack_from(data), _REST.unpack_from(data, _STEP.size)
    return Head(Key(origin, step, lineage), size) if step > 0 else None


def write_head(descriptor: int, head: Head) -> None:
    """The step goes last, since it is what makes the slot count."""
    os.pwrite(descriptor, _REST.pack(head.key.origin, head.key.lineage, head.size), _STEP.size)
    os.pwrite(descriptor, _STEP.pack(head.key.step), 0)


def clear_head(descriptor: int) -> None:
    os.pwrite(descriptor, _STEP.pack(0), 0)
