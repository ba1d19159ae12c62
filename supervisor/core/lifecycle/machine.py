"""The life of a job: events in, actions out.

    OPENING -> STARTING -> RUNNING -> CLEARING -> JUDGING -> WAITING -> OPENING ...
                                                          -> CLOSING -> FINISHED

CLEARING takes the group down and CLOSING the sinks, both one stage at a time, last stage first.
Every way out passes through them, which is what keeps the stop order. Each event first changes
what is known; `_advance` then does whatever that has made possible.
"""

import enum
import signal

from ...plan.model import Kind, OnFailure, Plan
from ..records import actions as act
from ..records import events as ev
from ..records import journal as j
from ..records.identity import UnitId
from ..records.orders import Failure, RestartDecision, Stop
from ..records.outcome import COMPLETED, Cause, Culprit, Ending, Outcome, Verdict, failed, shell_code, stopped
from . import restart
from .stopper import Stopper
from .turn import UNNAMED, Turn
from .units import Phase, Unit, Units

#: A signal sent to every process at once can fell a rank before it reaches us. So a failure that
#: looks like one is held open this long, and a stop that comes this soon after any failure wins.
STOP_RACE_WINDOW = 0.5
_STOP_SIGNAL_CODES = {128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP, 128 + signal.SIGUSR1}
STUCK = Culprit(cause=Cause.UNKNOWN, message="a process is stuck in the kernel, so the group cannot be started again")


class State(enum.Enum):
    NEW = enum.auto()
    OPENING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    CLEARING = enum.auto()
    JUDGING = enum.auto()
    WAITING = enum.auto()
    CLOSING = enum.auto()
    FINISHED = enum.auto()


class Lifecycle:
    def __init__(self, plan: Plan) -> None:
        self.state = State.NEW
        #: The number of the latest attempt, from 0.
        self.attempt = 0
        self._plan = plan
        self._counts = plan.counts()
        self._sink_stages = range(sum(not stage[0].in_group for stage in plan.stages))
        self._group_stages = range(len(self._sink_stages), len(plan.stages))
        self._units = Units(plan.roles)
        self._budget = restart.RestartBudget(plan.settings)
        self._turn = Turn()
        self._stopper = Stopper(plan, self._units, self._turn, self._forget)
        self._wake_at: float | None = None

        self._stages_started = 0
        self._not_ready: set[UnitId] = set()
        self._sinks_started: set[UnitId] = set()
        #: Sinks that failed the group. The next attempt starts them anew.
        self._failed_sinks: set[UnitId] = set()
        self._ranks_left = 0
        self._a_rank_completed = False
        self._opened_at = 0.0
        self._progressed = False
        self._stage_stopping: int | None = None

        self._failure: Failure | None = None
        self._next_attempt = 0
        self._ending: Ending | None = None
        self._stop: Stop | None = None
        self._interrupts = 0
        self._stuck = False

    @property
    def deadline(self) -> float | None:
        """When to send TimePassed, if nothing else happens first."""
        return min((at for at in (self._wake_at, self._units.next_deadline()) if at is not None), default=None)

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    @property
    def may_restart(self) -> bool:
        """While the group is being stopped: whether another attempt is likely to follow."""
        return self._ending is None and (self._failure is None or self._budget.used < self._plan.settings.max_restarts)

    @property
    def _now(self) -> float:
        return self._turn.now

    def step(self, event: ev.Event, now: float) -> list[act.Action]:
        self._turn.begin(now)
        if self.state is not State.FINISHED:
            self._take(event)
            while self._advance():
                pass
        return self._turn.actions

    def _take(self, event: ev.Event) -> None:
        match event:
            case ev.Begin() if self.state is State.NEW:
                self._open_attempt()
            case ev.AttemptOpened() if self.state is State.OPENING:
                self.state = State.STARTING
                self._opened_at, self._progressed, self._a_rank_completed = self._now, False, False
                self._ranks_left = sum(self._counts[role.name] for role in self._plan.roles if role.kind is Kind.RANK)
            case ev.AttemptRefused(verdict) if self.state is State.OPENING:
                self._turn.announce(j.AttemptFailed(attempt=self.attempt, verdict=verdict))
                self._end(failed(verdict))
            case ev.BecameReady(unit_id) if unit := self._units.get(unit_id):
                self._on_ready(unit)
            case ev.Exited(unit_id, status) if unit := self._units.get(unit_id):
                self._on_exit(unit, status)
            case ev.Emptied(unit_id) if unit := self._units.get(unit_id):
                self._on_empty(unit)
            case ev.Faulted(unit_id, is_exiting) if unit := self._units.get(unit_id):
                unit.awaits_exit_code |= is_exiting and not unit.will_restart
                self._on_failure(unit)
            case ev.Progressed():
                self._progressed = True
            case ev.WindingDown(unit_id) if unit := self._units.get(unit_id):
                unit.winding_down = True
            case ev.Examined(explained) if self._failure:
                self._failure.examined, self._failure.explained = True, explained
            case ev.Judged(verdict) if self.state is State.JUDGING:
                self._on_verdict(verdict)
            case ev.StopRequested():
                self._on_stop(event)
            case ev.HostDeadline(at):
                self._stopper.finish_by(at)
            case ev.RestartRequested():
                self._on_restart_request()
            case ev.Aborted():
                self._stopper.hurried, self._wake_at = True, None
                self._end(self._ending or stopped(signal.SIGKILL))
                for unit in self._units.of(self._plan.roles):
                    self._stopper.kill(unit)
            case ev.TimePassed():
                if self._wake_at is not None and self._wake_at <= self._now:
                    self._wake_at = None
                for unit in self._units.overdue(self._now):
                    self._on_deadline(unit)

    def _advance(self) -> bool:
        """Take one step that the facts allow; say whether another may follow."""
        match self.state:
            case State.STARTING if self._started_stages_are_ready() and self._may_start(self._stages_started):
                self._start_next_stage()
            case State.RUNNING if self._ranks_left == 0:
                self._end(COMPLETED)
            case State.CLEARING if not self._has_seen_enough():
                return False
            case State.CLEARING if self._cleared(self._group_stages) and self._failed_sinks_cleared():
                return self._after_clearing()
            case State.WAITING if self._ending:
                self.state, self._wake_at = State.CLOSING, None
            case State.WAITING if self._stuck:
                self._ending = failed(Verdict(STUCK))
            case State.WAITING if self._wake_at is None:
                self._open_attempt()
            case State.CLOSING if self._ending and self._cleared(self._sink_stages):
                self.state = State.FINISHED
                self._turn.do(act.Finish(self._ending))
            case _:
                return False
        return True

    def _after_clearing(self) -> bool:
        if self._failure is None or self._failure.suspect is None:
            self.state, self._wake_at = State.WAITING, None
        elif self._wake_at is None:
            self.state = State.JUDGING
            self._turn.do(act.Judge(self._failure.suspect, self._failure.timed_out))
        return self.state is not State.CLEARING

    # What a node of several has to ask the others

    def _may_start(self, stage: int) -> bool:
        return True

    def _may_stop(self, stage: int) -> bool:
        return True

    def _has_seen_enough(self) -> bool:
        return self._failure is None or self._failure.examined or self._ending is not None

    def _is_clean_finish(self) -> bool:
        return self._ending is not None and self._ending.outcome is Outcome.COMPLETED and not self._stop

    def _is_last_hope(self) -> bool:
        """Of a rank that fails: no other has finished, or still can."""
        return self._ranks_left == 1 and not self._a_rank_completed

    # Starting

    def _open_attempt(self) -> None:
        self.state, self.attempt = State.OPENING, self._next_attempt
        self._next_attempt += 1
        self._stages_started = 0
        self._turn.do(act.OpenAttempt(self.attempt))

    def _started_stages_are_ready(self) -> bool:
        started = {role.name for stage in self._plan.stages[: self._stages_started] for role in stage}
        return not any(unit_id.role in started for unit_id in self._not_ready)

    def _start_next_stage(self) -> None:
        if self._stages_started == len(self._plan.stages):
            self.state = State.RUNNING
            self._turn.announce(j.GroupReady(attempt=self.attempt))
            return
        for role in self._plan.stages[self._stages_started]:
            for position in range(self._counts[role.name]):
                unit = Unit(UnitId(role.name, position), role, self._now)
                if unit.id in self._sinks_started:
                    continue
                if not role.in_group:
                    self._sinks_started.add(unit.id)
                self._units.add(unit)
                self._spawn(unit)
        self._stages_started += 1

    def _spawn(self, unit: Unit) -> None:
        ready = unit.role.ready
        unit.started_at, unit.exited, unit.will_restart, unit.awaits_exit_code = self._now, False, False, False
        self._units.move(unit, Phase.STARTING, self._now + ready.timeout if ready else None)
        self._not_ready.add(unit.id)
        self._turn.do(act.Spawn(unit.id, self.attempt))

    def _on_ready(self, unit: Unit) -> None:
        if unit.phase is Phase.STARTING and not unit.exited:
            self._units.move(unit, Phase.RUNNING)
            self._not_ready.discard(unit.id)
            unit.was_ready = True

    # Exits and failures

    def _on_exit(self, unit: Unit, status: int) -> None:
        unit.exited = True
        is_rank = unit.role.kind is Kind.RANK
        if status == 0 and (unit.phase is Phase.RUNNING or (is_rank and unit.phase is Phase.STARTING)):
            self._units.move(unit, Phase.RUNNING)
            self._not_ready.discard(unit.id)
            self._ranks_left -= is_rank
            self._a_rank_completed |= is_rank
            return
        code = shell_code(status)
        may_reconsider = (
            unit.will_restart and unit.awaits_exit_code and unit.phase is Phase.STOPPING and self._still_needed(unit)
        )
        if may_reconsider and code in self._plan.settings.fatal_exit_codes:
            unit.will_restart = False
            self._units.move(unit, Phase.RUNNING)
        self._on_failure(unit, code=code)

    def _on_failure(self, unit: Unit, code: int | None = None, timed_out: bool = False) -> None:
        if unit.phase not in (Phase.STARTING, Phase.RUNNING):
            return
        policy = unit.role.on_failure
        if policy is OnFailure.RESTART_SELF and not unit.was_ready:
            # What never worked is misconfigured, and the job must not go on without it.
            policy = OnFailure.RESTART_GROUP
        is_rank = unit.role.kind is Kind.RANK
        if policy is OnFailure.IGNORE and is_rank and self._is_last_hope():
            # A job in which no rank finished has not completed.
            policy = OnFailure.RESTART_GROUP
        going_down = self._ending is not None or (unit.role.in_group and self.state is State.CLEARING)
        fatal = code in self._plan.settings.fatal_exit_codes

        if policy is OnFailure.RESTART_SELF and self._still_needed(unit) and self._may_restart_alone(unit, fatal):
            self._stopper.terminate(unit)
            unit.will_restart = True
            self._not_ready.add(unit.id)
        elif going_down:
            # Its leftovers wait for their stage, which keeps the stop order.
            self._units.move(unit, Phase.RUNNING)
            self._not_ready.discard(unit.id)
        elif policy is OnFailure.IGNORE or (policy is OnFailure.RESTART_SELF and not is_rank):
            self._turn.announce(j.ProcessGivenUp(UNNAMED, policy=policy.value), unit.id)
            self._ranks_left -= is_rank
            self._stopper.terminate(unit)
            self._not_ready.discard(unit.id)
        else:
            self._fail_group(unit, code, timed_out)

    def _still_needed(self, unit: Unit) -> bool:
        """A sink is needed until the closing stages, and a member of the group while the group runs."""
        if unit.role.in_group:
            return self.state in (State.STARTING, State.RUNNING)
        return self.state is not State.CLOSING and not self._stopper.hurried

    def _may_restart_alone(self, unit: Unit, fatal: bool) -> bool:
        if self._now - unit.started_at >= restart.STABLE_LIFE:
            unit.restarts = 0
        return unit.restarts < restart.SELF_RESTARTS and not fatal

    def _fail_group(self, unit: Unit, code: int | None, timed_out: bool) -> None:
        self._units.move(unit, Phase.RUNNING)
        if not unit.role.in_group:
            self._failed_sinks.add(unit.id)
        if self._failure is None:
            self._failure = Failure(unit.id, self._now, timed_out, may_be_a_stop=code in _STOP_SIGNAL_CODES)
            self._turn.announce(j.FailureNoticed(UNNAMED, attempt=self.attempt), unit.id)
            self._turn.do(act.Examine(unit.id))
            self._clear_group()
            self._wake_at = self._now + STOP_RACE_WINDOW if self._failure.may_be_a_stop else None
        if unit.role.on_failure is OnFailure.STOP_JOB:
            self._failure.final = f"{unit.role.name} has on_failure = stop-job"

    def _on_empty(self, unit: Unit) -> None:
        if not (unit.will_restart and self._still_needed(unit)):
            self._forget(unit)
            return
        unit.restarts += 1
        delay = restart.backoff(unit.restarts, self._plan.settings.max_backoff)
        self._turn.announce(j.ProcessRestarting(UNNAMED, delay=delay), unit.id)
        self._units.move(unit, Phase.BACKING_OFF, self._now + delay)

    def _forget(self, unit: Unit) -> None:
        self._units.remove(unit)
        self._not_ready.discard(unit.id)
        if unit.id in self._failed_sinks:
            self._failed_sinks.remove(unit.id)
            self._sinks_started.remove(unit.id)

    def _on_deadline(self, unit: Unit) -> None:
        match unit.phase:
            case Phase.STARTING:
                self._turn.announce(j.ProcessNotReady(UNNAMED), unit.id)
                self._on_failure(unit, timed_out=True)
            case Phase.LINGERING:
                self._stopper.terminate(unit)
            case Phase.STOPPING:
                self._stopper.kill(unit)
            case Phase.KILLED:
                self._turn.do(act.Abandon(unit.id))
                self._stuck = True
                if unit.will_restart and unit.role.kind is Kind.RANK and self._still_needed(unit):
                    self._fail_group(unit, None, timed_out=False)
                self._forget(unit)
            case Phase.BACKING_OFF if self._still_needed(unit):
                self._spawn(unit)
            case Phase.BACKING_OFF:
                self._forget(unit)

    def _on_verdict(self, verdict: Verdict) -> None:
        assert self._failure is not None
        failure, self._failure = self._failure, None
        self.state = State.WAITING
        decision = self._budget.decide(
            self.attempt,
            verdict,
            final=failure.final,
            stuck=self._stuck,
            ending=self._ending is not None,
            life=failure.at - self._opened_at,
            progressed=self._progressed,
        )
        self._announce_decision(decision)
        self._next_attempt -= decision.excused
        self._wake_at = self._now + decision.delay if decision.delay else None
        if decision.refusal:
            # The job was over before any stop that came meanwhile.
            self._ending = failed(verdict)

    def _announce_decision(self, decision: RestartDecision) -> None:
        if decision.excused:
            kind = j.AttemptRepeated if decision.verdict.warm_start_differed else j.PortLost
            self._turn.announce(kind(decision.attempt))
            return
        self._turn.announce(
            j.AttemptFailed(attempt=decision.attempt, verdict=decision.verdict, refusal=decision.refusal)
        )
        if decision.restart:
            self._turn.announce(j.RestartPlanned(delay=decision.delay, restart=decision.restart))

    # Requests

    def _on_stop(self, request: ev.StopRequested) -> None:
        self._interrupts += request.signal == signal.SIGINT
        if self._stop is None:
            self._begin_stop(Stop(request.signal, request.by_command, request.preempted))
        elif request.signal == signal.SIGINT and self._interrupts > 1:
            self._stopper.hurry()

    def _begin_stop(self, stop: Stop) -> None:
        self._stop = stop
        # The scheduler's warning is for us. Most scripts would die of it on the spot.
        self._stopper.rank_signal = signal.SIGTERM if stop.preempted else stop.signal
        self._turn.announce(j.StopRequested(signal=stop.signal, by_command=stop.by_command, preempted=stop.preempted))
        if self._failure and self.state is State.CLEARING and self._now - self._failure.at <= STOP_RACE_WINDOW:
            self._failure = None
        self._wake_at = None
        self._end(self._ending or stopped(stop.signal, stop.by_command, stop.preempted))
        for unit in self._units.of(self._plan.roles):
            if unit.phase is Phase.LINGERING:
                self._stopper.terminate(unit)

    def _on_restart_request(self) -> None:
        if self.state in (State.STARTING, State.RUNNING):
            self._turn.announce(j.RestartRequested())
            self._clear_group()
        elif self.state is State.WAITING:
            self._wake_at = None

    # Stopping

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        if self.state in (State.NEW, State.OPENING, State.STARTING, State.RUNNING):
            self._clear_group()

    def _clear_group(self) -> None:
        if self.state is not State.CLEARING:
            self.state, self._stage_stopping = State.CLEARING, None

    def _cleared(self, stages: range) -> bool:
        """Stop the last of these stages that still has a unit; say whether none has."""
        for index in reversed(stages):
            stage = self._plan.stages[index]
            if self._stage_stopping != index and self._units.any_of(stage) and self._may_stop(index):
                self._stage_stopping = index
                self._stopper.stop_stage(stage, self._is_clean_finish())
            if self._units.any_of(stage):
                return False
        return True

    def _failed_sinks_cleared(self) -> bool:
        for unit in filter(None, map(self._units.get, sorted(self._failed_sinks))):
            self._stopper.terminate(unit)
        return not self._failed_sinks
