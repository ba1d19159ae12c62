"""Recording the end of a stall that was warned of, on every node."""

import asyncio
import time

from ...core.records import journal as j
from ..journal import Journal
from ..peers import Details, Peers

#: Most often all nodes see the progress. Each waits this much longer than the one before, so that few need to tell.
_STAGGER = 0.05


class StallTracker:
    def __init__(self, journal: Journal, peers: Peers) -> None:
        self._journal = journal
        self._peers = peers
        self._since: float | None = None
        self._node = 0
        self._telling: asyncio.TimerHandle | None = None
        peers.handlers["moved"] = self._on_news

    def begin(self, still_for: float, node: int) -> None:
        since = self._since or time.monotonic() - still_for
        self.forget()
        self._since, self._node = since, node

    def end(self) -> None:
        """Call it at any progress on this node."""
        if self._since is not None:
            self._record_end()
            self._telling = asyncio.get_running_loop().call_later(self._node * _STAGGER, self._peers.tell, "moved")

    def forget(self) -> None:
        self._since = None
        if self._telling:
            self._telling.cancel()

    async def _on_news(self, _: Details) -> None:
        self._record_end()

    def _record_end(self) -> None:
        if self._since is not None:
            self._journal.record(j.GroupMoved(time.monotonic() - self._since))
        self.forget()
