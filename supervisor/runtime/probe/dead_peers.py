"""While the group is being stopped: finding the ranks that wait for a dead peer, and so cannot use their grace to save.

A rank can wait for one on any node, so one node samples them all. `core/health/survivors.py` decides.
"""

import asyncio
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from ...core.health.survivors import SurvivorRule
from ...core.records import events as ev
from ...core.records.evidence import RankState
from ...core.records.identity import UnitId
from ...core.records.placement import Placement
from ...frameworks.base import Framework
from ..peers import Details, Peers
from ..processes.member import Member
from .inspector import Inspector
from .rank_states import ranks_among, states_of

#: Later samples come further apart, since each takes a little time from a rank that is saving.
_FIRST_INTERVAL, _QUICK_SAMPLES, _LATER_INTERVAL = 0.25, 12, 1.0


class DeadPeerWatch:
    def __init__(
        self,
        framework: Framework,
        members: Mapping[UnitId, Member],
        inspector: Inspector,
        post: Callable[[ev.Event], None],
        peers: Peers,
    ) -> None:
        self._framework = framework
        self._members = members
        self._inspector = inspector
        self._post = post
        self._peers = peers
        self._placement = Placement(())
        self._has_failed = self._node_lost = False
        self._task: asyncio.Task[None] | None = None
        peers.handlers.update(survivors=self._on_sample_wanted, release=self._on_release)

    def begin_attempt(self, placement: Placement) -> None:
        self.cancel()
        self._placement, self._has_failed, self._node_lost = placement, False, False

    def start(self, has_failed: bool = False, node_lost: bool = False) -> None:
        """Call when the group is being stopped."""
        self._has_failed |= has_failed or node_lost
        self._node_lost |= node_lost
        if self._task is None:
            self._task = asyncio.ensure_future(self._watch())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def _watch(self) -> None:
        rule, samples = SurvivorRule(), 0
        while True:
            await asyncio.sleep(_FIRST_INTERVAL if (samples := samples + 1) <= _QUICK_SAMPLES else _LATER_INTERVAL)
            if not self._is_first_node_left:
                continue
            own, answers = await asyncio.gather(self._sample(), self._peers.ask("survivors"))
            others = [msgspec.convert(answer, list[RankState]) for answer in answers.values() if answer is not None]
            ranks = own + [rank for each in others for rank in each]
            if len(others) < len(self._peers.others):
                continue  # The ranks of a node that has not answered may be at work.
            if all(each.has_exited for each in ranks):
                return
            if units := rule.to_release(ranks, time.monotonic(), self._has_failed, self._node_lost):
                self._peers.tell("release", units=units, attempt=self._attempt)
                self._release(set(units))

    @property
    def _is_first_node_left(self) -> bool:
        return not any(site.id in self._peers.others for site in self._placement.sites[: self._placement.node])

    async def _on_sample_wanted(self, details: Details) -> list[RankState]:
        return await self._sample()

    async def _sample(self) -> list[RankState]:
        ranks = ranks_among(self._members.values())
        running = [each for each in ranks if each.tree.status is None]
        snapshots = await self._inspector.quick_snapshots(running)
        states = states_of(ranks, snapshots, self._framework)
        return [replace(each, unit=self._placement.in_job(each.unit), snapshots=()) for each in states]

    async def _on_release(self, details: Details) -> None:
        # The question can outlast its attempt.
        if self._task and details["attempt"] == self._attempt:
            self._release(set(msgspec.convert(details["units"], list[UnitId])))

    @property
    def _attempt(self) -> int:
        return max((each.attempt for each in ranks_among(self._members.values())), default=0)

    def _release(self, units: set[UnitId]) -> None:
        for member in ranks_among(self._members.values()):
            if self._placement.in_job(member.unit) in units and member.tree.status is None:
                trainer = member.reports.trainer
                process = member.id_of(trainer) if trainer and trainer in member.reports.clients else None
                self._post(ev.WaitingForDeadPeer(member.owner, process))
