"""One attempt's links to the other nodes. Each sends its view to the first, which sends the job's view back."""

import asyncio
import contextlib
import functools
import hashlib
import json
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from msgspec import Struct

from ...core.records.placement import Placement
from ...core.state.choice import Resumption
from ...inside.state.slot_format import Key
from ...inside.state.view import View
from ...system import shortage
from . import links
from .copies import Copies, Get, Put
from .links import LINK_ERRORS, Link, Listener
from .pool import Pool

#: With no link to the first node for this long, nothing can be kept.
_PATIENCE, _RETRY_PAUSE = 30.0, 0.05


class Watch(Struct, tag="watch"):
    node: int


class Hooks(Struct, frozen=True, kw_only=True):
    """What the network needs of the attempt."""

    on_job_view: Callable[[View], None]
    on_copied: Callable[[], None]
    on_copies_ended: Callable[[str], None]
    on_unreachable: Callable[[str], None]
    #: Brings a rank's part from disk into the pool, and returns what went wrong, if anything did.
    load: Callable[[int, Key], Awaitable[str | None]]


class Network:
    def __init__(self, placement: Placement, secret: str | None, pool: Pool, has_room: Callable[[int], bool]) -> None:
        self.copies = Copies(pool, has_room)
        self._listener = Listener()
        self.port = self._listener.port
        self._placement = placement
        self._secret = secret
        self._tasks: list[asyncio.Task[object]] = []
        #: On the first node, every node's latest view. On the others only its own counts.
        self._views = [View()] * len(placement.sites)
        self._heard_from = {placement.node}
        self._outgoing = View()
        self._senders: set[asyncio.Event] = set()

    def start(self, resumption: Resumption, hooks: Hooks) -> None:
        self._hooks, self._ports = hooks, resumption.ports
        self._key = hashlib.sha256(json.dumps([self._secret, resumption.token]).encode()).digest()
        self._spawn(self._listener.serve(self._key, self._serve))
        self._spawn(self._give_up_if_unreached())
        if self._placement.node:
            self._spawn(self._follow_the_first())

    def copy_to_partners(self, ranks: Sequence[int], copies: int) -> None:
        """Each node's partners are those that come after it."""
        node, count = self._placement.node, len(self._placement.sites)
        for partner in ((node + distance) % count for distance in range(1, min(copies, count))):
            self.copies.add_partner(partner)
            self._spawn(self._keep_up(partner, ranks))

    async def _keep_up(self, partner: int, ranks: Sequence[int]) -> None:
        why = await self.copies.keep_up(
            partner, ranks, functools.partial(self._connect, partner), self._hooks.on_copied
        )
        self._hooks.on_copies_ended(f"{self._placement.sites[partner].host} takes no more copies: {why}")

    async def fetch(self, node: int, rank: int, key: Key) -> str | None:
        """Returns what went wrong, if anything did. It tries again, since either end may be short of descriptors."""
        pauses = shortage.pauses()
        while True:
            pause = next(pauses, None)
            try:
                with contextlib.closing(await self._connect(node)) as link:
                    return await self.copies.fetch(link, rank, key)
            except LINK_ERRORS as error:
                if pause is None or isinstance(error, ConnectionRefusedError):
                    return f"it cannot be fetched from {self._placement.sites[node].host}: {error or 'no answer'}"
            await asyncio.sleep(pause)

    def tell(self, view: View) -> None:
        """This node's view."""
        if self._placement.node:
            self._send_out(view)
        else:
            self._take(0, view)

    async def close(self) -> None:
        """Afterwards no thread writes to the pool."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()
        await asyncio.gather(*self.copies.receiving, return_exceptions=True)

    def _spawn(self, work: Coroutine[object, object, object]) -> None:
        self._tasks.append(asyncio.ensure_future(work))

    def _connect(self, node: int) -> Awaitable[Link]:
        return links.connect(self._placement.sites[node].address, self._ports[node], self._key)

    async def _serve(self, link: Link) -> None:
        while True:
            match await link.receive(Watch | Put | Get):  # type: ignore[arg-type]
                case Watch(node) if 0 < node < len(self._views):
                    await self._exchange_views(link, functools.partial(self._take, node))
                case Put() as put:
                    await self.copies.on_put(link, put)
                case Get(rank, key) as get:
                    await self.copies.on_get(link, get, await self._hooks.load(rank, key))

    async def _follow_the_first(self) -> None:
        def take(view: View) -> None:
            self._heard_from.add(0)
            self._hooks.on_job_view(view)

        pause = _RETRY_PAUSE
        while True:
            with contextlib.suppress(*LINK_ERRORS), contextlib.closing(await self._connect(0)) as link:
                await link.send(Watch(self._placement.node))
                await self._exchange_views(link, take)
            await asyncio.sleep(pause := min(2 * pause, 1.0))

    async def _give_up_if_unreached(self) -> None:
        await asyncio.sleep(_PATIENCE)
        sites = self._placement.sites
        for node in {0} - self._heard_from if self._placement.node else set(range(len(sites))) - self._heard_from:
            self._hooks.on_unreachable(f"no connection to {sites[node].host} can be made")

    async def _exchange_views(self, link: Link, take: Callable[[View], None]) -> None:
        """Only the latest view is sent, so a slow node builds up no queue."""

        async def send() -> None:
            with contextlib.suppress(OSError):
                while True:
                    changed.clear()
                    await link.send(self._outgoing)
                    await changed.wait()

        self._senders.add(changed := asyncio.Event())
        sending = asyncio.ensure_future(send())
        try:
            while True:
                take(await link.receive(View))
        finally:
            self._senders.discard(changed)
            sending.cancel()

    def _take(self, node: int, view: View) -> None:
        self._views[node] = view
        self._heard_from.add(node)
        self._send_out(merged := functools.reduce(View.merged, self._views))
        self._hooks.on_job_view(merged)

    def _send_out(self, view: View) -> None:
        if view != self._outgoing:
            self._outgoing = view
            for each in self._senders:
                each.set()
