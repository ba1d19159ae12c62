"""A rank's stacks and counts, put together for the rules in `core/`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ...core.diagnosis.places import may_be_saving, place_of
from ...core.records.evidence import RankState
from ...core.records.identity import UnitId
from ...core.records.stacks import Snapshot
from ...frameworks.base import Framework
from ...plan.model import Kind
from ..processes.inner_ranks import with_inner_ranks
from ..processes.member import Member


def ranks_among(members: Iterable[Member]) -> list[Member]:
    return with_inner_ranks(member for member in members if member.role.kind is Kind.RANK)


def states_of(ranks: Iterable[Member], snapshots: Iterable[Snapshot], framework: Framework) -> list[RankState]:
    by_unit: dict[UnitId, list[Snapshot]] = defaultdict(list)
    for snapshot in snapshots:
        by_unit[snapshot.unit].append(snapshot)
    return [_state_of(member, by_unit[member.unit], framework) for member in ranks]


def _state_of(member: Member, snapshots: Sequence[Snapshot], framework: Framework) -> RankState:
    reports, has_exited = member.reports, member.tree.status is not None
    state = RankState(
        unit=member.unit,
        rank=member.rank,
        has_exited=has_exited,
        collectives=reports.counts.collectives,
        steps=reports.counts.steps,
        replays_graphs=reports.counts.replays > 0,
        tally=reports.tally,
        dead_thread=reports.dead_thread,
    )
    if has_exited or not snapshots:
        return state
    main, *others = sorted(snapshots, key=lambda each: (each.pid != reports.trainer, not each.is_program))
    in_collective = framework.is_in_collective(main.main)
    place = place_of(main, in_collective)
    # DataLoader workers serialize batches all the time, and never save.
    helpers = [each for each in others if each.worker is None]
    return replace(
        state,
        snapshots=(main, *others),
        in_collective=in_collective,
        waits_in_vain=framework.waits_in_vain(main.main),
        place=place,
        native_for=main.native_for,
        may_be_saving=may_be_saving(main, place, helpers, reports.is_saving),
        unfinished=main.unfinished,
        latest_peer=main.latest_peer,
        handling=main.handling,
    )
