"""Agreeing on what an attempt resumes from. The first node asks the others what they hold, and tells them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from ...core.records.placement import Placement
from ...core.state.choice import Inventory, Resumption, choose
from ..peers import Details, Peers

#: How long the ranks wait for a node, or for a stalled disk, before they go on without kept state.
_PATIENCE = 300.0
#: The first node's own ranks usually ask as soon as the others do, and then no other node need tell it.
_FIRST_NODES_HEAD_START = 0.5


class NoAgreement(Exception):
    pass


class Planner:
    """For one attempt."""

    def __init__(
        self, placement: Placement, round: int, peers: Peers, inventory: Callable[[], Awaitable[Inventory]]
    ) -> None:
        self._placement = placement
        self._round = round
        self._peers = peers
        self._list = inventory
        self._inventory: asyncio.Future[Inventory] | None = None
        self._told: asyncio.Future[Resumption | str] = asyncio.get_running_loop().create_future()

    def is_about_this_attempt(self, details: Details) -> bool:
        return bool(details["round"] == self._round)

    def inventory(self) -> asyncio.Future[Inventory]:
        self._inventory = self._inventory or asyncio.ensure_future(self._list())
        return asyncio.shield(self._inventory)

    def on_told(self, details: Details) -> None:
        if not self._told.done():
            self._told.set_result(msgspec.convert(details["resumption"], Resumption | str, str_keys=True))

    async def agree(self, role: str, give_up: str | None) -> Resumption:
        try:
            work = self._follow(role) if self._placement.node else self._lead(role, give_up)
            result = await asyncio.wait_for(work, _PATIENCE)
        except asyncio.TimeoutError:
            result = f"a node or --state-dir has not answered for {_PATIENCE:g} s"
        except OSError as error:
            result = str(error)
        if self._placement.node == 0:
            self._peers.tell("state_agreed", round=self._round, role=role, resumption=result)
        if isinstance(result, str):
            raise NoAgreement(result)
        return result

    async def _follow(self, role: str) -> Resumption | str:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._told), _FIRST_NODES_HEAD_START)
        answers = await self._peers.ask("state_wanted", round=self._round, role=role)
        if answers.get(self._placement.sites[0].id, True) is None:
            return "the first node runs a release that keeps no state"
        return await self._told

    async def _lead(self, role: str, give_up: str | None) -> Resumption | str:
        sites, answers = self._placement.sites, dict[str, object]()
        own = self.inventory()
        while not all(each.id in answers for each in sites[1:]):
            answers |= await self._peers.ask("state_held", round=self._round)
            if not self._peers.others:
                return "the other nodes have gone"
        if silent := [each.host for each in sites[1:] if answers[each.id] is None]:
            return f"{silent[0]} cannot keep any"
        inventories = [await own, *(msgspec.convert(answers[each.id], Inventory) for each in sites[1:])]
        owners = [node for node, site in enumerate(sites) for _ in range(site.count(role))]
        resumption = choose(inventories, owners, time.time(), give_up)
        return replace(resumption, ports=tuple(each.port for each in inventories), token=os.urandom(16).hex())
