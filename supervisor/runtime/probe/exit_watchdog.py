"""Python processes that should be ending and are not."""

import asyncio
import math
import signal
from collections.abc import Coroutine

from ...plan.model import Kind
from ...report.stacks import fold
from ...system import deadlock
from ..journal import Journal
from ..processes.member import Member
from ..processes.probe_client import Caller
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


class Endings:
    def __init__(
        self, journal: Journal, inspector: Inspector, checkpoints: Checkpoints, exit_timeout: float | None
    ) -> None:
        self._journal = journal
        self._inspector = inspector
        self._checkpoints = checkpoints
        self._exit_timeout = exit_timeout
        self._tasks: dict[Caller, dict[str, asyncio.Task[None]]] = {}

    def on_sigterm(self, member: Member, caller: Caller, never_returns: bool) -> None:
        was_saving = self._checkpoints.is_saving(caller)
        self._start(caller, "unwinding", self._await_unwinding(member, caller, never_returns, was_saving))

    def on_holding(self, member: Member, caller: Caller) -> None:
        self._start(caller, "holding", self._limit_holding(member, caller))

    def on_unwinding(self, member: Member, caller: Caller) -> None:
        if member.tree.signalled_at == math.inf and "unasked" not in self._tasks.get(caller, {}):
            self._start(caller, "unasked", self._limit_unasked_stop(member, caller))

    def on_exiting(self, member: Member, caller: Caller) -> None:
        if self._exit_timeout and member.role.kind is Kind.RANK:
            self._start(caller, "exiting", self._limit_exit(member, caller, self._exit_timeout))

    def on_failing_exit(self, member: Member, caller: Caller) -> None:
        self._start(caller, "failing", self._await_exit(member, caller))

    def on_finalizing(self, member: Member, caller: Caller) -> None:
        self._start(caller, "finalizing", self._await_finalization(member, caller))

    def on_hang_up(self, caller: Caller) -> None:
        for task in self._tasks.pop(caller, {}).values():
            task.cancel()

    def _start(self, caller: Caller, name: str, work: Coroutine[None, None, None]) -> None:
        tasks = self._tasks.setdefault(caller, {})
        if name in tasks:
            tasks[name].cancel()
        tasks[name] = asyncio.ensure_future(work)

    async def _await_unwinding(self, member: Member, caller: Caller, never_returns: bool, was_saving: bool) -> None:
        needed = False
        while True:
            await asyncio.sleep(_JUST_IN_CASE if never_returns else _TO_BEGIN_UNWINDING)
            if _is_ending(caller):
                return
            # Once the checkpoint is over, it gets the usual time again.
            was_needed, needed = needed, await self._checkpoints.need(member, caller, was_saving)
            if not (needed or was_needed or _is_ending(caller)):
                self._end(member, caller, "server_ended" if never_returns else "process_cannot_unwind")
                return

    async def _limit_holding(self, member: Member, caller: Caller) -> None:
        limit = _HELD_SHARE * member.role.grace
        await asyncio.sleep(min(limit, _HELD_WORTH_A_MENTION))
        if self._checkpoints.is_saving(caller) and not _is_ending(caller):
            self._journal.record("process_holds_sigterm", **member.identity)
        await asyncio.sleep(max(0, limit - _HELD_WORTH_A_MENTION))
        caller.order("grace_ending")

    async def _limit_unasked_stop(self, member: Member, caller: Caller) -> None:
        """The SIGTERM came from elsewhere, so no SIGKILL follows it, and the script's threads may never end."""
        await asyncio.sleep(member.role.grace)
        while self._checkpoints.is_saving(caller):
            await asyncio.sleep(_JUST_IN_CASE)
        if member.tree.signalled_at == math.inf:
            self._end(member, caller, "process_killed")

    async def _limit_exit(self, member: Member, caller: Caller, limit: float) -> None:
        await asyncio.sleep(limit)
        self._end(member, caller, "process_exit_timed_out")

    async def _await_exit(self, member: Member, caller: Caller) -> None:
        await asyncio.sleep(_WORTH_A_LOOK)
        for snapshot in await self._inspector.snapshots([member]):
            if snapshot.pid == caller.pid and snapshot.main and "finalizing" not in caller.said:
                self._journal.record(
                    "process_slow_to_exit", **member.identity, frames=snapshot.main, grace=member.role.grace
                )

    async def _await_finalization(self, member: Member, caller: Caller) -> None:
        """Its threads and exit hooks have all finished. What is left may be an upload, so only proof ends it."""
        await asyncio.sleep(_FINALIZING_LOOK)
        own = [each for each in await self._inspector.snapshots([member]) if each.pid == caller.pid and each.main]
        self._journal.record("process_slow_finalizing", **member.identity, seconds=_FINALIZING_LOOK, stacks=fold(own))
        before = None
        while (waits := deadlock.endless_waits(caller.pid)) is None or waits != before:
            before = waits
            await asyncio.sleep(_FINALIZING_LOOK)
        self._end(member, caller, "process_stuck_finalizing")

    def _end(self, member: Member, caller: Caller, event: str) -> None:
        member.testimony.was_ended = True
        self._journal.record(event, **member.identity)
        caller.signal(signal.SIGKILL)


def _is_ending(caller: Caller) -> bool:
    return bool(caller.said & {"unwinding", "cooperating", "exiting"})
