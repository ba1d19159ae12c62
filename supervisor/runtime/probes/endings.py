"""Python processes that should be ending and are not."""

import asyncio
import contextlib
import signal
import time

from ...system import procfs
from ..journal import Journal
from ..member import Member
from .inspector import Inspector
from .switchboard import Caller

#: For a script with no SIGTERM handler to come back from native code. Without us it would have had none.
_TO_BEGIN_UNWINDING = 3.0
_JUST_IN_CASE = 0.3
#: After an uncaught exception, until we say where the process is.
_WORTH_A_LOOK = 3.0
_FINALIZING_LOOK = 3.0
_IDLE_LOOKS = 2
_IDLE_SHARE = 0.02
_BUSY_FINALIZING_LIMIT = 120.0


class Endings:
    def __init__(self, journal: Journal, inspector: Inspector) -> None:
        self._journal = journal
        self._inspector = inspector
        self._tasks: dict[Caller, list[asyncio.Task[None]]] = {}

    def on_sigterm(self, member: Member, caller: Caller, never_returns: bool) -> None:
        self._tasks.setdefault(caller, []).append(
            asyncio.ensure_future(self._await_unwinding(member, caller, never_returns))
        )

    def on_failing_exit(self, member: Member, caller: Caller) -> None:
        self._tasks.setdefault(caller, []).append(asyncio.ensure_future(self._await_exit(member, caller)))

    def on_finalizing(self, member: Member, caller: Caller) -> None:
        self._tasks.setdefault(caller, []).append(asyncio.ensure_future(self._await_finalization(member, caller)))

    def on_hang_up(self, caller: Caller) -> None:
        for task in self._tasks.pop(caller, ()):
            task.cancel()

    async def _await_unwinding(self, member: Member, caller: Caller, never_returns: bool) -> None:
        await asyncio.sleep(_JUST_IN_CASE if never_returns else _TO_BEGIN_UNWINDING)
        if not caller.said & {"unwinding", "cooperating", "exiting"}:
            self._end(member, caller, "server_ended" if never_returns else "process_cannot_unwind")

    async def _await_exit(self, member: Member, caller: Caller) -> None:
        await asyncio.sleep(_WORTH_A_LOOK)
        for snapshot in await self._inspector.snapshots([member]):
            if snapshot.pid == caller.pid and snapshot.main:
                self._journal.record(
                    "process_slow_to_exit", **member.identity, frames=snapshot.main, grace=member.role.grace
                )

    async def _await_finalization(self, member: Member, caller: Caller) -> None:
        """Its threads and exit hooks have all finished. Freeing memory takes CPU time; a deadlock takes none."""
        give_up_at = time.monotonic() + max(member.role.grace, _BUSY_FINALIZING_LIMIT)
        used, idle_looks = _cpu_seconds(caller), 0
        while idle_looks < _IDLE_LOOKS and time.monotonic() < give_up_at:
            await asyncio.sleep(_FINALIZING_LOOK)
            before, used = used, _cpu_seconds(caller)
            asleep = (seen := procfs.sight(caller.pid)) and seen.state == "S"
            idle_looks = idle_looks + 1 if asleep and used - before < _IDLE_SHARE * _FINALIZING_LOOK else 0
        self._end(member, caller, "process_stuck_finalizing")

    def _end(self, member: Member, caller: Caller, event: str) -> None:
        member.testimony.was_ended = True
        self._journal.record(event, **member.identity)
        caller.signal(signal.SIGKILL)


def _cpu_seconds(caller: Caller) -> float:
    with contextlib.suppress(IndexError):
        fields = procfs.read(f"/proc/{caller.pid}/stat").rpartition(b") ")[2].split()
        return (int(fields[11]) + int(fields[12])) / 100
    return 0.0
