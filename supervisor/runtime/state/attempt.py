"""Kept state in one attempt: the table that its ranks share, and the slots that each is given."""

import asyncio
import functools
import json
import os
import socket
from collections.abc import Callable

from ...core.records import state_journal as j
from ...core.records.journal_format import Record
from ...core.state import room
from ...core.state.choice import Resumption
from ...inside.state import table as t
from ...inside.state.slot_format import Key
from ...inside.state.view import View
from ...plan.settings import Settings
from ...system import memory
from ..processes.retrying import retrying, retrying_on_loop
from .disk import Disk
from .folder import Damaged
from .network import Hooks, Network
from .pool import Pool

#: Each of these is held by the rank itself and by every partner.
_SLOTS = 2


class KeptAttempt:
    """`ranks` are this node's, numbered in their role across the job."""

    def __init__(
        self,
        settings: Settings,
        resumption: Resumption,
        ranks: range,
        pool: Pool,
        disk: Disk | None,
        network: Network | None,
        record: Callable[[Record], None],
    ) -> None:
        self.resumption = resumption
        self.ranks = ranks
        self.lineage = resumption.lineage
        #: Whether the ranks have resumed. None until they have decided.
        self.has_resumed: bool | None = None if resumption.key else False
        self._settings = settings
        self._pool = pool
        self._disk = disk
        self._network = network
        self._record = record
        self._descriptor = os.memfd_create("rankwarden-table")
        try:
            os.ftruncate(self._descriptor, t.size_for(len(ranks)))
            self.table = t.Table(self._descriptor)
        except OSError:
            self.close()
            raise
        self._job_view = View()
        #: The size of one slot, for each rank that has asked for memory.
        self._sizes: dict[int, int] = {}
        #: Why a rank's part of the kept step is not here.
        self._problems: dict[int, str] = {}
        self._source = "memory"
        self._objection: str | None = None
        self._copied_ranks: set[int] = set()

    async def prepare(self, copied_ranks: set[int]) -> None:
        """Brings each rank's part of the kept step into its slots. `copied_ranks` are those of our partners."""
        key, self._copied_ranks = self.resumption.key, copied_ranks
        self._pool.clear_all_but(key)
        self._drop_unwanted(but=key)
        if self._network:
            self._start_network(self._network)
        if key:
            problems = await asyncio.gather(*(self._bring(rank, key) for rank in self.ranks))
            self._problems = {rank: each for rank, each in zip(self.ranks, problems, strict=True) if each}
        slots = await retrying_on_loop(lambda: list(map(self._pool.slots_of, self.ranks)))
        for pair, row in zip(slots, self.table.rows, strict=True):
            for index, slot in enumerate(pair):
                row[t.SLOTS + index] = slot.key.step if slot.key else 0
        if self._network:
            self._network.copy_to_partners(self.ranks, self._settings.state_copies)
        self.on_change()

    def _start_network(self, network: Network) -> None:
        hooks = Hooks(
            on_job_view=self._on_job_view,
            on_copied=self._tell_the_others,
            on_copies_ended=self._on_copies_ended,
            on_unreachable=self.turn_off,
            load=self._load,
        )
        network.start(self.resumption, hooks)

    def _drop_unwanted(self, but: Key | None) -> None:
        others = set(self._pool.ranks) - {*self.ranks, *self._copied_ranks}
        self._pool.drop([each for each in others if not (but and self._pool.find(each, but))])

    async def _bring(self, rank: int, key: Key) -> str | None:
        if self._network and rank in self.resumption.sources:
            self._source = "another node"
            return await self._network.fetch(self.resumption.sources[rank], rank, key)
        if not self._pool.find(rank, key):
            self._source = "disk"
        return await self._load(rank, key)

    async def _load(self, rank: int, key: Key) -> str | None:
        if self._pool.find(rank, key) or not self._disk:
            return None
        try:
            await retrying(functools.partial(self._disk.load, rank, key, lambda size: has_room(size * len(self.ranks))))
        except (OSError, Damaged) as error:
            return str(error)
        return None

    def offer(self, rank: int, asker: socket.socket) -> None:
        key, slots = self.resumption.key, self._pool.slots_of(rank)
        offer = {
            "row": self.ranks.index(rank),
            "rank": rank,
            "world": self._pool.world,
            "has_other_nodes": self._network is not None,
            "is_written_at_a_stop": self._disk is not None,
            "interval": self._settings.state_interval or 0,
            "earlier_interval": self.resumption.interval,
            "origin": self.resumption.origin,
            "lineage": self.resumption.lineage,
            "resume": key.step if key else 0,
            "problem": self._problems.get(rank, "")[:2000],
        }
        socket.send_fds(asker, [json.dumps(offer).encode()], [self._descriptor, *(each.descriptor for each in slots)])

    def grant_room(self, rank: int, size: int) -> bool:
        """A rank that has not asked yet is taken to need as much as this one."""
        self._sizes[rank] = size
        holders = min(self._settings.state_copies, max(1, len(self.resumption.ports)))
        total = _SLOTS * holders * sum(self._sizes.get(each, size) for each in self.ranks)
        if not has_room(total - self._pool.size):
            free = (memory.tightest().available + self._pool.size) >> 20
            self.turn_off(f"it needs {total >> 20:,} MiB on this node, which is too much of the {free:,} MiB free")
        return not self.is_off

    def on_resumed(self) -> None:
        if self.has_resumed is None and (key := self.resumption.key):
            self.has_resumed = True
            self._record(j.StateResumed(key.step, self.resumption.lost, self._source))

    def on_refused(self, reason: str, is_superseded: bool) -> None:
        """A rank that objects gives a reason. Every rank then reports the group's decision, with none."""
        if reason:
            self._objection = self._objection if is_superseded else self._objection or reason
        elif self.has_resumed is None and (key := self.resumption.key):
            self.has_resumed = False
            self.lineage = self.lineage if is_superseded else self.resumption.origin
            why = self._objection or "a rank on another node cannot use it"
            self._record(j.StateSuperseded(key.step) if is_superseded else j.StateRefused(key.step, why))

    def turn_off(self, reason: str) -> None:
        if not self.is_off:
            self.table.set_mode(t.CLOSED)
            self._pool.drop(self._pool.ranks)
            if reason:
                self._record(j.StateNotKept(reason))
            self._tell_the_others()

    @property
    def is_off(self) -> bool:
        return self.table.mode == t.CLOSED

    @property
    def is_sending_copies(self) -> bool:
        return self._network is not None and not self.is_off and self._network.copies.is_sending

    def set_mode(self, mode: int) -> None:
        if self.table.mode < t.BROKEN:
            self.table.set_mode(mode)

    @property
    def view(self) -> View:
        here = self.table.node_view()
        return self._job_view._replace(reach=max(here.reach, self._job_view.reach)) if self._network else here

    def on_change(self) -> None:
        if self._network and not self.is_off:
            self._tell_the_others()
            self._network.copies.on_change()

    def _tell_the_others(self) -> None:
        if network := self._network:
            views = map(functools.partial(self._view_with_copies, network), range(len(self.ranks)))
            view = functools.reduce(View.merged, views)
            network.tell(view._replace(off=max(view.off, self.is_off)))

    def _view_with_copies(self, network: Network, index: int) -> View:
        """A step is safe only once the partners have it too."""
        view = self.table.view_of(index)
        return view._replace(
            safe=tuple(each for each in view.safe if network.copies.is_copied(self.ranks[index], each))
        )

    def _on_job_view(self, view: View) -> None:
        before, self._job_view = self._job_view, view
        self.table.publish(view)
        if view.off:
            self.turn_off("a rank on another node cannot keep its own")
        elif view.safe and not before.safe:
            self._drop_unwanted(but=None)

    def _on_copies_ended(self, reason: str) -> None:
        if self.table.mode == t.RUNNING:
            self._record(j.StateNotCopied(reason))
        self._tell_the_others()

    def close(self) -> None:
        os.close(self._descriptor)


def has_room(needed: int) -> bool:
    return room.fits(needed, *memory.tightest())
