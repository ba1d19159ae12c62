"""The ranks' health samples, put on one time axis with a bounded number of points."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from ..time_spent import work_of
from ..wording import Entry

#: Each plot holds about this many values, over all its ranks.
_VALUES = 120_000
_FEWEST_POINTS, _MOST_POINTS = 60, 600
#: What each measure is multiplied by, to give MiB or percent, and the digits that are kept of it.
_MEASURES = {
    "rate": (1, 3),
    "memory": (2**-20, 4),
    "waited": (100, 2),
    "cpu": (1, 3),
    "gpu": (1, 2),
    "gpu_memory": (2**-20, 4),
}
#: A line goes from one attempt to the next only over fewer missing points than this.
_BRIDGED = 4

Line = list[float | None]


def plots(report: Entry) -> dict[str, Any]:
    """`lines` has a list for each measure that is known: for each of `ranks`, a value or None at each of `times`."""
    health = [each for each in report["health"] if each["samples"]]
    axis = _Axis(report, max(_FEWEST_POINTS, min(_MOST_POINTS, _VALUES // max(1, len(health)))), health)
    lines = {}
    for measure, (factor, digits) in _MEASURES.items():
        if any(sample.get(measure) is not None for each in health for sample in each["samples"]):
            lines[measure] = [_rounded(axis.line(each["samples"], measure), factor, digits) for each in health]
    return {
        "ranks": [{key: each[key] for key in ("role", "rank", "node")} for each in health],
        "times": [round(at, 3) for at in axis.times],
        "lines": lines,
        "progress": _progress(report, health),
    }


def _progress(report: Entry, health: Sequence[Entry]) -> dict[str, Line]:
    """The job's step over time. Each attempt's first and last step are in it, so that every loss shows."""
    sampled: dict[int, dict[float, tuple[float, int]]] = defaultdict(dict)
    width = max(report["duration"], 1) / _MOST_POINTS
    # The ranks of a job may count differently, so the line follows one of them.
    furthest = max(health, key=lambda rank: max(each["step"] or 0 for each in rank["samples"]), default=None)
    for sample in furthest["samples"] if furthest else ():
        if sample["step"] is not None:
            at = sample["time"] - report["started"]
            sampled[sample["attempt"]][at // width] = at, sample["step"]
    points: list[tuple[float, int | None]] = []
    for attempt in report["attempts"]:
        began, until = work_of(attempt, report)
        if began is not None and began <= until and attempt["last_step"] is not None:
            between = (each for each in sampled[attempt["number"]].values() if began < each[0] < until)
            points += [(began, attempt["start_step"] or 0), *between, (until, attempt["last_step"]), (until, None)]
    points.sort(key=lambda point: point[0])
    return {"times": [round(at, 3) for at, _ in points], "steps": [step for _, step in points]}


class _Axis:
    """Samples that are close in time share a point. A point with no sample breaks the lines at a restart."""

    def __init__(self, report: Entry, points: int, health: Sequence[Entry]) -> None:
        started, attempts, width = report["started"], report["attempts"], max(report["duration"], 1) / points
        pauses = [each for each in report["periods"] if each["part"] == "restarting"]
        long_pauses = [each["end"] for each in pauses if each["end"] - each["start"] > 2 * width]
        if len(attempts) <= points // 8:
            breaks = [each["started"] for each in attempts[1:]]
        else:
            starts = [each["started"] for each in attempts]
            breaks = sorted({starts[max(0, bisect.bisect(starts, end) - 1)] for end in long_pauses})

        groups: dict[tuple[int, float], list[float]] = defaultdict(list)
        for moment in {sample["time"] for each in health for sample in each["samples"]}:
            groups[bisect.bisect(breaks, moment - started), (moment - started) // width].append(moment)
        self.times: list[float] = []
        self._point_of: dict[float, int] = {}
        self._breaks: set[int] = set()
        previous = None
        for (section, _), moments in sorted(groups.items()):
            if previous not in (None, section):
                self._breaks.add(len(self.times))
                self.times.append(breaks[section - 1])
            self._point_of |= dict.fromkeys(moments, len(self.times))
            self.times.append(fmean(moments) - started)
            previous = section

    def line(self, samples: Iterable[Entry], measure: str) -> Line:
        values: dict[int, list[float]] = defaultdict(list)
        attempts = {}
        for sample in samples:
            if (value := sample.get(measure)) is not None:
                values[point := self._point_of[sample["time"]]].append(value)
                attempts[point] = sample["attempt"]
        known = {point: sum(each) / len(each) for point, each in values.items()}
        line: Line = [known.get(point) for point in range(len(self.times))]
        # Each node samples at its own moments, so a rank has no value at the points of other nodes.
        for left, right in itertools.pairwise(sorted(known)):
            missing = range(left + 1, right)
            joined = attempts[left] == attempts[right] or len(missing) < _BRIDGED
            if missing and joined and self._breaks.isdisjoint(missing):
                slope = (known[right] - known[left]) / (self.times[right] - self.times[left])
                line[left + 1 : right] = [known[left] + slope * (self.times[at] - self.times[left]) for at in missing]
        return line


def _rounded(line: Line, factor: float, digits: int) -> Line:
    """Short numbers make a small page."""
    rounded = (None if value is None else float(f"{value * factor:.{digits}g}") for value in line)
    return [int(value) if value is not None and value.is_integer() else value for value in rounded]
