"""Stalls, stragglers and lost steps, over the whole of a job. Times are seconds from its start."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..core.records import journal as j
from .wording import Entry


class Stalls:
    """It is given the records of every node, so most come several times."""

    def __init__(self) -> None:
        self._records: list[tuple[float, int, j.GroupStill | j.GroupMoved]] = []

    def note(self, record: j.GroupStill | j.GroupMoved, at: float, attempt: int) -> None:
        self._records.append((at, attempt, record))

    def spans(self, report: Entry) -> list[tuple[float, float]]:
        """They may overlap."""
        spans, unended = [], {}
        for at, attempt, record in sorted(self._records, key=lambda each: each[0]):
            spans.append((at - record.seconds, at))
            unended[attempt] = at if type(record) is j.GroupStill else None
        # Releases that kept no health did not record the end of a stall either.
        if report["health"] or report["state"] == "stalled":
            ends = _ends_of_attempts(report)
            spans += [(at, max(at, ends.get(attempt, at))) for attempt, at in unended.items() if at is not None]
        return spans


class Steps:
    """Each attempt's first and last step. Roles count differently, so the first role that tells its step is used."""

    def __init__(self) -> None:
        #: By role, and then by attempt.
        self._starts: dict[str, dict[int, int]] = defaultdict(dict)
        self._lasts: dict[str, dict[int, int]] = defaultdict(dict)

    def begin(self, attempt: int, role: str, step: int) -> None:
        self._starts[role].setdefault(attempt, step)

    def reach(self, attempt: int, role: str, *steps: int | None) -> None:
        if known := [each for each in (self._lasts[role].get(attempt), *steps) if each is not None]:
            self._lasts[role][attempt] = max(known)

    def of(self, attempt: int, roles: Sequence[Entry]) -> tuple[int | None, int | None]:
        for name in (role["name"] for role in roles if role["name"] in self._starts):
            return self._starts[name].get(attempt), self._lasts[name].get(attempt)
        return None, max((each[attempt] for each in self._lasts.values() if attempt in each), default=None)


def straggling_ranks(report: Entry) -> list[dict[str, Any]]:
    """Each rank once, with the `seconds` for which it was known to be a straggler, and whether that has `ended`."""
    ends = _ends_of_attempts(report)
    ranks: dict[tuple[str, int], dict[str, Any]] = {}
    for each in report["stragglers"]:
        role, number, found = each["role"], each["rank"], each["found"]
        rank = ranks.setdefault((role, number), {"role": role, "rank": number, "seconds": 0.0})
        rank["seconds"] += max(0.0, (each["recovered"] or ends.get(each["attempt"], found)) - found)
        rank["ended"] = each["recovered"] is not None or each["attempt"] < max(ends, default=0)
    return list(ranks.values())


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
