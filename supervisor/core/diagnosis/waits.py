"""Who waits for whom, across process groups and nodes: a pure function of the ranks' counts.

A rank waits if it has an unfinished collective, and then for the members that have not begun it. Where
torch keeps no count of finished collectives, it waits if it has begun more than another member.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from ..records.collectives import GroupCount, Tally, Unfinished
from ..records.evidence import Place, RankState
from ..records.identity import UnitId


class Group:
    """One process group, as all its members count it."""

    def __init__(self, count: GroupCount, world: dict[int, RankState], is_default: bool) -> None:
        self.name = count.name
        self.is_default = is_default
        self.size = count.size
        #: Those that we know of. The rest are on a lost node, have not joined yet, or are outside the job.
        self.members = [world[rank] for rank in count.members if rank in world]
        self._counts = {each.unit: own for each in self.members for own in each.tally.groups if own.key == count.key}

    @cached_property
    def is_comparable(self) -> bool:
        """Healthy members have equal counts."""
        return not any(each.has_transfers for each in self._counts.values())

    def begun(self, rank: RankState) -> int:
        return self._counts[rank.unit].begun if rank.unit in self._counts else 0

    def unfinished_of(self, rank: RankState) -> Unfinished | None:
        return next((each for each in rank.unfinished or () if each.group == self.name and not each.is_transfer), None)

    @cached_property
    def behind(self) -> list[RankState]:
        most = max(map(self.begun, self.members), default=0)
        return [each for each in self.members if self.begun(each) < most] if self.is_comparable else []

    @cached_property
    def late(self) -> list[RankState]:
        """The members that an unfinished collective may be waiting for."""
        return [each for each in (self.behind if self.is_comparable else self.members) if not self.unfinished_of(each)]

    @cached_property
    def least_begun(self) -> int:
        return min(map(self.begun, self.members), default=0)

    @cached_property
    def mismatch(self) -> dict[tuple[str, int | None], list[RankState]]:
        """If members have begun different collectives as the same one: those members, by the name and size of it."""
        begun = [(each, operation) for each in self.members if (operation := self.unfinished_of(each))]
        first = min((operation.number for _, operation in begun), default=0)
        kinds = defaultdict(list)
        for each, operation in begun:
            if operation.number == first:
                kinds[operation.name, operation.elements].append(each)
        return kinds if len(kinds) > 1 else {}


class Waits:
    def __init__(self, ranks: Sequence[RankState]) -> None:
        """`ranks` are all of the job's, also those that have exited."""
        self.ranks = ranks
        self.running = [each for each in ranks if not each.is_gone]
        self._worlds = _worlds_of(ranks)
        self._groups: dict[object, Group] = {}

    def groups_of(self, rank: RankState) -> list[Group]:
        if (world := self._worlds.get(rank.tally.world)) is None:
            return []
        for index, count in enumerate(rank.tally.groups):
            if (rank.tally.world, count.key) not in self._groups:
                self._groups[rank.tally.world, count.key] = Group(count, world, is_default=index == 0)
        return [self._groups[rank.tally.world, count.key] for count in rank.tally.groups]

    def pending_groups(self, rank: RankState) -> list[Group]:
        return [group for group in self.groups_of(rank) if group.unfinished_of(rank)]

    def peers_of(self, rank: RankState) -> list[RankState]:
        """The other ends of the transfers that it is known to wait in."""
        return [peer for number in rank.transfer_peers if (peer := self.member(rank, number))]

    def member(self, rank: RankState, number: int | None) -> RankState | None:
        """The rank that has this number in the default group of `rank`."""
        return None if number is None else self._worlds.get(rank.tally.world, {}).get(number)

    @cached_property
    def waiters(self) -> set[UnitId]:
        return {each.unit for each in self.running if each.is_waiting or self._is_ahead_unrecorded(each)}

    @cached_property
    def awaited(self) -> list[RankState]:
        """The ranks that counts show some rank to be waiting for."""
        groups: dict[Group, None] = {}
        found: dict[UnitId, RankState] = {}
        for rank in (each for each in self.running if each.unit in self.waiters):
            groups |= dict.fromkeys(self.pending_groups(rank) if rank.unfinished else self._groups_ahead(rank))
            found |= {peer.unit: peer for peer in self.peers_of(rank)}
        return list((found | {each.unit: each for group in groups for each in group.late}).values())

    @cached_property
    def mismatched_groups(self) -> list[Group]:
        groups = {group: None for rank in self.running for group in self.pending_groups(rank)}
        return [group for group in groups if group.mismatch]

    def _groups_ahead(self, rank: RankState) -> list[Group]:
        return [
            group for group in self.groups_of(rank) if group.is_comparable and group.begun(rank) > group.least_begun
        ]

    def _is_ahead_unrecorded(self, rank: RankState) -> bool:
        return rank.unfinished is None and rank.place is not Place.ELSEWHERE and bool(self._groups_ahead(rank))


def ambiguous_worlds(tallies: Iterable[Tally]) -> set[tuple[int, int]]:
    """Where two ranks have one number, the job has several worlds of one size, and we cannot tell them apart."""
    claims = Counter((each.world, each.rank) for each in tallies)
    return {world for (world, _), count in claims.items() if world and count > 1}


def _worlds_of(ranks: Sequence[RankState]) -> dict[tuple[int, int] | None, dict[int, RankState]]:
    """The members of each default group, by their ranks in it."""
    ambiguous = ambiguous_worlds(each.tally for each in ranks)
    worlds: dict[tuple[int, int] | None, dict[int, RankState]] = defaultdict(dict)
    for each in ranks:
        if each.tally.world and each.tally.world not in ambiguous and each.tally.rank is not None:
            worlds[each.tally.world][each.tally.rank] = each
    for world, members in worlds.items():
        if world and world[1] == len(ranks):
            members |= _never_joined(ranks, world[0], members)
    return dict(worlds)


def _never_joined(ranks: Iterable[RankState], generation: int, members: dict[int, RankState]) -> dict[int, RankState]:
    """NCCL forms a group at its first collective, so the others can have joined one that a rank never will."""
    return {
        each.rank: each.before_joining()
        for each in ranks
        if each.has_exited
        and (each.tally.groups_joined < generation or not each.tally.groups)
        and each.rank not in members
    }


def waits_for_something_else(rank: RankState) -> bool:
    """It is in a native `wait`, as for an upload, and torch knows of no collective or transfer that it could be for."""
    return rank.place is Place.WORK and rank.unfinished == () and not rank.tally.has_transfers
