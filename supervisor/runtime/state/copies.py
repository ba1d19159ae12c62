"""Slots between nodes: sending each to the partner nodes, and fetching one that a rank is to resume from."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct

from ...inside.state.slot_format import Head, Key, read_head
from . import transfer
from .links import LINK_ERRORS, Link
from .pool import Pool, Slot

#: A partner that has failed for this many seconds is given up.
_PATIENCE, _RETRY_PAUSE = 20.0, 0.25


class Put(Struct, tag="put"):
    rank: int
    head: Head
    #: The step in the rank's other slot. The group may still need its copy.
    beside: Key | None


class Get(Struct, tag="get"):
    rank: int
    key: Key


class NoRoom(Exception):
    pass


class Copies:
    def __init__(self, pool: Pool, has_room: Callable[[int], bool]) -> None:
        self._pool = pool
        self._has_room = has_room
        #: For each partner that is in use: the steps that it has, by rank.
        self._sent: dict[int, dict[int, set[int]]] = {}
        self._wake: list[asyncio.Event] = []
        #: The partners that have had every slot, or whose link has failed.
        self._resting: set[int] = set()
        #: The threads that are writing to the pool.
        self.receiving: set[asyncio.Future[bool]] = set()

    def is_copied(self, rank: int, step: int) -> bool:
        return all(step in each.get(rank, ()) for each in self._sent.values())

    @property
    def is_sending(self) -> bool:
        return bool(self._sent.keys() - self._resting)

    def on_change(self) -> None:
        self._resting.clear()
        for each in self._wake:
            each.set()

    def add_partner(self, node: int) -> None:
        self._sent[node] = {}

    async def keep_up(
        self, node: int, ranks: Sequence[int], connect: Callable[[], Awaitable[Link]], on_copied: Callable[[], None]
    ) -> str:
        """Sends these ranks' slots to a partner as they fill. It returns only to say why it has given up."""
        self._wake.append(wake := asyncio.Event())
        failing_since = None
        while True:
            try:
                with contextlib.closing(await connect()) as link:
                    while True:
                        wake.clear()
                        for rank in ranks:
                            await self._send_new(link, rank, self._sent[node].setdefault(rank, set()), on_copied)
                        failing_since = None
                        if not wake.is_set():
                            self._resting.add(node)
                        await wake.wait()
            except (*LINK_ERRORS, NoRoom) as error:
                self._resting.add(node)
                failing_since = failing_since or time.monotonic()
                if isinstance(error, NoRoom) or time.monotonic() > failing_since + _PATIENCE:
                    del self._sent[node]
                    return str(error) or "it does not answer"
                await asyncio.sleep(_RETRY_PAUSE)

    async def _send_new(self, link: Link, rank: int, sent: set[int], on_copied: Callable[[], None]) -> None:
        first, second = sorted(self._pool.slots_of(rank), key=lambda each: each.key or ())
        for slot, other in ((first, second), (second, first)):
            if (head := read_head(slot.descriptor)) is None or head.key.step in sent:
                continue
            beside = other.key
            # The partner overwrites whatever else it has of this rank.
            sent &= {beside.step if beside else 0}
            await link.send(Put(rank, head, beside))
            if (answer := await link.receive(str)) == "no room":
                raise NoRoom("it has too little memory")
            if answer == "send" and slot in self._pool.slots_of(rank):
                await self._send(link, slot, head)
                answer = await link.receive(str)
            if answer == "held":
                sent.add(head.key.step)
                on_copied()

    async def fetch(self, link: Link, rank: int, key: Key) -> str | None:
        """Returns what went wrong, if anything did."""
        await link.send(Get(rank, key))
        head: Head | str = await link.receive(Head | str)  # type: ignore[arg-type]
        if isinstance(head, str):
            return head
        if not self._has_room(head.size):
            return "it does not fit in memory"
        return None if await self._receive(link, self._pool.slot_beside(rank, None), head) else "it arrived damaged"

    async def on_put(self, link: Link, put: Put) -> None:
        if self._pool.find(put.rank, put.head.key):
            await link.send("held")
            return
        slot = self._pool.slot_beside(put.rank, put.beside)
        if not self._has_room(put.head.size - slot.size):
            await link.send("no room")
            return
        await link.send("send")
        await link.send("held" if await self._receive(link, slot, put.head) else "overwritten")

    async def on_get(self, link: Link, get: Get, problem: str | None) -> None:
        slot = self._pool.find(get.rank, get.key)
        head = slot and read_head(slot.descriptor)
        await link.send(head or problem or "the node that had it has lost it")
        if slot and head:
            await self._send(link, slot, head)

    async def _send(self, link: Link, slot: Slot, head: Head) -> None:
        await asyncio.to_thread(transfer.send, link.socket.dup(), link.key, slot.lend(), head)

    async def _receive(self, link: Link, slot: Slot, head: Head) -> bool:
        slot.clear()
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(None, transfer.receive, link.socket.dup(), link.key, slot.lend(), head)
        self.receiving.add(running)
        running.add_done_callback(self._on_received)
        return await asyncio.shield(running)

    def _on_received(self, running: asyncio.Future[bool]) -> None:
        self.receiving.discard(running)
        # Nobody is waiting for it if the attempt is over.
        running.exception()
