"""Which ranks can never return from the collective that they are in. Ranks are killed on this, so doubt means no."""

import re
from collections.abc import Sequence
from functools import cached_property

from ..records.evidence import Place, RankState
from ..records.identity import UnitId
from .waits import Group, Waits

#: No member finishes one of these much before the rest. With a broadcast or a gather, one can be done and gone.
_NEEDS_ALL_TO_THE_END = re.compile(r"barrier|all_?reduce|all_?gather|reduce_scatter")


def doomed_ranks(ranks: Sequence[RankState], is_stopping: bool, node_lost: bool = False) -> list[RankState]:
    """`ranks` are all that we know of, also those that have exited.

    `is_stopping`: the attempt is over, so all that is at stake is what a rank might still save.
    """
    waits = Waits(ranks)
    lost = {each.unit for each in ranks if each.is_gone}
    undecided, doomed = [each for each in waits.running if each.is_blocked], []
    if any(map(_is_on_its_way_out, ranks)):
        # On gloo that exit wakes the ranks that wait for it, and they can then save, or catch the error and finish.
        undecided = [each for each in undecided if any(own.backend == "nccl" for own in each.unfinished or ())]
    # A rank that waits for a doomed rank is doomed too.
    while found := [*filter(_Round(waits, frozenset(lost), is_stopping, node_lost).is_doomed, undecided)]:
        doomed += found
        lost |= {each.unit for each in found}
        undecided = [each for each in undecided if each.unit not in lost]
    return doomed


class _Round:
    """The question for each blocked rank, given the ranks that are lost so far."""

    def __init__(self, waits: Waits, lost: frozenset[UnitId], is_stopping: bool, node_lost: bool) -> None:
        self._waits = waits
        self._lost = lost
        self._is_stopping = is_stopping
        self._node_lost = node_lost
        self._groups: dict[Group, _Losses] = {}

    def is_doomed(self, rank: RankState) -> bool:
        if any(self._collective_is_doomed(rank, group) for group in self._waits.pending_groups(rank)):
            return True
        peers = self._waits.peers_of(rank)
        if self._node_lost and self._waits.groups_of(rank) and len(peers) < len(rank.transfer_peers):
            return True
        if peers:
            return not any(map(_is_free, peers)) and any(self._will_not_answer(peer, rank) for peer in peers)
        # What it waits for is not known, so it may be any rank that is still at work.
        return not rank.unfinished and self._all_are_blocked and self._is_doomed_by_its_place(rank)

    def _collective_is_doomed(self, rank: RankState, group: Group) -> bool:
        operation, losses = group.unfinished_of(rank), self._losses_in(group)
        assert operation
        needs_all = bool(_NEEDS_ALL_TO_THE_END.match(operation.name))
        # A member that is at work may yet do its part. On gloo, its exit would also wake this rank with an error.
        if losses.has_free_member and not (needs_all and operation.backend == "nccl"):
            return False
        return bool(group.mismatch) or losses.one_is_behind or (needs_all and losses.one_is_not_in_it)

    def _will_not_answer(self, peer: RankState, rank: RankState) -> bool:
        """A rank that is leaving the group still finishes what it has begun."""
        has_begun = any(each.peer == rank.tally.rank for each in peer.unfinished or ())
        return peer.unit in self._lost and (peer.has_exited or not has_begun)

    def _is_doomed_by_its_place(self, rank: RankState) -> bool:
        if rank.tally.joining is not None:
            is_whole_job = rank.tally.joining == len(self._waits.ranks)
            return self._node_lost or (is_whole_job and self._fewest_joins_of_the_dead <= rank.tally.groups_joined)
        if rank.place is Place.WORK and self._is_stopping and (peer := self._waits.member(rank, rank.latest_peer)):
            return self._will_not_answer(peer, rank)
        if rank.place is Place.JOINING or (rank.unfinished == () and rank.place is not Place.COLLECTIVE):
            return False
        if rank.place is Place.TRANSFER or not rank.tally.groups:
            return rank.in_collective and self._one_left_early(rank)
        losses = [self._losses_in(group) for group in self._waits.groups_of(rank) if group.size > 1]
        # The counts of a rank that was killed lag, so it only shows anything if there is no group without it.
        return any(each.one_left_behind for each in losses) or (bool(losses) and all(each.one_died for each in losses))

    def _one_left_early(self, rank: RankState) -> bool:
        return any(each.tally.missed_one_of([rank.tally]) for each in self._waits.ranks if each.is_gone)

    def _losses_in(self, group: Group) -> "_Losses":
        if group not in self._groups:
            self._groups[group] = _Losses(group, self._lost, self._node_lost)
        return self._groups[group]

    @cached_property
    def _all_are_blocked(self) -> bool:
        return not any(map(_is_free, self._waits.running))

    @cached_property
    def _fewest_joins_of_the_dead(self) -> float:
        return min((each.tally.groups_joined for each in self._waits.ranks if each.has_exited), default=float("inf"))


class _Losses:
    """What the lost members of one group mean for the rest."""

    def __init__(self, group: Group, lost: frozenset[UnitId], node_lost: bool) -> None:
        members = [each for each in group.members if each.unit in lost]
        behind = [each for each in group.behind if each.unit in lost and not group.unfinished_of(each)]
        one_vanished = node_lost and len(group.members) < group.size
        self.has_free_member = any(map(_is_free, group.members)) or (len(group.members) < group.size and not node_lost)
        self.one_is_behind = one_vanished or bool(behind)
        self.one_left_behind = any(each.tally.left_after is not None for each in behind)
        self.one_died = one_vanished or any(each.has_exited and each.tally.left_after is None for each in members)
        self.one_is_not_in_it = any(
            each.has_exited or (each.unfinished is not None and not group.unfinished_of(each)) for each in members
        )


def _is_free(rank: RankState) -> bool:
    return not (rank.is_gone or rank.is_blocked)


def _is_on_its_way_out(rank: RankState) -> bool:
    """It has left the group, and waits for no other rank."""
    waits = rank.in_collective or rank.place in (Place.LEAVING, Place.TRANSFER, Place.WORK)
    return rank.is_gone and not rank.has_exited and not waits
