"""Which processes are writing a checkpoint. Their peers are told, because a save may need them in a collective."""

import asyncio
import time
from collections.abc import Mapping

from ...core.health.exit_rules import SaveCandidate, could_tear_a_checkpoint
from ...core.records.identity import UnitId
from ...core.records.probe_messages import Fact
from ...frameworks.base import Framework
from ...plan.model import Kind
from ..peers import Details, Peers
from ..processes.member import Member
from ..processes.probe_client import ProbeClient
from .inspector import Inspector

#: The first node repeats that it is saving, so that the others stop waiting if it is lost.
_REPEAT_EVERY, _EXPIRES_AFTER = 2.0, 5.0
_SAVE_POLL_INTERVAL = 0.25


class Checkpoints:
    def __init__(
        self, members: Mapping[UnitId, Member], framework: Framework, inspector: Inspector, peers: Peers
    ) -> None:
        self._members = members
        self._framework = framework
        self._inspector = inspector
        self._savers: set[ProbeClient] = set()
        #: Those that were last told that a peer is saving.
        self._told: set[ProbeClient] = set()
        self._peers = peers
        self._is_first_node = False
        self._announcing: asyncio.Task[None] | None = None
        #: Set while the first node, which is not this one, is saving.
        self._elsewhere: asyncio.TimerHandle | None = None
        peers.urgent_handlers["checkpoint"] = self._on_announcement

    def begin_attempt(self, node: int) -> None:
        self._is_first_node = node == 0
        self._note_elsewhere(False)

    def is_saving(self, client: ProbeClient) -> bool:
        return client in self._savers

    def note(self, client: ProbeClient, is_saving: bool) -> None:
        if is_saving != (client in self._savers):
            self._savers ^= {client}
            self.announce_saves()

    def announce_saves(self) -> None:
        """Done whenever a save begins or ends, because a SIGTERM to every process does not pass through us."""
        group = self._group()
        savers = self._savers & group
        needed = {each for each in group if self._elsewhere or len(savers) > (each in savers)}
        for client in (needed ^ self._told) & group:
            client.order("peer_saving", int(client in needed))
        self._told = needed
        # Only node 0 announces, which keeps the traffic small. If only some ranks save, rank 0 nearly always does.
        if savers and self._is_first_node and self._peers.others and not self._announcing:
            # At once, so that it reaches the other nodes ahead of a stop that follows.
            self._peers.tell("checkpoint", saving=True)
            self._announcing = asyncio.ensure_future(self._announce())

    async def _announce(self) -> None:
        try:
            again_at = time.monotonic() + _REPEAT_EVERY
            while self._savers:
                if time.monotonic() >= again_at:
                    again_at = time.monotonic() + _REPEAT_EVERY
                    self._peers.tell("checkpoint", saving=True)
                await asyncio.sleep(_SAVE_POLL_INTERVAL)
            self._peers.tell("checkpoint", saving=False)
        finally:
            self._announcing = None

    def _on_announcement(self, details: Details) -> None:
        self._note_elsewhere(bool(details.get("saving")))

    def _note_elsewhere(self, is_saving: bool) -> None:
        if self._elsewhere:
            self._elsewhere.cancel()
        loop = asyncio.get_running_loop()
        self._elsewhere = loop.call_later(_EXPIRES_AFTER, self._note_elsewhere, False) if is_saving else None
        self.announce_saves()

    async def kill_could_tear_a_save(self, member: Member, client: ProbeClient, was_saving: bool) -> bool:
        """Whether killing this process, which is blocked in native code, could tear a checkpoint."""
        group = self._group()
        if self._elsewhere and client in group:
            return True
        concerned = group if client in group else {client}
        members = self._ranks() if client in group else [member]
        by_pid = {each.pid: each for each in await self._inspector.snapshots(members)}
        candidates = [
            SaveCandidate(
                snapshot=by_pid.get(each.pid),
                said_so=each in self._savers or (each is client and was_saving),
                in_collective=each.pid in by_pid and self._framework.is_in_collective(by_pid[each.pid].main),
            )
            for each in concerned
            if each.connected
        ]
        return could_tear_a_checkpoint(candidates, any(each.tree.status is not None for each in self._ranks()))

    def _ranks(self) -> list[Member]:
        return [each for each in self._members.values() if each.role.kind is Kind.RANK]

    def _group(self) -> set[ProbeClient]:
        clients = (client for member in self._ranks() for client in member.reports.clients.values())
        return {client for client in clients if client.is_program and Fact.JOINED_GROUP in client.facts}
