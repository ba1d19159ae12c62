"""Stalls, stragglers and lost steps, over the whole of a job. Times are seconds from its start."""

from typing import Any

from ..core.records import journal as j
from ..core.records.journal_format import Record
from .wording import Entry

_RELEVANT = (j.GroupStill, j.GroupHung, j.GroupMoved, j.Straggler, j.StragglerRecovered)


class Setbacks:
    """It is given the records of every node, so most come several times."""

    def __init__(self) -> None:
        self._records: list[tuple[float, int, Record]] = []

    def note(self, record: Record, at: float, attempt: int) -> None:
        if isinstance(record, _RELEVANT):
            self._records.append((at, attempt, record))

    def stalls(self, report: Entry) -> list[tuple[float, float]]:
        """They may overlap."""
        stalls, unended = [], {}
        for at, attempt, record in self._in_order():
            if isinstance(record, j.GroupStill | j.GroupMoved):
                stalls.append((at - record.seconds, at))
                unended[attempt] = at if type(record) is j.GroupStill else None
        # Releases that kept no health did not record the end of a stall either.
        if report["health"] or report["state"] == "stalled":
            ends = _ends_of_attempts(report)
            stalls += [(at, max(at, ends.get(attempt, at))) for attempt, at in unended.items() if at is not None]
        return stalls

    def stragglers(self, report: Entry) -> list[dict[str, Any]]:
        """Each with the `seconds` for which it was one, and whether it had `recovered` by the end."""
        ends, last = _ends_of_attempts(report), max((each["number"] for each in report["attempts"]), default=0)
        found: dict[tuple[str, int], dict[str, Any]] = {}
        since: dict[tuple[str, int, int], float] = {}
        for at, attempt, record in self._in_order():
            if isinstance(record, j.Straggler):
                entry = {"role": record.role, "rank": record.rank, "seconds": 0.0, "recovered": True}
                found.setdefault((record.role, record.rank), entry)
                since.setdefault((record.role, record.rank, attempt), at)
            elif isinstance(record, j.StragglerRecovered) and (key := (record.role, record.rank, attempt)) in since:
                found[record.role, record.rank]["seconds"] += at - since.pop(key)
        for (role, rank, attempt), at in since.items():
            found[role, rank]["seconds"] += max(0.0, ends.get(attempt, at) - at)
            found[role, rank]["recovered"] &= attempt != last
        return list(found.values())

    def _in_order(self) -> list[tuple[float, int, Record]]:
        return sorted(self._records, key=lambda each: each[0])


def count_lost_steps(report: Entry) -> int | None:
    """Fills in each attempt's `steps_lost` where kept state has not, and gives the job's. None if it is not known.

    Steps that the probe only counted begin at 0 in each attempt, whatever the script resumed from. They tell nothing.
    """
    losses = [report["kept_state"]["steps_lost"]] if report["kept_state"] else []
    reached = None
    for attempt in report["attempts"]:
        start, last = attempt["start_step"], attempt["last_step"]
        if start is not None and reached is not None and attempt["steps_lost"] is None:
            attempt["steps_lost"] = max(0, reached - start)
            losses.append(attempt["steps_lost"])
        if start is not None:
            reached = max(start, last or 0)
        elif last is not None:
            reached = None
    return sum(losses) if losses else None


def _ends_of_attempts(report: Entry) -> dict[int, float]:
    return {
        each["number"]: next(at for at in (each["halted"], each["ended"], report["duration"]) if at is not None)
        for each in report["attempts"]
    }
