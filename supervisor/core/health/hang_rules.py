"""Whether a group has hung. By default that only warns; failing it takes the user's limit, or proof.

A check has two steps, since taking stacks disturbs the job. `suspicion_of` says from cheap samples whether
stacks are worth taking, and `conclude` decides from samples that have them.
"""

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from ..diagnosis.doomed import doomed_ranks
from ..diagnosis.waits import Waits, waits_for_something_else
from ..records.collectives import left_behind
from ..records.evidence import Place, RankState, Tally
from ..records.journal_format import ProcessName
from .progress import ProgressClock

#: How long all remaining ranks must wait in collectives that can never finish.
EARLY_EXIT_WAIT = 5.0
_REDUCTION = re.compile("reduce|backward")


class NodeSample(Struct, frozen=True, kw_only=True):
    """One node's ranks at one moment. It is sent between nodes."""

    still_for: float
    #: Its output or a request of its ranks is not being read, or it is already being stopped.
    held_back: bool
    all_exiting: bool
    someone_is_done: bool
    tallies: tuple[Tally, ...]
    #: The tallies of the ranks that have exited 0 or left the group.
    leavers: tuple[Tally, ...]
    has_started: bool = False
    # The rest is set only if stacks were taken.
    debugging: bool = False
    #: It may be starting up, and a rank outside any collective is computing or moving data.
    preparing: bool = False
    #: With units numbered across the job.
    rank_states: tuple[RankState, ...] = field(default=(), name="standings")
    identities: tuple[ProcessName, ...] = ()
    #: The ranks that have exited 0.
    finished: tuple[RankState, ...] = ()


class Suspicion(NamedTuple):
    """What was due before stacks were taken. The signal that takes one can wake a process, and move the clock."""

    since: float
    timed_out: bool
    warns: bool
    warns_if_idle: bool = False
    #: It is `--start-timeout` that has passed.
    never_started: bool = False

    @property
    def is_slight(self) -> bool:
        """A healthy job can raise it again and again, so no signal may be sent to get stacks."""
        return not (self.timed_out or self.warns)


class Response(enum.Enum):
    NONE = enum.auto()
    WARN = enum.auto()
    #: The user's `--hang-timeout` or `--start-timeout` has passed.
    FAIL_ON_TIMEOUT = enum.auto()
    #: Every rank waits, and for a rank that has left, or that an exception has taken to another collective.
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
    def is_due(moment: float | None) -> bool:
        return moment is not None and moment <= now

    if is_due(clock.start_fails_at):
        return Suspicion(clock.since if clock.under_way else clock.began, True, False, never_started=True)
    suspicion = Suspicion(clock.since, is_due(clock.fails_at), is_due(clock.warns_at), is_due(clock.warns_if_idle_at))
    may_have_left = now - clock.since >= EARLY_EXIT_WAIT and _a_rank_may_have_left_early(samples)
    return suspicion if suspicion.warns_if_idle or may_have_left or not suspicion.is_slight else None


def conclude(
    suspicion: Suspicion, clock: ProgressClock, samples: Sequence[NodeSample], now: float, was_debugging: bool
) -> Conclusion:
    """`was_debugging`: the check before this one found a debugger."""
    ranks = [rank for each in samples for rank in each.rank_states]
    one_is_blocked = any(each.is_blocked and not waits_for_something_else(each) for each in ranks)
    only_works_longer = any(each.someone_is_done for each in samples) and not one_is_blocked
    has_moved = clock.since != suspicion.since and not suspicion.timed_out
    if not ranks or has_moved or only_works_longer or was_debugging or any(each.debugging for each in samples):
        return Conclusion(Response.NONE, is_explained=True)
    if now - suspicion.since >= EARLY_EXIT_WAIT and _can_never_go_on(all_ranks(samples)):
        return Conclusion(Response.FAIL_ON_EARLY_EXIT)
    is_preparing = any(each.preparing for each in samples)
    if not suspicion.timed_out:
        warns = suspicion.warns or (suspicion.warns_if_idle and not is_preparing)
        return Conclusion(Response.WARN if warns else Response.NONE)
    if is_preparing and not suspicion.never_started and not any(map(_awaits_a_step, ranks)):
        return Conclusion(Response.WARN if clock.may_warn else Response.NONE, is_explained=True)
    return Conclusion(Response.FAIL_ON_TIMEOUT)


def needs_a_second_sample(samples: Sequence[NodeSample]) -> bool:
    """Only a later sample shows whether a call to the GPU is blocked. That matters if the wait may be endless."""
    ranks = all_ranks(samples)
    may_be_endless = any(each.someone_is_done for each in samples) or _has_a_cause(ranks)
    return may_be_endless and any(
        each.unfinished and each.place is Place.DEVICE and not each.is_blocked for each in ranks
    )


def all_ranks(samples: Sequence[NodeSample]) -> list[RankState]:
    return [rank for each in samples for rank in (*each.rank_states, *each.finished)]


def _a_rank_may_have_left_early(samples: Sequence[NodeSample]) -> bool:
    tallies = {tally for each in samples for tally in each.tallies}
    leavers = {leaver for each in samples for leaver in each.leavers}
    others = tallies - leavers
    if not (leavers and others):
        return False
    fewest_joins = min(each.groups_joined for each in leavers)
    # Counts alone show nothing about a rank that is joining or has made transfers.
    if any(each.joining is not None or each.has_transfers or each.groups_joined > fewest_joins for each in others):
        return True
    return bool(left_behind(leavers, others))


def _can_never_go_on(ranks: Sequence[RankState]) -> bool:
    waits = Waits(ranks)
    if not all(
        each.is_waiting and each.place is not Place.ELSEWHERE and not each.may_be_saving for each in waits.running
    ):
        return False
    return _has_a_cause(ranks) and bool(doomed_ranks(ranks, is_stopping=False))


def _has_a_cause(ranks: Sequence[RankState]) -> bool:
    """Without an exit or an exception, ranks in different collectives get the warning only."""
    return any(each.is_gone or each.handling for each in ranks)


def _awaits_a_step(rank: RankState) -> bool:
    """A training step waits in reductions. Start-up waits in barriers, broadcasts and gathers."""
    frames = rank.snapshots[0].main if rank.snapshots and rank.in_collective else ()
    names = [*(frame.function for frame in frames), *(each.name for each in rank.unfinished or ())]
    return any(map(_REDUCTION.search, names))
