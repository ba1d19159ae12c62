"""What the ranks of a still group are in, as text."""

from collections import defaultdict
from collections.abc import Sequence

from ...inside.saves import is_step
from ..records.evidence import Place, RankState
from ..records.identity import ranges
from .waits import Group, Waits

_MOST_CLAUSES = 6


def describe_waits(ranks: Sequence[RankState]) -> str | None:
    """For when no one rank can be named. None if no rank is waiting."""
    waits = Waits(ranks)
    if not waits.waiters:
        return None
    numbers = defaultdict(list)
    operations = set()
    for rank in waits.running:
        if rank.unit in waits.waiters:
            group = next(iter(waits.pending_groups(rank)), None)
            numbers[operation_text(waits, rank, group)].append(rank.rank)
            operations.add(_operation(waits, rank, group))
        else:
            numbers["in no collective"].append(rank.rank)
    clauses = [
        f"rank {each[0]} is {text}" if len(each) == 1 else f"ranks {ranges(sorted(each))} are {text}"
        for text, each in numbers.items()
    ]
    listed = "; ".join(clauses[:_MOST_CLAUSES]) + "; and more" * (len(clauses) > _MOST_CLAUSES)
    if len(waits.waiters) < len(waits.running):
        return f"more than one rank holds the others up: {listed}"
    if len(operations) > 1:
        return f"the ranks are in different collectives: {listed}"
    return f"all ranks wait for the same collective, so a device or the network may be at fault: {listed}"


def operation_text(waits: Waits, rank: RankState, group: Group | None) -> str:
    """For example `in a training step, in all_reduce (collective 14 of the default group), after 10 steps`."""
    frames = rank.snapshots[0].main if rank.snapshots else ()
    step = "in a training step, " * any(is_step(frame.file, frame.function) for frame in frames)
    done = f", after {rank.steps} step{'s' * (rank.steps > 1)}" if rank.steps else ""
    return f"{step}in {_operation(waits, rank, group)}{done}"


def _operation(waits: Waits, rank: RankState, group: Group | None) -> str:
    if group and (operation := group.unfinished_of(rank)):
        size = f" of {operation.elements} elements" if operation.elements else ""
        name = "the default group" if group.is_default else f"the group of ranks {_members(group)}"
        return f"{operation.name}{size} (collective {operation.number} of {name})"
    if peers := waits.peers_of(rank):
        return f"a transfer with rank {ranges(sorted({peer.rank for peer in peers}))}"
    if rank.tally.joining is not None:
        return "init_process_group"
    frames = rank.snapshots[0].main if rank.snapshots and rank.place is Place.COLLECTIVE else ()
    name = frames[-1].function if frames else "a collective"
    return f"{name} ({rank.collectives} begun)" if rank.collectives else name


def _members(group: Group) -> str:
    listed = ranges(sorted(each.rank for each in group.members))
    return listed if len(listed) < 60 else f"{listed[:60].rpartition(',')[0]}, ..."
