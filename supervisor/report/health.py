"""Each rank's health over the job, from the nodes' `rank_health.jsonl`."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from ..core.records.health import NodeHealth, Sample

_LAST_BYTES = 2048


def read_health(path: Path) -> list[NodeHealth]:
    """Runs of earlier releases have no such file."""
    try:
        return lines_in(path.read_bytes())
    except OSError:
        return []


def latest_health(path: Path) -> NodeHealth | None:
    """Reads only the file's end."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start, size = file.seek(0, os.SEEK_END), _LAST_BYTES
        while start:
            start = file.seek(max(0, start - size))
            if lines := lines_in(file.read()):
                return lines[-1]
            size *= 2
    return None


def lines_in(text: bytes) -> list[NodeHealth]:
    """Skips torn lines."""
    lines = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
            lines.append(msgspec.convert(json.loads(line), NodeHealth))
    return lines


def by_rank(lines: Iterable[NodeHealth]) -> dict[tuple[str, int], list[tuple[NodeHealth, Sample]]]:
    """By role and rank, each in the order of time. A rank may move to another node at a restart."""
    found = defaultdict(list)
    for line in sorted(lines, key=lambda each: each.time):
        for role, samples in line.samples.items():
            for sample in samples:
                found[role, sample.rank].append((line, sample))
    return dict(sorted(found.items(), key=lambda each: each[0][::-1]))


def health_json(lines: Iterable[NodeHealth]) -> list[dict[str, Any]]:
    return [
        {"rank": rank, "role": role, "node": seen[-1][0].node, "samples": [sample_json(*each) for each in seen]}
        for (role, rank), seen in by_rank(lines).items()
    ]


def sample_json(line: NodeHealth, sample: Sample) -> dict[str, Any]:
    fields = msgspec.structs.asdict(sample)
    del fields["rank"]
    return {"time": line.time, "seconds": line.seconds, "attempt": line.attempt, **fields}
