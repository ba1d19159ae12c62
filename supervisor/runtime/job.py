"""Feeds events to the core one at a time, and has the parts of the runtime carry out its actions."""

import asyncio
import signal
import time
from typing import TYPE_CHECKING

from msgspec import UNSET, Struct
from msgspec.structs import replace

from ..core.lifecycle.machine import Lifecycle
from ..core.lifecycle.table import State
from ..core.records import actions as act
from ..core.records import events as ev
from ..core.records import journal as j
from ..core.records.outcome import Cause, Culprit, Ending, Verdict
from ..system.linux import host_name
from .diagnosis.collector import EvidenceCollector
from .errors import guarded
from .event_queue import EventQueue
from .journal import Journal
from .output.routing import Router
from .peers import Peers
from .probe.dispatch import ProbeDispatcher
from .processes.children import Processes
from .startup.run import Run
from .state.holder import StateHolder
from .state.last_write import LastWrite
from .units.launching import Launcher
from .units.manager import UnitManager
from .units.preflight import Preflights
from .warm.starter import Starter

if TYPE_CHECKING:
    from .nodes.cluster import Cluster
    from .notices.notifier import Notifier


class Parts(Struct, frozen=True, kw_only=True):
    """`supervisor.py` builds these. None of them knows the Job: they report by posting to `events`."""

    run: Run
    journal: Journal
    events: EventQueue
    lifecycle: Lifecycle
    processes: Processes
    peers: Peers
    router: Router
    starter: Starter
    state: StateHolder
    last_write: LastWrite
    probes: ProbeDispatcher
    launcher: Launcher
    units: UnitManager
    preflights: Preflights
    collector: EvidenceCollector
    #: None for a job on one node.
    cluster: "Cluster | None"
    #: None without `--on-event`.
    notifier: "Notifier | None"


class Job:
    def __init__(self, parts: Parts) -> None:
        self._loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[Ending] = self._loop.create_future()
        #: Set once the job is over and the user wants no more waiting for consoles or for other nodes.
        self.stop_waiting = asyncio.Event()
        #: Set once the job is over and the user wants no `on_finish` either.
        self.interrupted = asyncio.Event()
        self.was_aborted = False
        self._parts = parts
        self._stop_signals: set[int] = set()
        self._is_handling = False
        self._forwarded_to = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_set_for: float | None = None
        parts.events.on_post = self._handle_events

    def begin(self) -> None:
        parts = self._parts
        parts.events.post(ev.Begin())
        parts.preflights.start_warning_checks()
        if parts.cluster and not self.ending.done():
            parts.cluster.start()
            parts.units.start_templates()

    def forward(self, signum: int, only_if_caught: bool) -> int:
        """Ask the core to pass a signal on to the ranks. Returns how many got it."""
        self._forwarded_to = 0
        self._parts.events.post(ev.ForwardRequested(signum, only_if_caught))
        ranks = self._forwarded_to
        self._parts.journal.record(j.SignalForwarded(signum, ranks) if ranks else j.SignalUnwanted(signum))
        return ranks

    def _handle_events(self) -> None:
        if self._is_handling:
            return
        parts, self._is_handling = self._parts, True
        try:
            while parts.events:
                for action in parts.lifecycle.step(self._take_event(), time.monotonic()):
                    self._carry_out(action)
                if parts.cluster and not parts.events:
                    parts.cluster.report()
            self._set_timer()
        except Exception as error:
            # An action that is left half done could make the job wait for ever, so the supervisor ends.
            if not self.ending.done():
                self.ending.set_exception(error)
        finally:
            self._is_handling = False

    def _take_event(self) -> ev.Event:
        """A request to stop also matters after the core has finished, while the supervisor is still closing."""
        match event := self._parts.events.take():
            case ev.StopRequested(signum, by_command):
                if self.ending.done() and signum == signal.SIGINT:
                    self.interrupted.set()
                if self.ending.done() and (signum == signal.SIGINT or signum not in self._stop_signals):
                    self.stop_waiting.set()
                self._stop_signals.add(signum)
                return replace(event, preempted=signum == self._parts.run.host.warning_signal and not by_command)
            case ev.Aborted():
                self.was_aborted = True
                self.stop_waiting.set()
                self.interrupted.set()
        return event

    def _carry_out(self, action: act.Action) -> None:
        parts, units = self._parts, self._parts.units
        match action:
            case act.OpenAttempt(attempt):
                self._open_attempt(attempt)
            case act.Spawn(unit, attempt):
                units.spawn(unit, attempt)
            case act.PrepareStop():
                parts.collector.close()
                self._end_attempt(has_failed=False)
            case act.Terminate(unit, signum):
                units.terminate(unit, signum)
            case act.Linger(unit):
                units.linger(unit)
            case act.Kill(unit):
                units.kill(unit)
            case act.Abandon(unit):
                units.abandon(unit)
            # The core waits for no answer to the next two, so an error in them need not end the job.
            case act.KillProcess(process, reason):
                with guarded():
                    units.kill_process(process, reason)
            case act.Forward(unit, signum, only_if_caught):
                with guarded():
                    self._forwarded_to += units.forward(unit, signum, only_if_caught)
            case act.Examine(suspect):
                self._end_attempt(has_failed=True)
                parts.probes.dead_peers.start(has_failed=True)
                parts.collector.examine(suspect, done=lambda explained: parts.events.post(ev.Examined(explained)))
            case act.Judge():
                parts.events.put_first(ev.Judged(parts.collector.judge(action)))
            case act.Announce(record, unit):
                parts.journal.record(replace(record, process=units.members[unit].identity) if unit else record)
            case act.Finish(ending):
                parts.preflights.cancel()
                parts.probes.end_job()
                parts.starter.close()
                self.ending.set_result(ending)

    def _end_attempt(self, has_failed: bool) -> None:
        parts, may_restart = self._parts, self._parts.lifecycle.may_restart
        parts.probes.end_attempt(may_restart)
        with guarded():
            parts.state.on_stop(has_failed, may_restart)
            if not may_restart:
                parts.last_write.on_last_stop(max(role.grace for role in parts.run.plan.roles if role.in_group))

    def _open_attempt(self, attempt: int) -> None:
        parts = self._parts

        def answer(refusal: str | None) -> ev.Event:
            if refusal:
                return ev.AttemptRefused(Verdict(Culprit(host=host_name(), cause=Cause.PREFLIGHT, message=refusal)))
            if parts.lifecycle.state is State.OPENING:
                warnings = parts.journal.job.warnings.lasting() or UNSET
                parts.journal.record(j.AttemptStarted(attempt, dict(parts.launcher.ports), warnings))
            return ev.AttemptOpened()

        refusal = parts.units.begin_attempt(attempt, parts.cluster.agreed if parts.cluster else None)
        with guarded():
            lifecycle, placement = parts.lifecycle, parts.launcher.layout.placement
            parts.state.begin_attempt(
                placement, lifecycle.position.round, lifecycle.decision, not lifecycle.restarts_are_left
            )
        if (checks := parts.run.plan.settings.preflight) and not refusal:
            parts.preflights.begin(checks, attempt, lambda problem: parts.events.post(answer(problem)))
        else:
            parts.events.put_first(answer(refusal))

    def _set_timer(self) -> None:
        deadline = self._parts.lifecycle.deadline
        if deadline == self._timer_set_for:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_set_for = deadline
        with guarded():
            self._parts.run.host.on_deadline(deadline)
        if deadline is not None:
            # The loop counts in whole milliseconds, and must not wake us just before the deadline.
            self._timer = self._loop.call_later(deadline - time.monotonic() + 0.002, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_set_for = None
        # Reap first, so that processes that have exited do not time out.
        self._parts.processes.reap()
        self._parts.events.post(ev.TimePassed())
