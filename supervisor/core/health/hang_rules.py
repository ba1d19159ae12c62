"""Whether a group has hung. By default that only warns; failing it takes the user's limit, or proof.

A check has two steps, since taking stacks disturbs the job. `suspicion_of` says from cheap samples whether
stacks are worth taking, and `conclude` decides from samples that have them.
"""

import enum
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from ..records.evidence import RankState, Tally
from ..records.journal_format import ProcessName
from .progress import ProgressClock

#: How long all remaining ranks must wait in a collective that a finished rank never joined.
EARLY_EXIT_WAIT = 5.0
_REDUCTION = re.compile("reduce|backward")


class NodeSample(Struct, frozen=True, kw_only=True):
    """One node's ranks at one moment. It is sent between nodes."""

    still_for: float
    #: Its output is not being read, or it is already being stopped.
    held_back: bool
    all_exiting: bool
    someone_is_done: bool
    tallies: tuple[Tally, ...]
    #: The tallies of the ranks that have exited 0.
    leavers: tuple[Tally, ...]
    # The rest is set only if stacks were taken.
    debugging: bool = False
    #: It may be starting up, and a rank outside any collective is computing or moving data.
    preparing: bool = False
    #: With units numbered across the job.
    rank_states: tuple[RankState, ...] = field(default=(), name="standings")
    identities: tuple[ProcessName, ...] = ()


class Suspicion(NamedTuple):
    """What was due before stacks were taken. The signal that takes one can wake a process, and move the clock."""

    since: float
    timed_out: bool
    warns: bool


class Response(enum.Enum):
    NONE = enum.auto()
    WARN = enum.auto()
    #: The user's `--hang-timeout` has passed.
    FAIL_ON_TIMEOUT = enum.auto()
    #: Every rank waits in a collective that a finished rank never joined.
    FAIL_ON_EARLY_EXIT = enum.auto()


class Conclusion(NamedTuple):
    response: Response
    #: The lack of progress has a harmless reason, so the clock starts again.
    is_explained: bool = False


def last_progress(samples: Sequence[NodeSample], own: float, now: float) -> float:
    """When the job last moved on any node, or `now` if we cannot expect it to move.

    This node's sample comes first. There are none if some node is silent, which the node timeout deals with.
    """
    if not samples or any(each.held_back for each in samples) or all(each.all_exiting for each in samples):
        return now
    return max([own, *(now - each.still_for for each in samples[1:])])


def suspicion_of(clock: ProgressClock, samples: Sequence[NodeSample], now: float) -> Suspicion | None:
    timed_out = clock.fails_at is not None and clock.fails_at <= now
    warns = clock.warns_at is not None and clock.warns_at <= now
    if timed_out or warns or _a_rank_left_early(samples, now - clock.since):
        return Suspicion(clock.since, timed_out, warns)
    return None


def conclude(
    suspicion: Suspicion, clock: ProgressClock, samples: Sequence[NodeSample], now: float, was_debugging: bool
) -> Conclusion:
    """`was_debugging`: the check before this one found a debugger."""
    ranks = [rank for each in samples for rank in each.rank_states]
    waiting = [rank.in_collective for rank in ranks]
    only_works_longer = any(each.someone_is_done for each in samples) and not any(waiting)
    has_moved = clock.since != suspicion.since and not suspicion.timed_out
    if not ranks or only_works_longer or has_moved or was_debugging or any(each.debugging for each in samples):
        return Conclusion(Response.NONE, is_explained=True)
    if all(waiting) and _a_rank_left_early(samples, now - suspicion.since):
        return Conclusion(Response.FAIL_ON_EARLY_EXIT)
    if not suspicion.timed_out:
        return Conclusion(Response.WARN if suspicion.warns else Response.NONE)
    if any(each.preparing for each in samples) and not any(map(_awaits_a_step, ranks)):
        return Conclusion(Response.WARN if clock.may_warn else Response.NONE, is_explained=True)
    return Conclusion(Response.FAIL_ON_TIMEOUT)


def may_have_left_early(leavers: Collection[Tally], tallies: Collection[Tally], has_other_nodes: bool) -> bool:
    """From this node's ranks alone: whether it is worth checking for an early exit."""
    return any(each.missed_one_of(tallies) or (has_other_nodes and each.left_after is not None) for each in leavers)


def _a_rank_left_early(samples: Sequence[NodeSample], still_for: float) -> bool:
    tallies = {tally for each in samples for tally in each.tallies}
    leavers = (leaver for each in samples for leaver in each.leavers)
    return still_for >= EARLY_EXIT_WAIT and any(leaver.missed_one_of(tallies) for leaver in leavers)


def _awaits_a_step(rank: RankState) -> bool:
    """A training step waits in reductions. Start-up waits in barriers, broadcasts and gathers."""
    frames = rank.snapshots[0].main if rank.snapshots else ()
    return rank.in_collective and any(_REDUCTION.search(frame.function) for frame in frames)
