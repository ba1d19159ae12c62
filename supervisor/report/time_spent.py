"""Where a job's time went, and the steps that its restarts lost. Times are seconds from the job's start."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from .wording import Entry

_PARTS = {
    "training": "training",
    "repeated": "doing lost steps again",
    "stalled": "stalled",
    "restarting": "restarting",
    "starting": "starting",
    "stopping": "stopping",
}


class Period(TypedDict):
    part: str
    start: float
    end: float


def time_spent(report: Entry, stalls: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """`periods` cover the job with no gap or overlap, and `time` has their sum for each part."""
    periods: list[Period] = []
    for part, end in _ends_of_parts(report):
        _extend(periods, part, min(end, report["duration"]))
    periods = _with_stalls(periods, stalls)
    periods = _with_repeats(periods, report)
    time = dict.fromkeys(_PARTS, 0.0)
    for period in periods:
        time[period["part"]] += period["end"] - period["start"]
    works = (work_of(attempt, report) for attempt in report["attempts"])
    training = sum(max(0.0, until - began) for began, until in works if began is not None)
    share = training / report["duration"] if report["duration"] else 0.0
    return {"training": training, "training_share": share, "time": time, "periods": periods}


def part_names(report: Entry) -> dict[str, str]:
    return _PARTS if report["counts_steps"] else _PARTS | {"training": "running (no steps were seen)"}


def work_of(attempt: Entry, report: Entry) -> tuple[float | None, float]:
    """From its first step to its failure or its end. With no steps seen in the job, from being ready."""
    ends = attempt["failed"], attempt["halted"], attempt["ended"], report["duration"]
    return attempt["first_step" if report["counts_steps"] else "ready"], next(at for at in ends if at is not None)


def _ends_of_parts(report: Entry) -> Iterator[tuple[str, float]]:
    attempts, duration = report["attempts"], report["duration"]
    for attempt in attempts:
        began, until = work_of(attempt, report)
        yield "starting" if attempt is attempts[0] else "restarting", until if began is None else min(began, until)
        yield "training", until
    if not attempts:
        yield "starting", duration
    else:
        yield "restarting" if report["state"] in ("restarting", "waiting") else "stopping", duration


def _extend(periods: list[Period], part: str, end: float) -> None:
    start = periods[-1]["end"] if periods else 0.0
    if end <= start:
        return
    if periods and periods[-1]["part"] == part:
        periods[-1]["end"] = end
    else:
        periods.append({"part": part, "start": start, "end": end})


def _with_stalls(periods: Sequence[Period], stalls: Sequence[tuple[float, float]]) -> list[Period]:
    """Stalls may overlap, since each node tells of the same one."""
    result: list[Period] = []
    waiting = sorted(stalls, reverse=True)
    for period in periods:
        while waiting and waiting[-1][0] < period["end"]:
            start, end = waiting.pop()
            _extend(result, period["part"], start)
            _extend(result, "stalled", min(end, periods[-1]["end"]))
        _extend(result, period["part"], period["end"])
    return result


def _with_repeats(periods: Sequence[Period], report: Entry) -> list[Period]:
    """An attempt first does again the steps that are owed, at its mean pace."""
    starts = [period["start"] for period in periods]
    repeated: dict[int, float] = {}
    owed = 0
    for attempt in report["attempts"]:
        owed += attempt["steps_lost"] or 0
        began, until = work_of(attempt, report)
        if began is None or attempt["start_step"] is None or attempt["last_step"] is None:
            continue
        done = max(0, attempt["last_step"] - attempt["start_step"])
        places = range(bisect.bisect_left(starts, began), bisect.bisect_left(starts, until))
        lengths = {at: periods[at]["end"] - starts[at] for at in places if periods[at]["part"] == "training"}
        seconds = sum(lengths.values()) * min(owed, done) / (done or 1)
        owed -= min(owed, done)
        for place, length in lengths.items():
            repeated[place] = min(seconds, length)
            seconds -= repeated[place]
    result: list[Period] = []
    for place, period in enumerate(periods):
        _extend(result, "repeated", min(period["start"] + repeated.get(place, 0), period["end"]))
        _extend(result, period["part"], period["end"])
    return result
