"""What the ranks' health samples show over time. Each rule is strict, since a false alarm is worse than none."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import median, median_high
from typing import NamedTuple

from .wording import Entry

_FEWEST_SAMPLES = 10
#: Memory has to grow by this share, and by this many bytes.
_GROWTH, _GROWTH_BYTES = 0.1, 32 * 2**20
#: A rate under this share of the usual one is slow.
_SLOW = 0.75
_JUDGED_BY = {"memory": "allocated", "gpu_memory": "gpu_memory"}


class Growth(NamedTuple):
    first: float
    last: float
    seconds: float


def memory_growth(samples: Sequence[Entry], measure: str) -> Growth | None:
    """The largest steady growth within one attempt. A start-up, one jump, or a cache that fills up is none."""
    # Loading a model looks like a leak, so only what follows an attempt's first step counts.
    samples = [sample for sample in samples if sample["step"] is not None] or samples
    known = (sample for sample in samples if sample.get(_JUDGED_BY[measure]) is not None)
    attempts = (list(each) for _, each in itertools.groupby(known, lambda sample: sample["attempt"]))
    growths = (growth for each in attempts if (growth := _steady_growth(_until_last_step(each), measure)))
    return max(growths, key=lambda growth: growth.last - growth.first, default=None)


def _until_last_step(samples: Sequence[Entry]) -> Sequence[Entry]:
    """Memory stays level through a final evaluation or a hang, which would hide a leak."""
    steps = [sample["step"] for sample in samples]
    moves = (place for place in range(1, len(steps)) if steps[place] != steps[place - 1])
    return samples[: max(moves, default=len(steps)) + 1]


def _steady_growth(samples: Sequence[Entry], measure: str) -> Growth | None:
    if len(samples) < _FEWEST_SAMPLES:
        return None
    start, seconds = samples[0]["time"], samples[-1]["time"] - samples[0]["time"]
    fifths: list[list[Entry]] = [[] for _ in range(5)]
    for sample in samples:
        fifths[min(4, int(5 * (sample["time"] - start) / (seconds or 1)))].append(sample)
    if not all(fifths):
        return None
    # The least of each fifth leaves out what is freed again. The first fifth is left out as a warm-up.
    size = itemgetter(_JUDGED_BY[measure])
    floors = [min(fifth, key=size) for fifth in fifths[1:]]
    rises = [size(after) - size(before) for before, after in itertools.pairwise(floors)]
    if sum(rises) < max(_GROWTH * size(floors[0]), _GROWTH_BYTES) or min(rises) < sum(rises) / 6:
        return None
    first, peak = floors[0], max(fifths[-1], key=size)
    return Growth(first[measure], first[measure] + size(peak) - size(first), peak["time"] - first["time"])


def slow_ranks(health: Sequence[Entry]) -> list[tuple[Entry, float]]:
    """The ranks whose usual step rate is far below that of their role, each with its share of it. Slowest first."""
    # Attempt by attempt, since some ranks of an elastic job are only there when it is larger and slower.
    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    for rank in health:
        for attempt, samples in itertools.groupby(_stepping(rank), itemgetter("attempt")):
            rates[rank["role"], attempt].append(_usual(list(samples)))
    usual = {key: median_high(each) for key, each in rates.items()}

    def share_of(rank: Entry) -> float:
        return _usual(_stepping(rank), lambda sample: sample["rate"] / usual[rank["role"], sample["attempt"]])

    shares = ((rank, share_of(rank)) for rank in health if len(_stepping(rank)) >= _FEWEST_SAMPLES // 2)
    return sorted((each for each in shares if each[1] < _SLOW), key=itemgetter(1))


def slowdown(health: Sequence[Entry]) -> tuple[float, float] | None:
    """The ranks' usual step rate in the first and in the last quarter of their time, if it has fallen.

    Only the attempts that had as many ranks as the latest are compared.
    """
    sizes = Counter(attempt for rank in health for attempt in {each["attempt"] for each in _stepping(rank)})
    latest = sizes[max(sizes, default=0)]
    alike = ([each for each in _stepping(rank) if sizes[each["attempt"]] == latest] for rank in health)
    if not (ranks := [samples for samples in alike if len(samples) >= 2 * _FEWEST_SAMPLES]):
        return None
    early = median(_usual(_leading(samples, 0.25)) for samples in ranks)
    late = median(_usual(_leading(samples[::-1], 0.25)) for samples in ranks)
    return (early, late) if late < _SLOW * early else None


def _stepping(rank: Entry) -> list[Entry]:
    """A rate of 0 is a start-up, a stall or the job's end, and says nothing of the pace."""
    return [sample for sample in rank["samples"] if sample["rate"]]


def _usual(samples: Sequence[Entry], figure: Callable[[Entry], float] = itemgetter("rate")) -> float:
    """The median over time. A long job has most of its samples in its last minutes."""
    return figure(_leading(sorted(samples, key=figure), 0.5)[-1])


def _leading(samples: Sequence[Entry], share: float) -> Sequence[Entry]:
    """The first samples, which stand for that share of the time."""
    ends = list(itertools.accumulate(sample["seconds"] for sample in samples))
    return samples[: bisect.bisect(ends, share * ends[-1]) + 1]
