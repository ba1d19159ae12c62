"""Which rank the others are waiting for: a pure function of their stacks and counts."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ..records.evidence import RankState
from ..records.identity import UnitId
from ..records.stacks import Snapshot


class Finding(Struct, frozen=True):
    unit: UnitId
    reason: str
    #: The process whose stack is the evidence.
    snapshot: Snapshot | None
    in_loader: bool = False


def find_holdout(ranks: Sequence[RankState]) -> Finding | None:
    """The rank that differs, or None where naming one would be a guess."""
    for rank in ranks:
        if paused := next((each for each in rank.snapshots[:1] if each.state == "paused"), None):
            return Finding(rank.unit, "it has been paused by a signal", paused)
    for rank in ranks:
        if worker := _awaited_worker(rank):
            reason = f"it is waiting for its DataLoader worker {worker.worker} (pid {worker.pid})"
            return Finding(rank.unit, reason, worker, in_loader=True)
    if len(ranks) == 1:
        return _finding(ranks[0], "it is the only rank running")
    working = [rank for rank in ranks if not rank.in_collective]
    if len(working) == 1:
        return _finding(working[0], "the other ranks are waiting for it in a collective")
    if behind := _odd_one(ranks, [rank.collectives for rank in ranks], lowest=True):
        return _finding(behind, "it has not joined a collective that the other ranks have begun")
    if len(ranks) > 2 and all(rank.snapshots for rank in ranks):
        odd = _odd_one(ranks, [rank.snapshots[0].main for rank in ranks], lowest=False)
        return _finding(odd, "all the other ranks are at one place, and it is elsewhere") if odd else None
    return None


def _awaited_worker(rank: RankState) -> Snapshot | None:
    waiters = [each for each in rank.snapshots if each.awaits_loader]
    owing = [pid for each in waiters for pid in each.owing_workers]
    return next((each for each in rank.snapshots if each.pid in owing), None)


def _odd_one(ranks: Sequence[RankState], values: Sequence[object], lowest: bool) -> RankState | None:
    """The rank whose value is not the one that all the others share."""
    tally = Counter(values)
    if len(tally) != 2:
        return None
    odd = min(tally, key=lambda value: value if lowest and isinstance(value, int) else tally[value])
    return ranks[values.index(odd)] if tally[odd] == 1 else None


def _finding(rank: RankState, reason: str) -> Finding:
    snapshot = rank.snapshots[0] if rank.snapshots else None
    return Finding(rank.unit, reason + ("; it holds the GIL" if snapshot and snapshot.holds_gil else ""), snapshot)
