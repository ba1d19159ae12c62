"""Python processes that should be ending and are not."""

import asyncio
import math
import signal
from collections.abc import Coroutine

from ...core.records import journal as j
from ...core.records.journal_format import ProcessRecord
from ...plan.model import Kind
from ...report.stacks import fold
from ...system import deadlock
from ..journal import Journal
from ..processes.member import Member
from ..processes.probe_client import ProbeClient
from .checkpoints import Checkpoints
from .inspector import Inspector

#: For a script with no SIGTERM handler to come back from native code. Without the probe it would have died at once.
_TO_BEGIN_UNWINDING = 3.0
_JUST_IN_CASE = 0.3
#: After an uncaught exception, until we say where the process is.
_WORTH_A_LOOK = 3.0
_FINALIZING_LOOK = 5.0
#: The part of the grace for which SIGTERM waits between two saves. The rest is for unwinding.
_HELD_SHARE = 0.8
_HELD_WORTH_A_MENTION = 1.0


class ExitWatchdog:
    def __init__(
        self, journal: Journal, inspector: Inspector, checkpoints: Checkpoints, exit_timeout: float | None
    ) -> None:
        self._journal = journal
        self._inspector = inspector
        self._checkpoints = checkpoints
        self._exit_timeout = exit_timeout
        self._tasks: dict[ProbeClient, dict[str, asyncio.Task[None]]] = {}

    def on_sigterm(self, member: Member, client: ProbeClient, never_returns: bool) -> None:
        was_saving = self._checkpoints.is_saving(client)
        self._start(client, "unwinding", self._await_unwinding(member, client, never_returns, was_saving))

    def on_holding(self, member: Member, client: ProbeClient) -> None:
        self._start(client, "holding", self._limit_holding(member, client))

    def on_unwinding(self, member: Member, client: ProbeClient) -> None:
        if member.tree.signalled_at == math.inf and "unasked" not in self._tasks.get(client, {}):
            self._start(client, "unasked", self._limit_unasked_stop(member, client))

    def on_exiting(self, member: Member, client: ProbeClient) -> None:
        if self._exit_timeout and member.role.kind is Kind.RANK:
            self._start(client, "exiting", self._limit_exit(member, client, self._exit_timeout))

    def on_failing_exit(self, member: Member, client: ProbeClient) -> None:
        self._start(client, "failing", self._await_exit(member, client))

    def on_finalizing(self, member: Member, client: ProbeClient) -> None:
        self._start(client, "finalizing", self._await_finalization(member, client))

    def on_disconnect(self, client: ProbeClient) -> None:
        for task in self._tasks.pop(client, {}).values():
            task.cancel()

    def _start(self, client: ProbeClient, name: str, work: Coroutine[None, None, None]) -> None:
        tasks = self._tasks.setdefault(client, {})
        if name in tasks:
            tasks[name].cancel()
        tasks[name] = asyncio.ensure_future(work)

    async def _await_unwinding(
        self, member: Member, client: ProbeClient, never_returns: bool, was_saving: bool
    ) -> None:
        needed = False
        while True:
            await asyncio.sleep(_JUST_IN_CASE if never_returns else _TO_BEGIN_UNWINDING)
            if _is_ending(client):
                return
            # Once the checkpoint is over, it gets the usual time again.
            was_needed, needed = needed, await self._checkpoints.need(member, client, was_saving)
            if not (needed or was_needed or _is_ending(client)):
                self._end(member, client, j.ServerEnded if never_returns else j.ProcessCannotUnwind)
                return

    async def _limit_holding(self, member: Member, client: ProbeClient) -> None:
        limit = _HELD_SHARE * member.role.grace
        await asyncio.sleep(min(limit, _HELD_WORTH_A_MENTION))
        if self._checkpoints.is_saving(client) and not _is_ending(client):
            self._journal.record(j.ProcessHoldsSigterm(member.identity))
        await asyncio.sleep(max(0, limit - _HELD_WORTH_A_MENTION))
        client.order("grace_ending")

    async def _limit_unasked_stop(self, member: Member, client: ProbeClient) -> None:
        """The SIGTERM came from elsewhere, so no SIGKILL follows it, and the script's threads may never end."""
        await asyncio.sleep(member.role.grace)
        while self._checkpoints.is_saving(client):
            await asyncio.sleep(_JUST_IN_CASE)
        if member.tree.signalled_at == math.inf:
            self._end(member, client, j.ProcessKilled)

    async def _limit_exit(self, member: Member, client: ProbeClient, limit: float) -> None:
        await asyncio.sleep(limit)
        self._end(member, client, j.ProcessExitTimedOut)

    async def _await_exit(self, member: Member, client: ProbeClient) -> None:
        await asyncio.sleep(_WORTH_A_LOOK)
        for snapshot in await self._inspector.snapshots([member]):
            if snapshot.pid == client.pid and snapshot.main and "finalizing" not in client.said:
                self._journal.record(
                    j.ProcessSlowToExit(member.identity, frames=snapshot.main, grace=member.role.grace)
                )

    async def _await_finalization(self, member: Member, client: ProbeClient) -> None:
        """Its threads and exit hooks have all finished. What is left may be an upload, so only proof ends it."""
        await asyncio.sleep(_FINALIZING_LOOK)
        own = [each for each in await self._inspector.snapshots([member]) if each.pid == client.pid and each.main]
        self._journal.record(j.ProcessSlowFinalizing(member.identity, seconds=_FINALIZING_LOOK, stacks=fold(own)))
        before = None
        while (waits := deadlock.endless_waits(client.pid)) is None or waits != before:
            before = waits
            await asyncio.sleep(_FINALIZING_LOOK)
        self._end(member, client, j.ProcessStuckFinalizing)

    def _end(self, member: Member, client: ProbeClient, kind: type[ProcessRecord]) -> None:
        member.reports.was_ended = True
        self._journal.record(kind(member.identity))
        client.signal(signal.SIGKILL)


def _is_ending(client: ProbeClient) -> bool:
    return bool(client.said & {"unwinding", "cooperating", "exiting"})
