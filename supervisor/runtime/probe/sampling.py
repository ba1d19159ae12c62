"""Samples of the ranks of every node, for the hang watch."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from ...core.health.hang_rules import NodeSample
from ...core.health.progress import ProgressClock
from ...core.records.evidence import RankState
from ...core.records.identity import UnitId
from ...core.records.placement import Placement
from ...frameworks.base import Framework
from ...system.activity import activity_of
from ..peers import Details, Peers
from ..processes.member import Member
from .inspector import Inspector
from .rank_states import ranks_among, states_of

#: How long a group that may be starting up is watched for signs of work.
_ACTIVITY_SAMPLE = 0.5


class Sampler:
    def __init__(
        self,
        framework: Framework,
        members: Mapping[UnitId, Member],
        inspector: Inspector,
        peers: Peers,
        clock: Callable[[], ProgressClock | None],
    ) -> None:
        """`clock` gives None once the group is being stopped."""
        self.placement = Placement(())
        #: This node's running ranks in the latest sample with stacks.
        self.rank_states: dict[UnitId, RankState] = {}
        #: When another node last asked for a sample.
        self.asked_at = 0.0
        self._framework = framework
        self._members = members
        self._inspector = inspector
        self._peers = peers
        self._clock = clock
        # Nodes of earlier releases use this name.
        peers.handlers["glimpse"] = self._on_sample_wanted

    async def sample_all_nodes(self, stacks: bool, no_signals: bool = False) -> list[NodeSample]:
        """This node's first. Empty if some node does not answer."""
        asked = self._peers.ask("glimpse", stacks=stacks, no_signals=no_signals)
        own, answers = await asyncio.gather(self._sample(stacks, no_signals), asked)
        others = [msgspec.convert(answer, NodeSample) for answer in answers.values() if answer]
        if snapshots := [each for other in others for rank in other.rank_states for each in rank.snapshots[:1]]:
            await self._inspector.read_source(snapshots)
        return [own, *others] if len(answers) >= len(self._peers.others) else []

    async def _on_sample_wanted(self, details: Details) -> NodeSample:
        self.asked_at = time.monotonic()
        return await self._sample(bool(details.get("stacks")), bool(details.get("no_signals")))

    async def _sample(self, stacks: bool, no_signals: bool) -> NodeSample:
        ranks, clock = ranks_among(self._members.values()), self._clock()
        running = [member for member in ranks if member.tree.status is None]
        leavers = [each for each in ranks if each.tree.status == 0 or each.reports.tally.left_after is not None]
        sample = NodeSample(
            still_for=time.monotonic() - clock.since if running and clock else math.inf,
            held_back=clock is None or any(map(_is_held_back, running)),
            all_exiting=all(member.reports.script.is_exiting for member in running),
            someone_is_done=any(each.tree.status == 0 or each.reports.script.is_exiting for each in ranks),
            tallies=tuple({each.reports.tally for each in ranks}),
            leavers=tuple({each.reports.tally for each in leavers}),
            has_started=bool(clock and clock.has_started),
        )
        if not stacks:
            return sample
        working = await _working(running, clock) if clock and clock.has_framework and clock.may_be_starting else []
        group = [each for each in self._members.values() if each.role.in_group]
        snapshots = await self._inspector.snapshots(group, waits=True, no_signals=no_signals)
        ranks = ranks_among(self._members.values())
        running = [member for member in ranks if member.tree.status is None]
        self.rank_states = {each.unit: each for each in states_of(running, snapshots, self._framework)}
        finished = states_of([each for each in ranks if each.tree.status == 0], (), self._framework)
        return replace(
            sample,
            debugging=any(each.is_in_debugger for each in snapshots),
            # A rank that waits for NCCL spins.
            preparing=any(not each.is_waiting for each in self.rank_states.values() if each.unit in working),
            rank_states=tuple(map(self._in_job, self.rank_states.values())),
            identities=tuple(member.identity for member in running),
            finished=tuple(map(self._in_job, finished)),
        )

    def _in_job(self, state: RankState) -> RankState:
        return replace(state, unit=self.placement.in_job(state.unit))


def _is_held_back(member: Member) -> bool:
    clients = member.reports.clients.values()
    return any(each.paused for each in member.streams) or any(each.is_held_back for each in clients)


async def _working(ranks: list[Member], clock: ProgressClock) -> set[UnitId]:
    """Those that compute or move data."""
    before, since = {each: activity_of(each.tree.pid) for each in ranks if each.tree.pid}, clock.since
    await asyncio.sleep(_ACTIVITY_SAMPLE)
    return {
        each.unit
        for each, earlier in before.items()
        if clock.since != since or activity_of(each.tree.pid).shows_work_since(earlier)
    }
