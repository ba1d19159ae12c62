"""Keeping systemd, or whoever waits for `--detach`, up to date. The guardian delivers the messages."""

import asyncio
import time

from ..core.records import journal as j
from ..core.records.journal_format import Record
from ..report.wording import plural
from .journal import Journal
from .link import Link
from .startup.run import Run

# Beyond a deadline, for acting on it and reporting the next one.
_MARGIN = 10.0


class ServiceReporter:
    def __init__(self, run: Run, link: Link, journal: Journal) -> None:
        self._service = run.service
        self._link = link
        self._job = journal.job
        self._disk = journal.disk.writer
        journal.listeners.append(self._on_record)
        self._ready = False
        self._stopping = False
        self._status = ""
        self._deadline: float | None = None
        if run.service and run.service.watchdog:
            self._feed_watchdog(run.service.watchdog / 4)

    def _on_record(self, record: Record) -> None:
        is_spare = isinstance(record, j.NodesAgreed) and record.node is None
        if (isinstance(record, j.GroupReady) or is_spare) and not self._ready:
            self._ready = True
            # Whoever gets the id will look it up in the journal, so this queues behind the journal's lines.
            self._disk.put(lambda _: self._link.send(ready=True))
            self._notify("READY=1")
        elif isinstance(record, j.StopRequested | j.JobFinished) and not self._stopping:
            self._stopping = True
            self._notify("STOPPING=1")
            self.on_deadline(self._deadline)
        status = f"{self._job.state}, {plural(self._job.attempts, 'attempt')}"
        if status != self._status:
            self._status = status
            self._notify(f"STATUS={status}")

    def on_deadline(self, deadline: float | None) -> None:
        """We will wait until then, so systemd's start or stop timeout must too."""
        self._deadline = deadline
        if deadline is not None and (self._stopping or not self._ready):
            self._notify(f"EXTEND_TIMEOUT_USEC={int((max(0, deadline - time.monotonic()) + _MARGIN) * 1e6)}")

    def _feed_watchdog(self, interval: float) -> None:
        self._notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(interval, self._feed_watchdog, interval)

    def _notify(self, state: str) -> None:
        if self._service:
            self._link.send(notify=state)
