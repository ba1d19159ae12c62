"""Waiting, within limits, for the last output to reach the disks and the consoles."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable

from ...core.records import journal as j
from ...hosts.base import Host
from ..errors import guarded
from ..journal import Journal

#: Network file systems stall for minutes. Someone is waiting for a job that was stopped, so that gets less.
_DISK_WAIT, _DISK_WAIT_AFTER_A_STOP = 300.0, 30.0
#: How long a slow console gets for the last screen, once we have stopped waiting for the rest of its output.
_LAST_WRITE_TIMEOUT = 1.0


class LastWrites:
    """`grace` is given if the job was stopped."""

    def __init__(self, journal: Journal, host: Host, stop_waiting: asyncio.Event, grace: float | None) -> None:
        self._journal = journal
        self._host = host
        self._stop_waiting = stop_waiting
        self._grace = grace
        self._has_given_up = False

    async def flush_disks(self) -> None:
        journal = self._journal
        journal.disk.retry()
        writers = [journal.disk.writer, *journal.consoles.file_writers]
        if all(await asyncio.gather(*(writer.flush() for writer in writers))) or self._has_given_up:
            return
        limit = _DISK_WAIT if self._grace is None else _DISK_WAIT_AFTER_A_STOP
        journal.record(j.DiskAwaited(limit=limit))
        with guarded():
            self._host.on_deadline(time.monotonic() + limit)
        if not await self._within(asyncio.gather(*(writer.flush_however_long() for writer in writers)), limit):
            self._has_given_up = True
            journal.record(j.DiskGivenUp())

    async def flush_consoles(self) -> None:
        consoles = self._journal.consoles
        if not await self._within(consoles.flush(), self._grace):
            consoles.discard_backlog()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(consoles.flush(), _LAST_WRITE_TIMEOUT)

    async def _within(self, work: Awaitable[object], timeout: float | None) -> bool:
        """Returns whether it was done in that time, and before the user ended the wait."""

        async def do() -> None:
            await work

        doing, interrupted = asyncio.ensure_future(do()), asyncio.ensure_future(self._stop_waiting.wait())
        await asyncio.wait([doing, interrupted], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()
        return not doing.cancel()
