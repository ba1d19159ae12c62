"""After a failure: finding the ranks that wait for a dead peer, and so cannot use their grace to save."""

import asyncio
from collections.abc import Callable, Mapping

from ...core.health.exit_rules import all_wait_for_a_dead_peer
from ...core.records import events as ev
from ...core.records.identity import UnitId
from ...core.records.stacks import Snapshot
from ...frameworks.base import Framework
from ...plan.model import Kind
from ..processes.inner_ranks import with_inner_ranks
from ..processes.member import Member
from .inspector import Inspector

_SAMPLE_INTERVAL = 0.5


class DeadPeerWatch:
    def __init__(
        self,
        framework: Framework,
        members: Mapping[UnitId, Member],
        inspector: Inspector,
        post: Callable[[ev.Event], None],
    ) -> None:
        self._framework = framework
        self._members = members
        self._inspector = inspector
        self._post = post
        self._task: asyncio.Task[None] | None = None

    def start(self, node_lost: bool = False) -> None:
        if node_lost or self._framework.futile_frame:
            self.cancel()
            self._task = asyncio.ensure_future(self._watch(node_lost))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _watch(self, node_lost: bool) -> None:
        waiting: set[UnitId] = set()
        while True:
            await asyncio.sleep(_SAMPLE_INTERVAL)
            ranks = with_inner_ranks(each for each in self._members.values() if each.role.kind is Kind.RANK)
            if not (running := [each for each in ranks if each.tree.status is None]):
                return
            snapshots, before = await self._inspector.snapshots(running), waiting
            waiting = {each.unit for each in snapshots if each.is_program and self._cannot_return(each, node_lost)}
            if all_wait_for_a_dead_peer((each.unit for each in running), waiting, before):
                for unit in {each.owner for each in running if each.tree.status is None}:
                    self._post(ev.WaitingForDeadPeer(unit))
                return

    def _cannot_return(self, snapshot: Snapshot, node_lost: bool) -> bool:
        stack = snapshot.main
        return self._framework.waits_in_vain(stack) or (node_lost and self._framework.is_in_collective(stack))
