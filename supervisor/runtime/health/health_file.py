"""Writes `rank_health.jsonl`. What a full or stalled disk does not take is dropped."""

import contextlib
import functools
import json
import os

import msgspec

from ...core.health.thinning import most_lines, thinned
from ...core.records.health import NodeHealth
from ...report.health import lines_in
from ...runs.folder import RunFolder
from ..output.writer import Writer

_MOST_QUEUED = 16


class HealthFile:
    def __init__(self, folder: RunFolder, writer: Writer) -> None:
        self._folder = folder
        self._writer = writer
        # Each count is written by one thread only.
        self._queued = self._taken = self._lines = 0
        self._may_end_mid_line = False

    def add(self, line: NodeHealth, ranks_in_job: int) -> None:
        if self._queued - self._taken < _MOST_QUEUED:
            self._queued += 1
            self._writer.put(functools.partial(self._write, line, most_lines(ranks_in_job)))

    def _write(self, line: NodeHealth, most: int, _: bytes) -> None:
        self._taken += 1
        with contextlib.suppress(OSError):
            if self._lines >= most:
                self._thin(most)
            start, self._may_end_mid_line = b"\n" * self._may_end_mid_line, True
            with open(self._folder.health, "ab", opener=_private) as file:
                self._lines += 1
                file.write(start + _encoded(line))
            self._may_end_mid_line = False

    def _thin(self, most: int) -> None:
        folder = self._folder
        lines = lines_in(folder.health.read_bytes()) if folder.health.exists() else []
        lines = thinned(lines, most) if lines else []
        try:
            with open(folder.health_draft, "wb", opener=_private) as draft:
                draft.writelines(map(_encoded, lines))
            folder.health_draft.replace(folder.health)
        finally:
            folder.health_draft.unlink(missing_ok=True)
        self._lines = len(lines)


def _encoded(line: NodeHealth) -> bytes:
    # Not msgspec's JSON, which refuses the broken UTF-8 that a role's name may have.
    return json.dumps(msgspec.to_builtins(line), separators=(",", ":")).encode() + b"\n"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
