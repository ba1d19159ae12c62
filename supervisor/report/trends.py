"""What the ranks' health samples show over time. Each rule is strict, since a false alarm is worse than none."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from .wording import Entry

_FEWEST_SAMPLES = 10
#: Memory has to grow by this share, and by this many bytes.
_GROWTH, _GROWTH_BYTES = 0.1, 32 * 2**20
#: A rate under this share of the usual one is slow.
_SLOW = 0.75


class Growth(NamedTuple):
    first: float
    last: float
    seconds: float


def memory_growth(samples: Sequence[Entry], measure: str) -> Growth | None:
    """The largest steady growth within one attempt. A start-up, one jump, or a cache that fills up is none."""
    known = (sample for sample in samples if sample.get(measure) is not None)
    attempts = (list(each) for _, each in itertools.groupby(known, lambda sample: sample["attempt"]))
    growths = (growth for each in attempts if (growth := _steady_growth(each, measure)))
    return max(growths, key=lambda growth: growth.last - growth.first, default=None)


def _steady_growth(samples: Sequence[Entry], measure: str) -> Growth | None:
    # Loading a model looks like a leak, so only what follows the first step counts.
    samples = [sample for sample in samples if sample["step"] is not None] or samples
    if len(samples) < _FEWEST_SAMPLES:
        return None
    start, seconds = samples[0]["time"], samples[-1]["time"] - samples[0]["time"]
    fifths: list[list[Entry]] = [[] for _ in range(5)]
    for sample in samples:
        fifths[min(4, int(5 * (sample["time"] - start) / (seconds or 1)))].append(sample)
    if not all(fifths):
        return None
    # The least of each fifth leaves out what is freed again. The first fifth is left out as a warm-up.
    floors = [min(fifth, key=lambda sample: sample[measure]) for fifth in fifths[1:]]
    rises = [after[measure] - before[measure] for before, after in itertools.pairwise(floors)]
    if sum(rises) < max(_GROWTH * floors[0][measure], _GROWTH_BYTES) or min(rises) < sum(rises) / 6:
        return None
    peak = max(fifths[-1], key=lambda sample: sample[measure])
    return Growth(floors[0][measure], peak[measure], peak["time"] - floors[0]["time"])


def slow_ranks(health: Sequence[Entry]) -> list[tuple[Entry, float]]:
    """The ranks whose usual step rate is far below that of their role, each with its share of it. Slowest first."""
    by_role: dict[str, list[tuple[Entry, float]]] = defaultdict(list)
    for rank in health:
        if len(rates := _rates(rank["samples"])) >= _FEWEST_SAMPLES // 2:
            by_role[rank["role"]].append((rank, median(rates)))
    slow = []
    for ranks in by_role.values():
        usual = sorted(rate for _, rate in ranks)[len(ranks) // 2]
        slow += [(rank, rate / usual) for rank, rate in ranks if rate < _SLOW * usual]
    return sorted(slow, key=lambda each: each[1])


def slowdown(health: Sequence[Entry]) -> tuple[float, float] | None:
    """The ranks' usual step rate in the first and in the last quarter of their samples, if it has fallen."""
    ranks = [rates for rank in health if len(rates := _rates(rank["samples"])) >= 2 * _FEWEST_SAMPLES]
    if not ranks:
        return None
    early = median(median(rates[: len(rates) // 4]) for rates in ranks)
    late = median(median(rates[-(len(rates) // 4) :]) for rates in ranks)
    return (early, late) if late < _SLOW * early else None


def _rates(samples: Sequence[Entry]) -> list[float]:
    """A rate of 0 is a start-up or a stall, and says nothing of the pace."""
    return [sample["rate"] for sample in samples if sample.get("rate")]
