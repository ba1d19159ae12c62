"""`--stop-deadline`, or the host's time from SIGTERM to SIGKILL: fitting the whole of a stop into it."""

import asyncio
import signal
import time

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.journal_format import Record
from ..job import Job, Parts

#: Kept for killed processes to go, and for the result and the last screen: a share of the time, up to a limit.
_MARGIN_SHARE, _LONGEST_MARGIN = 0.25, 2.0
_ON_FINISH_SHARE = 0.2
_ON_EVENT_SHARE, _LONGEST_FOR_ON_EVENT = 0.1, 1.0


class StopDeadline:
    def __init__(self, job: Job, parts: Parts) -> None:
        self._job = job
        self._parts = parts
        self._given = parts.run.plan.settings.stop_deadline
        self._has_begun = False
        if self._given:
            parts.journal.listeners.append(self._on_record)

    def on_signal(self, signum: int) -> None:
        """For a stop signal, which may also come when the job is already ending."""
        if self._given:
            self._begin(self._given)
        elif signum == signal.SIGTERM and (seconds := self._parts.run.host.kill_wait):
            self._begin(seconds)

    def _on_record(self, record: Record) -> None:
        """A stop can also come by command, or from another node."""
        if self._given and isinstance(record, j.StopRequested):
            self._begin(self._given)

    def _begin(self, seconds: float) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        margin, hook = min(_LONGEST_MARGIN, _MARGIN_SHARE * seconds), self._parts.run.plan.settings.on_finish
        for_hook = min(hook.timeout, _ON_FINISH_SHARE * seconds) if hook else 0.0
        if self._parts.notifier:
            for_hook = max(for_hook, min(_LONGEST_FOR_ON_EVENT, _ON_EVENT_SHARE * seconds))
        last_kill = time.monotonic() + seconds - margin - for_hook
        self._parts.events.post(ev.HostDeadline(last_kill, gone_by=last_kill + margin / 2))
        loop = asyncio.get_running_loop()
        for wait in (self._job.stop_waiting, self._job.interrupted):
            loop.call_later(seconds - margin / 2, wait.set)
