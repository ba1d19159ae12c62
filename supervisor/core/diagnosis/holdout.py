"""Which rank holds the others up: the one that is waited for, and waits for nobody. Counts decide, and then stacks."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ..records.evidence import Place, RankState
from ..records.stacks import Snapshot
from .wait_wording import operation_text
from .waits import Waits, waits_for_something_else


class Finding(Struct, frozen=True):
    rank: RankState
    reason: str
    #: The process whose stack is the evidence.
    snapshot: Snapshot | None
    in_loader: bool = False
    #: The exception that it is handling is why it holds the others up.
    by_exception: bool = False


def find_holdout(ranks: Sequence[RankState]) -> Finding | None:
    """None where naming one would be a guess. `ranks` include those that have exited 0."""
    waits = Waits(ranks)
    for rank in waits.running:
        if rank.snapshots and rank.snapshots[0].state == "paused":
            return Finding(rank, "it has been paused by a signal", rank.snapshots[0])
    if roots := [each for each in waits.awaited if each.unit not in waits.waiters]:
        leaver = next((each for each in roots if each.is_gone), None)
        return _leaver(leaver) if leaver else _one_of(roots, "the other ranks are waiting for it in a collective")
    # A rank can begin a collective and go on, so one that is seen to be elsewhere is not waiting for it yet.
    if distracted := [
        each for each in waits.awaited if each.place is Place.ELSEWHERE or waits_for_something_else(each)
    ]:
        return _one_of(distracted, "the other ranks are waiting for it in a collective")
    if finding := _among_mismatched(waits):
        return finding
    free = [each for each in waits.running if each.unit not in waits.waiters]
    if not waits.waiters:
        return _one_of(free, "it is the only rank running") or _by_stack(free)
    if waits.mismatched_groups:
        return None
    if free:
        return _one_of(_may_be_needed(waits, free), "the other ranks are waiting for it in a collective")
    return _among_waiters(waits)


def _may_be_needed(waits: Waits, free: Sequence[RankState]) -> Sequence[RankState]:
    """If every waiter's group is known, a rank that is in none of those holds nobody up."""
    groups = [waits.pending_groups(each) for each in waits.running if each.unit in waits.waiters]
    members = {member.unit for group in {group for each in groups for group in each} for member in group.members}
    return [each for each in free if each.unit in members] if all(groups) else free


def _one_of(ranks: Sequence[RankState], reason_if_alone: str) -> Finding | None:
    """Of ranks that all hold the job up, one that shows why."""
    for rank in ranks:
        if worker := _awaited_worker(rank):
            reason = f"it is waiting for its DataLoader worker {worker.worker} (pid {worker.pid})"
            return Finding(rank, reason, worker, in_loader=True)
    for rank in ranks:
        if rank.handling and rank.handling.propagates:
            return _finding(rank, "it is stuck in the clean-up after an exception", by_exception=True)
    if len(ranks) == 1:
        return _finding(ranks[0], reason_if_alone)
    starved = [each for each in ranks if each.is_starved]
    return _finding(starved[0], "it is waiting for another thread") if starved else None


def _among_mismatched(waits: Waits) -> Finding | None:
    for group in waits.mismatched_groups:
        kinds = list(group.mismatch.values())
        if finding := _by_exception([each for members in kinds for each in members]):
            return finding
        odd, rest = min(kinds, key=len), max(kinds, key=len)
        if len(kinds) == 2 and len(odd) == 1 < len(rest) == group.size - 1:
            own, theirs = operation_text(waits, odd[0], group), operation_text(waits, rest[0], group)
            return _finding(odd[0], f"it is {own}; all the other ranks are {theirs}")
    return None


def _among_waiters(waits: Waits) -> Finding | None:
    """Every rank waits, and no count shows for whom."""
    running, gone = waits.running, [each for each in waits.ranks if each.is_gone]
    if len(running) == 1 and not gone:
        return _one_of(running, "it is the only rank running")
    joins = {each.tally.groups_joined for each in running if each.tally.joining == len(waits.ranks)}
    if absent := [each for each in gone if each.has_exited and each.tally.groups_joined <= max(joins, default=-1)]:
        return _leaver(absent[0])
    if len(gone) == 1 and not any(each.unfinished for each in running):
        return _leaver(gone[0])
    if finding := _by_exception(running):
        return finding
    # On a GPU, ranks that wait for the same collective can be at any line. With subgroups, so can the odd one.
    shows_the_collective = all(each.in_collective and len(each.tally.groups) < 2 for each in running)
    return _by_stack(running) if shows_the_collective and not any(each.unfinished for each in running) else None


def _by_exception(ranks: Sequence[RankState]) -> Finding | None:
    """A script may run wholly inside an `except`, but then all its ranks do."""
    handling = [each for each in ranks if each.handling]
    propagating = [each for each in handling if each.handling and each.handling.propagates]
    if chosen := propagating or (handling if len(handling) < len(ranks) else []):
        return _finding(chosen[0], "it is stuck in the clean-up after an exception", by_exception=True)
    return None


def _by_stack(ranks: Sequence[RankState]) -> Finding | None:
    if len(ranks) < 3 or not all(each.snapshots for each in ranks):
        return None
    stacks = [each.snapshots[0].main for each in ranks]
    tally = Counter(stacks)
    odd = min(tally, key=tally.__getitem__)
    if len(tally) != 2 or tally[odd] != 1:
        return None
    return _finding(ranks[stacks.index(odd)], "all the other ranks are at one place, and it is elsewhere")


def _awaited_worker(rank: RankState) -> Snapshot | None:
    waiters = [each for each in rank.snapshots if each.awaits_loader]
    owing = [pid for each in waiters for pid in each.owing_workers]
    return next((each for each in rank.snapshots if each.pid in owing), None)


def _leaver(rank: RankState) -> Finding:
    how = "has exited" if rank.has_exited else "has left the process group"
    return _finding(rank, f"it {how}, and the other ranks are waiting for it")


def _finding(rank: RankState, reason: str, by_exception: bool = False) -> Finding:
    snapshot = rank.snapshots[0] if rank.snapshots else None
    if snapshot and snapshot.holds_gil:
        reason += "; it holds the GIL"
    if rank.handling:
        reason += f": {rank.handling.message}" if by_exception else f"; it is handling {rank.handling.message}"
    elif rank.dead_thread and rank.is_starved:
        reason += f"; its thread {rank.dead_thread.name} has died of {rank.dead_thread.message}"
    return Finding(rank, reason, snapshot, by_exception=by_exception)
