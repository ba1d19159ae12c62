"""Runs the command for one notice after another. The job waits for it only at its very end, and briefly."""

import asyncio
import collections
import time
from collections.abc import Callable
from typing import NamedTuple

from ...core.records import journal as j
from ...core.records.journal_format import ProcessRecord, Record
from ...plan.commands import Hook
from ...report.notices import Notice, Notices
from ...report.wording import span
from ...system.spawn import SpawnError
from ..errors import guarded
from ..journal import Journal
from ..output.logfile import LogFile
from ..processes.children import Processes
from ..processes.retrying import retrying
from ..startup.run import Run
from ..units.launching import Launcher
from .command import launch_for
from .output import OutputTail

MOST_WAITING = 100
_LOG_SIZE = 2**20


class _Run(NamedTuple):
    notice: Notice
    task: asyncio.Task[str | None]


class Notifier:
    def __init__(
        self,
        hook: Hook,
        run: Run,
        journal: Journal,
        processes: Processes,
        launcher: Launcher,
        step: Callable[[], int | None],
        is_this_nodes_turn: Callable[[], bool],
    ) -> None:
        self._hook = hook
        self._journal = journal
        self._processes = processes
        self._launcher = launcher
        self._step = step
        self._is_this_nodes_turn = is_this_nodes_turn
        self._notices = Notices(journal.job)
        self._log = LogFile(journal.disk, run.folder.logs / ".on_event" / "stdout.log", _LOG_SIZE, 1)
        self._waiting: collections.deque[Notice] = collections.deque()
        #: Those of the job's end. Which node tells them is known only once the nodes have parted.
        self._last: list[Notice] = []
        self._running: _Run | None = None
        self._is_failing = False
        journal.listeners.append(self._on_record)

    def _on_record(self, record: Record) -> None:
        # There are several for each process, and finding the step takes a look at every rank.
        if isinstance(record, ProcessRecord):
            return
        notices = self._notices.of(record, self._step())
        if isinstance(record, j.JobFinished):
            self._last = notices
        elif notices and self._is_this_nodes_turn():
            self._add(notices)

    def _add(self, notices: list[Notice]) -> None:
        self._waiting += notices
        while len(self._waiting) > MOST_WAITING:
            self._record_failure(self._waiting.popleft(), f"it was skipped, with {MOST_WAITING} later events waiting")
        self._start_next()

    async def close(self, seconds: float, interrupt: asyncio.Event) -> None:
        """Tells of the job's end. The backlog gets half of the time; the last failure and the end share the rest."""
        until, interrupted = time.monotonic() + seconds, asyncio.ensure_future(interrupt.wait())

        def time_left() -> float:
            return 0.0 if interrupt.is_set() else max(0.0, until - time.monotonic())

        async def wait_for(run: _Run, timeout: float) -> None:
            await asyncio.wait([run.task, interrupted], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

        if self._is_this_nodes_turn():
            self._add(self._last)
        while self._running and time_left() > max(0.0, seconds / 2):
            await wait_for(self._running, time_left() - seconds / 2)
        while run := self._running:
            wanted = _most_wanted([run.notice, *self._waiting]) if time_left() else []
            for notice in [each for each in self._waiting if each not in wanted]:
                self._waiting.remove(notice)
                self._record_failure(notice, "it was skipped, since the job had ended")
            await wait_for(run, time_left() / len(wanted) if run.notice in wanted else 0)
            run.task.cancel()
            await asyncio.wait([run.task])
        interrupted.cancel()
        self._log.close()

    def _start_next(self) -> None:
        if self._waiting and self._running is None:
            notice = self._waiting.popleft()
            self._running = run = _Run(notice, asyncio.ensure_future(self._deliver(notice)))
            run.task.add_done_callback(lambda _: self._on_done(run))

    def _on_done(self, run: _Run) -> None:
        self._running = None
        with guarded():
            if problem := "it was killed, since the job had ended" if run.task.cancelled() else run.task.result():
                self._record_failure(run.notice, problem)
            elif self._is_failing:
                self._is_failing = False
                self._journal.record(j.OnEventWorks())
        self._start_next()

    async def _deliver(self, notice: Notice) -> str | None:
        """Returns what went wrong."""
        try:
            return await asyncio.wait_for(retrying(lambda: self._run_command(notice)), self._hook.timeout)
        except asyncio.TimeoutError:
            return f"it was killed after {span(self._hook.timeout)}"
        except (SpawnError, OSError) as error:
            return str(error)

    async def _run_command(self, notice: Notice) -> str | None:
        with launch_for(notice, self._hook, self._launcher) as launch:
            output = OutputTail()
            try:
                status = await self._processes.run(launch, output.process_end, output.process_end)
            finally:
                output.close()
                self._log.offer(output.data)
        return f"it ended with status {status}: {output.last_line}".removesuffix(": ") if status else None

    def _record_failure(self, notice: Notice, problem: str) -> None:
        again, self._is_failing = self._is_failing, True
        self._journal.record(j.OnEventFailed(notice["event"], problem, again))


def _most_wanted(backlog: list[Notice]) -> list[Notice]:
    failures = [each for each in backlog if each["event"] == "failed"]
    return [*failures[-1:], *(each for each in backlog if each["event"] == "finished")]
