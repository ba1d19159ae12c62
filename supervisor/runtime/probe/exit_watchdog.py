"""Timing the Python processes that should be exiting. It reports those that do not, and the core may kill them."""

import asyncio
import math
from collections.abc import Callable, Coroutine

from ...core.health import exit_rules
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.events import KillReason
from ...core.records.probe_messages import Fact
from ...plan.model import Kind
from ...report.stacks import fold
from ...system import deadlock
from ..journal import Journal
from ..processes.member import Member
from ..processes.probe_client import ProbeClient
from .checkpoints import Checkpoints
from .inspector import Inspector

_SAVE_POLL_INTERVAL = 0.3
_DEADLOCK_POLL_INTERVAL = 5.0
# How long each of these lasts before the user is told of it.
_REPORT_SLOW_EXIT_AFTER = 3.0
_REPORT_SLOW_FINALIZING_AFTER = 5.0
_REPORT_HELD_SIGTERM_AFTER = 1.0


class ExitWatchdog:
    def __init__(
        self,
        journal: Journal,
        inspector: Inspector,
        checkpoints: Checkpoints,
        exit_timeout: float | None,
        post: Callable[[ev.Event], None],
    ) -> None:
        self._journal = journal
        self._inspector = inspector
        self._checkpoints = checkpoints
        self._exit_timeout = exit_timeout
        self._post = post
        self._tasks: dict[ProbeClient, dict[str, asyncio.Task[None]]] = {}

    def on_sigterm(self, member: Member, client: ProbeClient, never_returns: bool) -> None:
        was_saving = self._checkpoints.is_saving(client)
        self._start(client, "unwinding", self._await_unwinding(member, client, never_returns, was_saving))

    def on_holding(self, member: Member, client: ProbeClient) -> None:
        self._start(client, "holding", self._limit_holding(member, client))

    def on_unwinding(self, member: Member, client: ProbeClient) -> None:
        if member.tree.signalled_at == math.inf and "outside stop" not in self._tasks.get(client, {}):
            self._start(client, "outside stop", self._limit_outside_stop(member, client))

    def on_exiting(self, member: Member, client: ProbeClient) -> None:
        if self._exit_timeout and member.role.kind is Kind.RANK:
            self._start(client, "exiting", self._limit_exit(member, client, self._exit_timeout))

    def on_failing_exit(self, member: Member, client: ProbeClient) -> None:
        self._start(client, "failing", self._report_slow_exit(member, client))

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
            await asyncio.sleep(exit_rules.SERVER_UNWIND_TIMEOUT if never_returns else exit_rules.UNWIND_TIMEOUT)
            if _is_ending(client):
                return
            # Once the checkpoint is over, the process gets the usual time again.
            was_needed, needed = needed, await self._checkpoints.kill_could_tear_a_save(member, client, was_saving)
            if not (needed or was_needed or _is_ending(client)):
                self._report(member, client, KillReason.SERVER_ENDED if never_returns else KillReason.CANNOT_UNWIND)
                return

    async def _limit_holding(self, member: Member, client: ProbeClient) -> None:
        limit = exit_rules.HOLD_SHARE * member.role.grace
        await asyncio.sleep(min(limit, _REPORT_HELD_SIGTERM_AFTER))
        if self._checkpoints.is_saving(client) and not _is_ending(client):
            self._journal.record(j.ProcessHoldsSigterm(member.identity))
        await asyncio.sleep(max(0, limit - _REPORT_HELD_SIGTERM_AFTER))
        client.order("grace_ending")

    async def _limit_outside_stop(self, member: Member, client: ProbeClient) -> None:
        """The SIGTERM was not ours, so no SIGKILL follows it, and the script's threads may never end."""
        await asyncio.sleep(member.role.grace)
        while self._checkpoints.is_saving(client):
            await asyncio.sleep(_SAVE_POLL_INTERVAL)
        self._report(member, client, KillReason.OUTSIDE_STOP_OVERDUE)

    async def _limit_exit(self, member: Member, client: ProbeClient, limit: float) -> None:
        await asyncio.sleep(limit)
        self._report(member, client, KillReason.EXIT_TIMED_OUT)

    async def _report_slow_exit(self, member: Member, client: ProbeClient) -> None:
        await asyncio.sleep(_REPORT_SLOW_EXIT_AFTER)
        for snapshot in await self._inspector.snapshots([member]):
            if snapshot.pid == client.pid and snapshot.main and Fact.FINALIZING not in client.facts:
                self._journal.record(j.ProcessSlowToExit(member.identity, snapshot.main, member.role.grace))

    async def _await_finalization(self, member: Member, client: ProbeClient) -> None:
        """Only destructors are left. One of them may be uploading, so only a proven deadlock is reported."""
        await asyncio.sleep(_REPORT_SLOW_FINALIZING_AFTER)
        own = [each for each in await self._inspector.snapshots([member]) if each.pid == client.pid and each.main]
        self._journal.record(j.ProcessSlowFinalizing(member.identity, _REPORT_SLOW_FINALIZING_AFTER, fold(own)))
        before = None
        while (waits := deadlock.endless_waits(client.pid)) is None or waits != before:
            before = waits
            await asyncio.sleep(_DEADLOCK_POLL_INTERVAL)
        self._report(member, client, KillReason.DEADLOCKED)

    def _report(self, member: Member, client: ProbeClient, reason: KillReason) -> None:
        self._post(ev.WillNotExit(member.id_of(client.pid), reason))


def _is_ending(client: ProbeClient) -> bool:
    return bool(client.facts & {Fact.UNWINDING, Fact.COOPERATING, Fact.EXITING})
