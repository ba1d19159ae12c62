"""Signals to the job, whether they reach the guardian, the supervisor or both, and what each one means."""

import asyncio
import signal
import time

from ...core.records import events as ev
from ...core.records import journal as j
from ...system.signals import Received, SignalQueue
from ..job import Job, Parts
from ..link import Link
from ..startup.run import FORWARDED
from .stop_deadline import StopDeadline

#: One signal can arrive twice: at both of our processes, or from the terminal and again from a wrapper
#: that forwards it. Within this time the two count as one, since a second Ctrl-C kills the ranks.
_DUPLICATE_WINDOW = 0.5


class SignalReceiver:
    def __init__(self, link: Link, signals: SignalQueue, job: Job, parts: Parts) -> None:
        self._link = link
        self._signals = signals
        self._job = job
        self._parts = parts
        self._deadline = StopDeadline(job, parts)
        #: For each signal, the route by which it last came, and when.
        self._last: dict[int, tuple[tuple[bool, ...], float]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(link.fileno(), self.take)
        self._loop.add_reader(signals.fileno(), self.take)
        link.on_unsent = lambda: self._loop.add_writer(link.fileno(), self._flush_link)

    def _flush_link(self) -> None:
        self._link.flush()
        if not self._link.has_unsent:
            self._loop.remove_writer(self._link.fileno())

    def take(self) -> None:
        """Handle all that has arrived. SIGCHLD goes last, so that a stop is known before the exits that it caused."""
        direct = self._signals.take()
        if self._link.is_open:
            while message := self._link.receive():
                self._accept(Received(*message["signal"]), relayed=True)
            if not self._link.is_open:
                self._loop.remove_reader(self._link.fileno())
                self._on_guardian_lost()
        for received in sorted(direct, key=lambda received: received.signum == signal.SIGCHLD):
            self._accept(received, relayed=False)

    def on_signal(self, signum: int) -> None:
        parts, run = self._parts, self._parts.run
        if signum == signal.SIGCHLD:
            parts.processes.reap()
        elif signum in run.plan.stop_signals or signum == run.host.warning_signal:
            # A rank may have just begun a save, which its peers must hear of first.
            parts.probes.server.drain()
            self._deadline.on_signal(signum)
            parts.events.post(ev.StopRequested(signum))
            if signum == signal.SIGTERM:
                run.host.on_sigterm()
        elif signum in FORWARDED:
            self._job.forward(signum, only_if_caught=True)
        elif signum == signal.SIGWINCH:
            parts.units.follow_screen_size()

    def _accept(self, received: Received, relayed: bool) -> None:
        route, now = (relayed, received.from_terminal, received.is_passed_on), time.monotonic()
        last_route, last_time = self._last.get(received.signum, (route, 0.0))
        if received.signum == signal.SIGCHLD or route == last_route or now - last_time > _DUPLICATE_WINDOW:
            self._last[received.signum] = route, now
            self.on_signal(received.signum)

    def _on_guardian_lost(self) -> None:
        if not self._job.ending.done():
            self._parts.journal.record(j.GuardianLost())
        self._parts.events.post(ev.Aborted())
