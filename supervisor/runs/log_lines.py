"""Reads one log as whole lines, with their times. A line's time is that of its last byte."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import time_index
from .labels import LONGEST_LINE, Source
from .log_part import OpenParts
from .rotated import RotatedLog

#: The bytes that the logs that are read side by side may hold in all: in chunks, and in unfinished lines.
_MEMORY_FOR_CHUNKS, _MEMORY_FOR_LINES = 64 * 2**20, 64 * 2**20
_SMALLEST_CHUNK, _LARGEST_CHUNK = 4096, 2**20


class Piece(NamedTuple):
    """Lines of one log that have the same time."""

    #: As in `time_index`, or 0 if it was not asked for.
    time: int
    text: bytes
    source: Source


class LogLines:
    def __init__(self, path: Path, source: Source, open_parts: OpenParts) -> None:
        self.log = RotatedLog(path, open_parts)
        self._source = source
        self._unfinished = bytearray()
        self._unfinished_time = 0
        self._put_off: tuple[Piece, Iterator[Piece]] | None = None

    def untimed(self, is_complete: bool) -> Iterator[Piece]:
        """What is new. Unless the log `is_complete`, an unfinished line waits for its end."""
        for _, _, chunk in self.log.read(_LARGEST_CHUNK):
            if end := chunk.rfind(b"\n") + 1:
                yield self._piece(0, chunk[:end])
            self._unfinished += chunk[end:]
            if len(self._unfinished) > LONGEST_LINE:
                yield self._piece(0, b"")
        if is_complete:
            yield from self._finish()

    def timed(self, is_complete: bool, among: int, until: int) -> Iterator[Piece]:
        """The same, for one of that many logs.

        Lines after `until` wait for the next call, since other logs may have got earlier lines after they were read.
        """
        pieces = self._timed(among)
        sources = [pieces]
        if self._put_off:
            (first, rest), self._put_off = self._put_off, None
            sources.insert(0, rest)
            yield first
        if is_complete:
            yield from itertools.chain(*sources, self._finish())
            return
        for source in sources:
            for piece in source:
                # A line from the future comes from a node whose clock is ahead.
                if until < piece.time <= time_index.now():
                    self._put_off = piece, source
                    return
                yield piece

    def _timed(self, among: int) -> Iterator[Piece]:
        size = max(_SMALLEST_CHUNK, min(_MEMORY_FOR_CHUNKS // among, _LARGEST_CHUNK))
        longest_line = max(size, min(_MEMORY_FOR_LINES // among, LONGEST_LINE))
        for part, offset, chunk in self.log.read(size):
            start = 0
            while (newline := chunk.find(b"\n", start)) >= 0:
                same_until, time = part.time_at(offset + newline)
                end = chunk.rfind(b"\n", newline, same_until - offset) + 1
                yield self._piece(time, chunk[start:end])
                start = end
            if start < len(chunk):
                self._unfinished += chunk[start:]
                self._unfinished_time = part.time_at(offset + len(chunk) - 1)[1]
            if len(self._unfinished) > longest_line:
                yield self._piece(self._unfinished_time, b"\n")

    def _finish(self) -> Iterator[Piece]:
        self.log.close()
        if self._unfinished:
            yield self._piece(self._unfinished_time, b"\n")

    def _piece(self, time: int, end: bytes) -> Piece:
        if self._unfinished:
            end = bytes(self._unfinished) + end
            self._unfinished.clear()
        return Piece(time, end, self._source)
