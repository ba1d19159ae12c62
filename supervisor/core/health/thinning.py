"""Keeping a node's samples few: the newest stay as they are, and older ones are merged evenly over the job's time."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ..records.health import NodeHealth, Sample

#: Lines of a node's file. With many ranks there are fewer, so that all nodes together hold about `_SAMPLES`.
_MOST_LINES, _FEWEST_LINES, _SAMPLES = 720, 64, 100_000


def most_lines(ranks_in_job: int) -> int:
    return max(_FEWEST_LINES, min(_MOST_LINES, _SAMPLES // max(1, ranks_in_job)))


def thinned(lines: Sequence[NodeHealth], most: int) -> list[NodeHealth]:
    """At most three quarters of `most`. The first line stays too, since a leak is measured from it."""
    first, *older = lines[: max(1, len(lines) - most // 4)]
    parts, total = most // 2 - 2, sum(each.seconds for each in older) or 1.0
    # By the time that lines stand for, and not by their clock, which may jump.
    ends = itertools.accumulate(each.seconds for each in older)
    placed = ((int((end - each.seconds / 2) / total * parts), each) for end, each in zip(ends, older, strict=True))
    merged = [_merged([line for _, line in part]) for _, part in itertools.groupby(placed, key=lambda each: each[0])]
    return [first, *merged, *lines[1 + len(older) :]]


def _merged(lines: Sequence[NodeHealth]) -> NodeHealth:
    if len(lines) == 1:
        return lines[0]
    by_role: dict[str, dict[int, list[tuple[float, Sample]]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        for role, samples in line.samples.items():
            for sample in samples:
                by_role[role][sample.rank].append((line.seconds, sample))
    merged = {
        role: [replace(each[-1][1], **summed_up(each)) for each in ranks.values()] for role, ranks in by_role.items()
    }
    return replace(lines[-1], seconds=round(sum(each.seconds for each in lines), 2), samples=merged)


def summed_up(samples: Sequence[tuple[float, Sample]]) -> dict[str, float | None]:
    """The most memory, and the means of the other figures. Each sample comes with the seconds that it stands for."""
    means = {name: _mean(samples, name) for name in ("cpu", "rate", "waited", "gpu")}
    return means | {name: _most(samples, name) for name in ("memory", "gpu_memory", "allocated")}


def _most(samples: Sequence[tuple[float, Sample]], name: str) -> float | None:
    return max((value for _, each in samples if (value := getattr(each, name)) is not None), default=None)


def _mean(samples: Sequence[tuple[float, Sample]], name: str) -> float | None:
    known = [(seconds, value) for seconds, each in samples if (value := getattr(each, name)) is not None]
    total = sum(seconds for seconds, _ in known)
    return brief(sum(seconds * value for seconds, value in known) / total) if total else None


def brief(value: float | None) -> float | None:
    """To four significant digits."""
    return None if value is None else float(f"{value:.4g}")
