"""Signals to the job, whether they reach the guardian, the supervisor or both."""

import asyncio
import signal
import time
from collections.abc import Callable

from ...system.signals import Received, SignalQueue
from ..link import Link

#: One signal can come by two ways: to both of our processes, or from the terminal and again from
#: a wrapper that forwards it. Taken twice, a Ctrl-C would kill the ranks in mid-save.
_SAME_SIGNAL = 0.5


class SignalReceiver:
    def __init__(
        self,
        link: Link,
        signals: SignalQueue,
        on_signal: Callable[[int], None],
        on_orphaned: Callable[[], None],
    ) -> None:
        self._link = link
        self._signals = signals
        self._on_signal = on_signal
        self._on_orphaned = on_orphaned
        self._last: dict[int, tuple[tuple[bool, bool], float]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(link.fileno(), self.take)
        self._loop.add_reader(signals.fileno(), self.take)

    def take(self) -> None:
        """Handle what has come. Exits go last, so that a stop is known before the deaths that it caused."""
        direct = self._signals.take()
        if self._link.is_open:
            while message := self._link.receive():
                self._accept(Received(*message["signal"]), relayed=True)
            if not self._link.is_open:
                self._loop.remove_reader(self._link.fileno())
                self._on_orphaned()
        for received in sorted(direct, key=lambda received: received.signum == signal.SIGCHLD):
            self._accept(received, relayed=False)

    def _accept(self, received: Received, relayed: bool) -> None:
        way, now = (relayed, received.from_terminal), time.monotonic()
        last_way, last_time = self._last.get(received.signum, (way, 0.0))
        if received.signum == signal.SIGCHLD or way == last_way or now - last_time > _SAME_SIGNAL:
            self._last[received.signum] = way, now
            self._on_signal(received.signum)
