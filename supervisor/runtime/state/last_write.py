"""What happens to kept state when the job ends: it goes to `--state-dir`, unless the job has completed."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine

from ...core.records import state_journal as j
from ...core.records.outcome import Cause, Ending, Outcome
from ...hosts.base import Host
from ...inside.state import table as t
from ...inside.state.slot_format import Key
from ..errors import guarded
from ..journal import Journal
from ..peers import Peers
from .attempt import KeptAttempt
from .disk import STALL_LIMIT, Disk
from .folder import Overwritten
from .holder import StateHolder

#: Ranks that have used this share of their time may use all of it, so the step that they hold is written then.
_EARLY_SHARE = 1 / 3
#: How long the other nodes' last news may take.
_NEWS_LIMIT = 1.0
#: How long a node that is leaving may take to send its last step to its partners.
_COPIES_LIMIT = 60.0
_POLL_INTERVAL = 0.02


class LastWrite:
    """`deadline` gives the moment at which the host kills the job, which may be learnt during the stop."""

    def __init__(
        self, holder: StateHolder, journal: Journal, peers: Peers, host: Host, deadline: Callable[[], float]
    ) -> None:
        self._holder = holder
        self._journal = journal
        self._peers = peers
        self._host = host
        self._deadline = deadline
        self._early: asyncio.Task[None] | None = None
        self._is_writing_early = False
        self._written: set[Key] = set()

    def on_last_stop(self, grace: float) -> None:
        """The group is about to be stopped, and no attempt is likely to follow."""
        if self._holder.disk and self._holder.kept and self._early is None:
            self._early = asyncio.ensure_future(self._write_early(self._holder.disk, self._holder.kept, grace))

    async def _write_early(self, disk: Disk, kept: KeptAttempt, grace: float) -> None:
        began = time.monotonic()
        while time.monotonic() < began + _EARLY_SHARE * min(grace, self._deadline() - began):
            await asyncio.sleep(_POLL_INTERVAL)
        self._is_writing_early, mode = True, kept.table.mode
        with contextlib.suppress(OSError, Overwritten):
            try:
                await self._write(disk, kept, with_copies=False)
            except Overwritten:
                kept.set_mode(t.PAUSED)
                await self._write(disk, kept, with_copies=False)
        kept.set_mode(mode)

    async def finish(self, ending: Ending, interrupted: asyncio.Event) -> None:
        holder, disk = self._holder, self._holder.disk
        holder.warn_if_unused()
        if self._early and not self._is_writing_early:
            self._early.cancel()
        if kept := holder.kept:
            if ending.outcome is not Outcome.COMPLETED:
                await self._leave(kept, disk, ending, interrupted)
            # If the ranks never looked at what is on disk, it may be another training's.
            elif disk and kept.has_resumed is not None:
                await self._within_limits(disk, disk.remove_lineage(kept.lineage), interrupted)
        holder.close_links()
        if totals := self._journal.job.kept_state:
            self._journal.record(j.StateTotals(**totals))

    async def _leave(self, kept: KeptAttempt, disk: Disk | None, ending: Ending, interrupted: asyncio.Event) -> None:
        kept.on_change()
        if self._holder.outlives_this_node and ending.outcome is Outcome.STOPPED:
            await self._finish_copies(kept, interrupted)
        limit = min(time.monotonic() + _NEWS_LIMIT, (time.monotonic() + self._deadline()) / 2)
        while disk and self._peers.others and kept.view.viable != kept.view.safe and time.monotonic() < limit:
            await asyncio.sleep(_POLL_INTERVAL)
        if not (keys := self._keys_to_write(kept)):
            return
        path, reach = None, self._holder.earlier_reach if kept.has_resumed is None else kept.view.reach
        if disk:
            lost_a_node = ending.verdict is not None and ending.verdict.culprit.cause is Cause.NODE_LOST
            lost_a_node |= len(self._peers.others) + 1 < len(self._holder.placement.sites)
            await self._within_limits(disk, self._write_last(disk, kept, lost_a_node), interrupted)
        # With a choice, the other nodes may lack the newer one.
        key = max([each for each in keys if each.step in kept.view.safe], default=min(keys))
        if disk and key in self._written:
            path = str(disk.folder.path_of(key))
        self._journal.record(j.StateLeft(key.step, max(0, reach - key.step), path))

    async def _finish_copies(self, kept: KeptAttempt, interrupted: asyncio.Event) -> None:
        limit = time.monotonic() + _COPIES_LIMIT
        while kept.is_sending_copies and not interrupted.is_set() and time.monotonic() < min(limit, self._deadline()):
            await asyncio.sleep(_POLL_INTERVAL)

    async def _write_last(self, disk: Disk, kept: KeptAttempt, with_copies: bool) -> None:
        if self._early:
            await asyncio.wait([self._early])
        await self._write(disk, kept, with_copies)

    async def _write(self, disk: Disk, kept: KeptAttempt, with_copies: bool) -> None:
        for key in self._keys_to_write(kept):
            await disk.write(key, self._holder.pool.ranks if with_copies else kept.ranks)
            self._written.add(key)
        await disk.remove_older(self._written, kept.resumption.key if kept.has_resumed else None)

    def _keys_to_write(self, kept: KeptAttempt) -> list[Key]:
        """The newest step that every rank is known to have, and a later one that they may all have."""
        view = kept.view
        whole = [each.key for each in self._holder.pool.holdings() if set(kept.ranks) <= set(each.ranks)]
        possible = [key for key in whole if key.step in view.safe or view.may_become_safe(key.step)]
        return sorted(key for key in possible if key.step >= max(view.safe, default=0))

    async def _within_limits(
        self, disk: Disk, work: Coroutine[object, object, None], interrupted: asyncio.Event
    ) -> None:
        disk.progressed_at = time.monotonic()
        running, told_host_until = asyncio.ensure_future(work), -math.inf
        while not running.done():
            now, stalls_at = time.monotonic(), disk.progressed_at + STALL_LIMIT
            if interrupted.is_set() or now > min(stalls_at, self._deadline()):
                running.cancel()
                why = "the disk has stalled" if now > stalls_at else "there was no time left"
                self._journal.record(j.StateNotWritten("it was interrupted" if interrupted.is_set() else why))
                return
            if told_host_until < stalls_at - STALL_LIMIT / 2:
                with guarded():
                    self._host.on_deadline(told_host_until := stalls_at)
            await asyncio.wait([running], timeout=_POLL_INTERVAL)
        try:
            running.result()
        except (OSError, Overwritten) as error:
            self._journal.record(j.StateNotWritten(str(error)))
