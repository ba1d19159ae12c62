"""Questions to the job's other nodes, and this node's answers to theirs. On one node, `ask` returns nothing."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import msgspec

Details = Mapping[str, Any]
_TIMEOUT = 4.0


class Peers:
    def __init__(self) -> None:
        #: By kind of question. The kinds are sent between nodes, so their names are fixed.
        self.handlers: dict[str, Callable[[Details], Awaitable[object]]] = {}
        #: For news that needs no answer, and that has to take effect before the orders that come with it.
        self.urgent_handlers: dict[str, Callable[[Details], None]] = {}
        #: The ids of the round's other nodes.
        self.others: Collection[str] = ()
        #: Sends a question. `Cluster` sets this and `hold`.
        self.post: Callable[[int, str, Details], None] = lambda number, what, details: None
        #: For `should_stop`: called with the most calls that a rank of this node has made.
        self.hold: Callable[[int], None] = lambda calls: None
        #: By node id: when its latest answer came.
        self.heard_at: dict[str, float] = {}
        self._numbers = itertools.count(1)
        self._open: dict[int, tuple[dict[str, Any], asyncio.Event]] = {}

    async def ask(self, what: str, **details: object) -> dict[str, Any]:
        """By node id. One that does not answer in time is left out."""
        if not self.others:
            return {}
        number = next(self._numbers)
        answers, all_in = self._open[number] = {}, asyncio.Event()
        try:
            self.post(number, what, msgspec.to_builtins(details))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(all_in.wait(), _TIMEOUT)
        finally:
            del self._open[number]
        return answers

    def tell(self, what: str, **details: object) -> None:
        """As `ask`, with no answer wanted."""
        if self.others:
            self.post(-next(self._numbers), what, msgspec.to_builtins(details))

    def take(self, sender: str, number: int, content: object) -> None:
        if number in self._open and sender in self.others:
            answers, all_in = self._open[number]
            answers[sender], self.heard_at[sender] = content, time.monotonic()
            if len(answers) >= len(self.others):
                all_in.set()
