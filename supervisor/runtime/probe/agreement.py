"""The supervisor's part in `should_stop`; `inside/agreement.py` explains it."""

import asyncio
from collections.abc import Iterable

from ..peers import Peers
from ..processes.probe_client import ProbeClient

_LONGEST_WAIT = 5.0


class StopAgreement:
    """One for each attempt. On several nodes, the leader decides at which call the ranks stop."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._clients: set[ProbeClient] | None = None
        self._awaited: set[ProbeClient] = set()
        self._most_calls = 0
        self._decision: int | None = None
        self._timeout = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, clients: Iterable[ProbeClient], grace: float) -> None:
        if self._clients is None:
            # A rank that holds the GIL cannot answer, and must not use up the others' grace.
            self._clients, self._timeout = set(), min(_LONGEST_WAIT, grace / 4)
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._on_all_held)
            for client in clients:
                self.join(client)
            if self._peers.others and not self._awaited:
                self._on_all_held()

    def join(self, client: ProbeClient) -> None:
        if self._decision is not None:
            client.order("stop_at", self._decision)
        elif self._clients is not None:
            self._clients.add(client)
            self._awaited.add(client)
            client.order("hold")

    def take(self, client: ProbeClient, calls: int) -> None:
        if client in self._awaited:
            self._awaited.remove(client)
            self._most_calls = max(self._most_calls, calls)
            if not self._awaited:
                self._on_all_held()

    def decide(self, call: int) -> None:
        if self._decision is None and self._clients is not None:
            self._cancel_timer()
            self._decision, self._awaited = call, set()
            for client in self._clients:
                client.order("stop_at", call)

    def _on_all_held(self) -> None:
        self._cancel_timer()
        self._peers.hold(self._most_calls)
        if not self._peers.others:
            self.decide(self._most_calls + 1)
            return
        # A lost node never answers, so decide without the leader after a while.
        self._timer = asyncio.get_running_loop().call_later(self._timeout, self.decide, self._most_calls + 1)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
