"""Feeds events to the core one at a time, and carries out its actions."""

import asyncio
import collections
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from .. import frameworks
from ..core.lifecycle.machine import Lifecycle
from ..core.lifecycle.table import State
from ..core.records import actions as act
from ..core.records import events as ev
from ..core.records import journal as j
from ..core.records.outcome import Cause, Culprit, Ending, Verdict
from ..system.linux import host_name
from ..system.signals import SignalQueue
from .control.signals import SignalReceiver
from .diagnosis.collector import EvidenceCollector
from .journal import Journal
from .link import Link
from .peers import Peers
from .processes.children import Processes
from .startup.run import FORWARDED, Run
from .units.manager import UnitManager
from .units.preflight import Preflights

if TYPE_CHECKING:
    from .nodes.cluster import Cluster
    from .scheduler import Scheduler


class Job:
    def __init__(
        self, run: Run, journal: Journal, link: Link, signals: SignalQueue, on_deadline: Callable[[float | None], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[Ending] = self._loop.create_future()
        #: Set by a new stop signal that comes when the job is already over.
        self.stop_waiting = asyncio.Event()
        #: Set by Ctrl-C when the job is already over, and when everything must end at once.
        self.interrupted = asyncio.Event()
        self._on_deadline = on_deadline
        self._stop_signals: set[int] = set()
        self._plan = run.plan
        self._journal = journal
        framework = frameworks.load(run.plan.settings.framework)
        self._warning_signal = run.plan.settings.warning_signal if run.batch else None
        self.peers = Peers()
        self._queue: collections.deque[ev.Event] = collections.deque()
        self._dispatching = False
        self._forwarded_to = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_set_for: float | None = None
        self._signals = SignalReceiver(link, signals, self._on_signal, self._on_orphaned)
        self.processes = Processes()
        self.processes.before_reaping.append(self._signals.take)
        self.units = UnitManager(run, framework, journal, self.processes, self)
        self.collector = EvidenceCollector(self.units, framework)
        self._preflights = Preflights(run, self.units.launcher, self.processes, journal)
        self.lifecycle = Lifecycle(run.plan)
        # These two are imported only where they are needed, which keeps the usual start quick.
        self.cluster: Cluster | None = None
        self._scheduler: Scheduler | None = None
        if run.plan.rendezvous:
            from .nodes import cluster

            self.cluster = cluster.Cluster(run, run.plan.rendezvous, self, self.lifecycle, journal, link)
        if "SLURM_JOB_ID" in os.environ:
            from . import scheduler

            self._scheduler = scheduler.Scheduler(run, self.processes, journal, self._on_signal, self.post)

    def begin(self) -> None:
        self._signals.take()
        self.post(ev.Begin())
        self._preflights.start_warning_checks()
        if self.cluster and not self.ending.done():
            self.cluster.start()
            self.units.warm_up()

    def stop(self, signum: int, by_command: bool = False) -> None:
        if self.ending.done() and signum == signal.SIGINT:
            self.interrupted.set()
        if self.ending.done() and (signum == signal.SIGINT or signum not in self._stop_signals):
            self.stop_waiting.set()
        self._stop_signals.add(signum)
        self.post(ev.StopRequested(signum, by_command, preempted=signum == self._warning_signal and not by_command))

    def abort(self) -> None:
        self.stop_waiting.set()
        self.interrupted.set()
        self.post(ev.Aborted())

    def forward(self, signum: int, only_if_caught: bool) -> int:
        self._forwarded_to = 0
        self.post(ev.ForwardRequested(signum, only_if_caught))
        takers = self._forwarded_to
        self._journal.record(j.SignalForwarded(signum, takers) if takers else j.SignalUnwanted(signum))
        return takers

    def own_processes(self) -> list[dict[str, Any]]:
        """As `status` lists those of this node."""
        live = self.units.live_details()
        return [each | live.get((each["role"], each["index"]), {}) for each in self._journal.job.status()["processes"]]

    def post(self, event: ev.Event) -> None:
        self._queue.append(event)
        if self._dispatching:
            return
        self._dispatching = True
        try:
            while self._queue:
                for action in self.lifecycle.step(self._queue.popleft(), time.monotonic()):
                    self._carry_out(action)
                if self.cluster and not self._queue:
                    self.cluster.report()
            self._set_timer()
        except Exception as error:
            # An action left half done could leave the job waiting for ever.
            if not self.ending.done():
                self.ending.set_exception(error)
        finally:
            self._dispatching = False

    def _carry_out(self, action: act.Action) -> None:
        match action:
            case act.OpenAttempt(attempt):
                self._open_attempt(attempt)
            case act.Spawn(unit, attempt):
                self.units.spawn(unit, attempt)
            case act.Terminate(unit, signum):
                self.units.terminate(unit, signum)
            case act.Linger(unit):
                self.units.linger(unit)
            case act.Kill(unit):
                self.units.kill(unit)
            case act.KillProcess(process, reason):
                self.units.kill_process(process, reason)
            case act.Forward(unit, signum, only_if_caught):
                self._forwarded_to += self.units.forward(unit, signum, only_if_caught)
            case act.Abandon(unit):
                self.units.abandon(unit)
            case act.Examine(suspect):
                self.units.probes.end_attempt(self.lifecycle.may_restart)
                self.units.probes.dead_peers.start()
                self.collector.examine(suspect, done=lambda explained: self.post(ev.Examined(explained)))
            case act.Judge():
                self._queue.appendleft(ev.Judged(self.collector.judge(action)))
            case act.PrepareStop():
                self.collector.close()
                self.units.probes.end_attempt(self.lifecycle.may_restart)
            case act.Announce(record, unit):
                self._journal.record(replace(record, process=self.units.members[unit].identity) if unit else record)
            case act.Finish(ending):
                self._preflights.cancel()
                self.units.probes.end_job()
                self.units.starter.close()
                self.ending.set_result(ending)

    def _open_attempt(self, attempt: int) -> None:
        def answer(refusal: str | None) -> ev.Event:
            if refusal:
                return ev.AttemptRefused(Verdict(Culprit(host=host_name(), cause=Cause.PREFLIGHT, message=refusal)))
            if self.lifecycle.state is State.OPENING:
                self._journal.record(j.AttemptStarted(attempt=attempt, ports=dict(self.units.launcher.ports)))
            return ev.AttemptOpened()

        refusal = self.units.begin_attempt(attempt, self.cluster.agreed if self.cluster else None)
        if (checks := self._plan.settings.preflight) and not refusal:
            self._preflights.begin(checks, attempt, lambda problem: self.post(answer(problem)))
        else:
            self._queue.appendleft(answer(refusal))

    def _set_timer(self) -> None:
        deadline = self.lifecycle.deadline
        if deadline == self._timer_set_for:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_set_for = deadline
        self._on_deadline(deadline)
        if deadline is not None:
            # The loop counts in whole milliseconds, and must not wake us just before the deadline.
            self._timer = self._loop.call_later(deadline - time.monotonic() + 0.002, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_set_for = None
        # What has already exited must not be taken for overdue.
        self.processes.reap()
        self.post(ev.TimePassed())

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGCHLD:
            self.processes.reap()
        elif signum in self._plan.stop_signals or signum == self._warning_signal:
            self.stop(signum)
            if self._scheduler and signum == signal.SIGTERM:
                self._scheduler.on_sigterm()
        elif signum in FORWARDED:
            self.forward(signum, only_if_caught=True)
        elif signum == signal.SIGWINCH:
            self.units.follow_screen_size()

    def _on_orphaned(self) -> None:
        if not self.ending.done():
            self._journal.record(j.GuardianLost())
        self.abort()
