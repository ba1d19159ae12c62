"""The life of a job: events in, actions out.

    OPENING -> STARTING -> RUNNING -> CLEARING -> JUDGING -> WAITING -> OPENING ...
                                                          -> CLOSING -> FINISHED

CLEARING takes the group down and CLOSING the sinks, both one stage at a time, last stage first.
Every way out passes through them, which is what keeps the stop order. Each event first changes
what is known; `_advance` then does whatever that has made possible.
"""

import enum
import signal

from msgspec import Struct

from ..plan.model import Kind, OnFailure, Plan, Role
from . import actions as act
from . import events as ev
from . import restart
from .events import UnitId
from .outcome import COMPLETED, Cause, Culprit, Ending, Outcome, Verdict, failed, shell_code, stopped
from .units import Phase, Unit, Units

#: A signal sent to every process at once can fell a rank before it reaches us. So a failure that
#: looks like one is held open this long, and a stop that comes this soon after any failure wins.
ECHO = 0.5
#: What the stages after the ranks get once the user has pressed Ctrl-C twice.
HURRIED_GRACE = 3.0
_ECHO_CODES = {128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP}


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


class _Failure(Struct):
    suspect: UnitId
    at: float
    timed_out: bool
    #: No restart may follow, for this reason.
    final: str | None = None
    examined: bool = False


class Lifecycle:
    def __init__(self, plan: Plan) -> None:
        self.state = State.NEW
        #: The number of the latest attempt, from 0.
        self.attempt = 0
        self._plan = plan
        self._group_stages = [stage for stage in plan.stages if stage[0].in_group]
        self._sink_stages = [stage for stage in plan.stages if not stage[0].in_group]
        self._units = Units(plan.roles)
        self._budget = restart.RestartBudget(plan.settings)
        self._now = 0.0
        self._actions: list[act.Action] = []
        self._wake_at: float | None = None

        self._stages_started = 0
        self._not_ready: set[UnitId] = set()
        self._sinks_started: set[UnitId] = set()
        #: Sinks that failed the group. The next attempt starts them anew.
        self._fallen_sinks: set[UnitId] = set()
        self._ranks_left = 0
        self._a_rank_completed = False
        self._opened_at = 0.0
        self._progressed = False
        self._stage_stopping: tuple[Role, ...] | None = None

        self._failure: _Failure | None = None
        self._next_attempt = 0
        self._ending: Ending | None = None
        self._stop: ev.StopRequested | None = None
        self._interrupts = 0
        self._hurried = False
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

    def step(self, event: ev.Event, now: float) -> list[act.Action]:
        self._now, self._actions = now, []
        if self.state is not State.FINISHED:
            self._take(event)
            while self._advance():
                pass
        return self._actions

    def _take(self, event: ev.Event) -> None:
        match event:
            case ev.Begin() if self.state is State.NEW:
                self._open_attempt()
            case ev.AttemptOpened() if self.state is State.OPENING:
                self.state = State.STARTING
                self._opened_at, self._progressed, self._a_rank_completed = self._now, False, False
                self._ranks_left = sum(role.count for role in self._plan.roles if role.kind is Kind.RANK)
            case ev.AttemptRefused(verdict) if self.state is State.OPENING:
                self._announce("attempt_failed", attempt=self.attempt, verdict=verdict)
                self._end(failed(verdict))
            case ev.BecameReady(unit_id) if unit := self._units.get(unit_id):
                self._on_ready(unit)
            case ev.Exited(unit_id, status) if unit := self._units.get(unit_id):
                self._on_exit(unit, status)
            case ev.Emptied(unit_id) if unit := self._units.get(unit_id):
                self._on_empty(unit)
            case ev.Faulted(unit_id) if unit := self._units.get(unit_id):
                self._on_failure(unit)
            case ev.Progressed():
                self._progressed = True
            case ev.WindingDown(unit_id) if unit := self._units.get(unit_id):
                unit.winding_down = True
            case ev.Examined() if self._failure:
                self._failure.examined = True
            case ev.Judged(verdict) if self.state is State.JUDGING:
                self._on_verdict(verdict)
            case ev.StopRequested():
                self._on_stop(event)
            case ev.RestartRequested():
                self._on_restart_request()
            case ev.Aborted():
                self._hurried, self._wake_at = True, None
                self._end(self._ending or stopped(signal.SIGKILL))
                for unit in self._units.of(self._plan.roles):
                    self._kill(unit)
            case ev.TimePassed():
                if self._wake_at is not None and self._wake_at <= self._now:
                    self._wake_at = None
                for unit in self._units.overdue(self._now):
                    self._on_deadline(unit)

    def _advance(self) -> bool:
        """Take one step that the facts allow; say whether another may follow."""
        match self.state:
            case State.STARTING if self._started_stages_are_ready():
                self._start_next_stage()
            case State.RUNNING if self._ranks_left == 0:
                self._end(COMPLETED)
            case State.CLEARING if self._failure and not (self._failure.examined or self._ending):
                return False
            case State.CLEARING if self._cleared(self._group_stages) and self._fallen_sinks_cleared():
                if self._failure is None:
                    self.state, self._wake_at = State.WAITING, None
                elif self._wake_at is None:
                    self.state = State.JUDGING
                    self._actions.append(act.Judge(self._failure.suspect, self._failure.timed_out))
                else:
                    return False
            case State.WAITING if self._ending:
                self.state, self._wake_at = State.CLOSING, None
            case State.WAITING if self._stuck:
                message = "a process is stuck in the kernel, so the group cannot be started again"
                self._ending = failed(Verdict(Culprit(cause=Cause.UNKNOWN, message=message)))
            case State.WAITING if self._wake_at is None:
                self._open_attempt()
            case State.CLOSING if self._ending and self._cleared(self._sink_stages):
                self.state = State.FINISHED
                self._actions.append(act.Finish(self._ending))
            case _:
                return False
        return True

    # Starting

    def _open_attempt(self) -> None:
        self.state, self.attempt = State.OPENING, self._next_attempt
        self._next_attempt += 1
        self._stages_started = 0
        self._actions.append(act.OpenAttempt(self.attempt))

    def _started_stages_are_ready(self) -> bool:
        started = {role.name for stage in self._plan.stages[: self._stages_started] for role in stage}
        return not any(unit_id.role in started for unit_id in self._not_ready)

    def _start_next_stage(self) -> None:
        if self._stages_started == len(self._plan.stages):
            self.state = State.RUNNING
            self._announce("group_ready", attempt=self.attempt)
            return
        for role in self._plan.stages[self._stages_started]:
            for position in range(role.count):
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
        unit.started_at, unit.exited, unit.returning = self._now, False, False
        self._units.move(unit, Phase.STARTING, self._now + ready.timeout if ready else None)
        self._not_ready.add(unit.id)
        self._actions.append(act.Spawn(unit.id, self.attempt))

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
        else:
            self._on_failure(unit, code=shell_code(status))

    def _on_failure(self, unit: Unit, code: int | None = None, timed_out: bool = False) -> None:
        if unit.phase not in (Phase.STARTING, Phase.RUNNING):
            return
        policy = unit.role.on_failure
        if policy is OnFailure.RESTART_SELF and not unit.was_ready:
            # What never worked is misconfigured, and the job must not go on without it.
            policy = OnFailure.RESTART_GROUP
        is_rank = unit.role.kind is Kind.RANK
        if policy is OnFailure.IGNORE and is_rank and self._ranks_left == 1 and not self._a_rank_completed:
            # A job in which no rank finished has not completed.
            policy = OnFailure.RESTART_GROUP
        going_down = self._ending is not None or (unit.role.in_group and self.state is State.CLEARING)
        fatal = code in self._plan.settings.fatal_exit_codes

        if policy is OnFailure.RESTART_SELF and self._still_needed(unit) and self._may_return(unit, fatal):
            self._terminate(unit)
            unit.returning = True
            self._not_ready.add(unit.id)
        elif going_down:
            # Its leftovers wait for their stage, which keeps the stop order.
            self._units.move(unit, Phase.RUNNING)
            self._not_ready.discard(unit.id)
        elif policy is OnFailure.IGNORE or (policy is OnFailure.RESTART_SELF and not is_rank):
            self._announce("process_given_up", unit.id, policy=policy.value)
            self._ranks_left -= is_rank
            self._terminate(unit)
            self._not_ready.discard(unit.id)
        else:
            self._fail_group(unit, code, timed_out)

    def _still_needed(self, unit: Unit) -> bool:
        """A sink is needed until the closing stages, and a member of the group while the group runs."""
        if unit.role.in_group:
            return self.state in (State.STARTING, State.RUNNING)
        return self.state is not State.CLOSING and not self._hurried

    def _may_return(self, unit: Unit, fatal: bool) -> bool:
        if self._now - unit.started_at >= restart.SETTLED:
            unit.restarts = 0
        return unit.restarts < restart.SELF_RESTARTS and not fatal

    def _fail_group(self, unit: Unit, code: int | None, timed_out: bool) -> None:
        self._units.move(unit, Phase.RUNNING)
        if not unit.role.in_group:
            self._fallen_sinks.add(unit.id)
        if self._failure is None:
            self._failure = _Failure(unit.id, self._now, timed_out)
            self._announce("failure_noticed", unit.id, attempt=self.attempt)
            self._actions.append(act.Examine(unit.id))
            self._clear_group()
            self._wake_at = self._now + ECHO if code in _ECHO_CODES else None
        if unit.role.on_failure is OnFailure.STOP_JOB:
            self._failure.final = f"{unit.role.name} has on_failure = stop-job"

    def _on_empty(self, unit: Unit) -> None:
        if not (unit.returning and self._still_needed(unit)):
            self._forget(unit)
            return
        unit.restarts += 1
        delay = restart.backoff(unit.restarts, self._plan.settings.max_backoff)
        self._announce("process_restarting", unit.id, delay=delay)
        self._units.move(unit, Phase.RESTING, self._now + delay)

    def _forget(self, unit: Unit) -> None:
        self._units.remove(unit)
        self._not_ready.discard(unit.id)
        if unit.id in self._fallen_sinks:
            self._fallen_sinks.remove(unit.id)
            self._sinks_started.remove(unit.id)

    def _on_deadline(self, unit: Unit) -> None:
        match unit.phase:
            case Phase.STARTING:
                self._announce("process_not_ready", unit.id)
                self._on_failure(unit, timed_out=True)
            case Phase.LINGERING:
                self._terminate(unit)
            case Phase.STOPPING:
                self._kill(unit)
            case Phase.KILLED:
                self._actions.append(act.Abandon(unit.id))
                self._stuck = True
                if unit.returning and unit.role.kind is Kind.RANK and self._still_needed(unit):
                    self._fail_group(unit, None, timed_out=False)
                self._forget(unit)
            case Phase.RESTING if self._still_needed(unit):
                self._spawn(unit)
            case Phase.RESTING:
                self._forget(unit)

    def _on_verdict(self, verdict: Verdict) -> None:
        assert self._failure is not None
        failure, self._failure = self._failure, None
        self.state = State.WAITING
        if not (self._ending or failure.final or self._stuck) and self._budget.excuses(verdict):
            self._next_attempt = self.attempt
            self._announce("port_lost", attempt=self.attempt)
            return
        stuck = "a process is stuck in the kernel" if self._stuck else None
        refusal = failure.final or self._budget.refusal(verdict) or stuck
        self._announce("attempt_failed", attempt=self.attempt, verdict=verdict, refusal=refusal)
        if refusal:
            # The job was over before any stop that came meanwhile.
            self._ending = failed(verdict)
        elif self._ending is None:
            delay = self._budget.spend(failure.at - self._opened_at, self._progressed)
            self._wake_at = self._now + delay if delay else None
            self._announce("restart_planned", delay=delay, restart=self._budget.used)

    # Requests

    def _on_stop(self, request: ev.StopRequested) -> None:
        self._interrupts += request.signal == signal.SIGINT
        if self._stop is not None:
            if request.signal == signal.SIGINT and self._interrupts > 1:
                self._hurry()
            return
        self._stop = request
        self._announce("stop_requested", signal=request.signal, by_command=request.by_command)
        if self._failure and self.state is State.CLEARING and self._now - self._failure.at <= ECHO:
            self._failure = None
        self._wake_at = None
        self._end(self._ending or stopped(request.signal, request.by_command))
        for unit in self._units.of(self._plan.roles):
            if unit.phase is Phase.LINGERING:
                self._terminate(unit)

    def _hurry(self) -> None:
        if not self._hurried:
            self._announce("stop_hurried")
        self._hurried = True
        soon = self._now + HURRIED_GRACE
        for unit in self._units.of(self._plan.roles):
            if unit.phase is not Phase.STOPPING:
                continue
            if unit.role.kind is Kind.RANK:
                self._kill(unit)
            elif unit.deadline is not None and unit.deadline > soon:
                self._units.move(unit, Phase.STOPPING, soon)

    def _on_restart_request(self) -> None:
        if self.state in (State.STARTING, State.RUNNING):
            self._announce("restart_requested")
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

    def _cleared(self, stages: list[tuple[Role, ...]]) -> bool:
        """Stop the last of these stages that still has a unit; say whether none has."""
        for stage in reversed(stages):
            if self._stage_stopping is not stage and self._units.any_of(stage):
                self._stage_stopping = stage
                self._stop_stage(stage)
            if self._units.any_of(stage):
                return False
        return True

    def _fallen_sinks_cleared(self) -> bool:
        for unit in filter(None, map(self._units.get, sorted(self._fallen_sinks))):
            self._terminate(unit)
        return not self._fallen_sinks

    def _stop_stage(self, stage: tuple[Role, ...]) -> None:
        clean_finish = self._ending is not None and self._ending.outcome is Outcome.COMPLETED and not self._stop
        grace = max(map(self._grace, stage))
        self._announce("stage_stopping", roles=[role.name for role in stage], grace=grace)
        for unit in self._units.of(stage):
            if unit.phase is Phase.RESTING:
                self._forget(unit)
            elif unit.phase is Phase.RUNNING and clean_finish and (unit.role.kind is Kind.RANK or unit.winding_down):
                self._actions.append(act.Linger(unit.id))
                self._units.move(unit, Phase.LINGERING, self._now + unit.role.grace)
            else:
                self._terminate(unit)

    def _grace(self, role: Role) -> float:
        return min(role.grace, HURRIED_GRACE) if self._hurried else role.grace

    def _terminate(self, unit: Unit) -> None:
        if unit.phase in (Phase.STOPPING, Phase.KILLED):
            return
        is_rank = unit.role.kind is Kind.RANK
        if is_rank and self._hurried:
            self._kill(unit)
            return
        received = self._stop.signal if self._stop and is_rank else signal.SIGTERM
        self._actions.append(act.Terminate(unit.id, unit.role.stop_signal or int(received)))
        self._units.move(unit, Phase.STOPPING, self._now + self._grace(unit.role))

    def _kill(self, unit: Unit) -> None:
        if unit.phase is Phase.RESTING:
            self._forget(unit)
        elif unit.phase is not Phase.KILLED:
            self._actions.append(act.Kill(unit.id))
            self._units.move(unit, Phase.KILLED, self._now + self._plan.settings.kill_timeout)

    def _announce(self, event: str, unit: UnitId | None = None, **fields: object) -> None:
        self._actions.append(act.Announce(event, fields, unit))
