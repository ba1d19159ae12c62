"""The life of a job on one of its nodes: events in, actions out.

Each step has three parts. `_apply_event` notes what the event says, and may fire a trigger.
`_advance_stages` starts or stops the next stage, if it can. Then any trigger whose condition holds is
fired, and the last two parts repeat until nothing changes. The triggers are in `table.py`.
"""

import copy
import math
import signal

from ...plan.model import OnFailure, Plan
from ..records import actions as act
from ..records import events as ev
from ..records import journal as j
from ..records.orders import Failure, Halt, Orders, Position, RestartDecision, Stop
from ..records.outcome import COMPLETED, Culprit, Ending, Verdict, failed, stopped
from .coordination import Coordination
from .restart import STOP_RACE_WINDOW, STUCK, RestartBudget
from .stages import Stages
from .table import ACTIVE, Nodes, State, StateMachine, Trigger
from .turn import UNNAMED, Turn
from .units import Unit

_STOP_SIGNAL_CODES = {128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP, 128 + signal.SIGUSR1}


class Lifecycle:
    def __init__(self, plan: Plan) -> None:
        #: The number of the latest attempt, from 0.
        self.attempt = 0
        #: About the latest failure that has been judged.
        self.decision: RestartDecision | None = None
        #: The moment by which the host wants the job gone.
        self.host_deadline = math.inf
        self._plan = plan
        self._turn = Turn()
        self._machine = StateMachine(Nodes.SEVERAL if plan.rendezvous else Nodes.ONE)
        self._stages = Stages(plan, self._machine, self._turn, lambda: self.is_ending, self._on_group_failure)
        self._stopper = self._stages.stopper
        self._coordination = Coordination(plan, self._stopper, self._turn)
        self._budget = RestartBudget(plan.settings)
        self._next_attempt = 0
        self._opened_at = 0.0
        self._progressed = False
        #: The first failure of this attempt, until it has been judged or the next round begins.
        self._failure: Failure | None = None
        #: The end of a back-off, or of the wait for a stop that may explain a failure.
        self._wake_at: float | None = None
        #: Set as soon as it is known how the job will end. No attempt begins after that.
        self._ending: Ending | None = None
        #: The first request to stop, from this node or from the leader.
        self._stop: Stop | None = None
        self._interrupts = 0

    def step(self, event: ev.Event, now: float) -> list[act.Action]:
        self._turn.begin(now)
        self._coordination.waits_until = None
        if self.state is not State.FINISHED:
            self._apply_event(event)
            self._advance_stages()
            while trigger := next(filter(self._condition_holds, self._machine.triggers), None):
                self._fire(trigger)
                self._advance_stages()
        return self._turn.actions

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def deadline(self) -> float | None:
        """When to send TimePassed, if nothing else happens first."""
        moments = (self._wake_at, self._stages.units.next_deadline(), self._coordination.waits_until)
        return min((at for at in moments if at is not None), default=None)

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    @property
    def restarts_are_left(self) -> bool:
        return self._budget.used < self._plan.settings.max_restarts

    @property
    def may_restart(self) -> bool:
        """While the group is being stopped: whether another attempt is likely to follow."""
        return self._ending is None and (self._failure is None or self.restarts_are_left)

    @property
    def position(self) -> Position:
        """What the leader has to know about this node."""
        stages, coordination = self._stages, self._coordination
        present = (index for index, stage in enumerate(self._plan.stages) if stages.units.any_of(stage))
        return Position(
            round=coordination.round,
            ready=stages.started - (not stages.started_are_ready) if coordination.has_opened else -1,
            ranks_done=coordination.has_opened and stages.all_started and stages.ranks_left == 0,
            a_rank_completed=stages.a_rank_completed,
            progressed=self._progressed,
            failure=copy.copy(self._failure),
            node_fault=coordination.node_fault,
            halted=self.state not in ACTIVE,
            gone_from=max(present, default=-1) + 1,
            idle=self.state not in (*ACTIVE, State.CLEARING),
            stuck=stages.has_stuck_process,
            stop=coordination.own_stop,
            wants_restart=coordination.wants_restart,
            finished=self.state is State.FINISHED,
        )

    def _apply_event(self, event: ev.Event) -> None:
        stages, units = self._stages, self._stages.units
        match event:
            case ev.Begin():
                self._fire(Trigger.BEGIN)
            case ev.AttemptOpened():
                self._coordination.has_opened = self._fire(Trigger.ATTEMPT_OPENED)
            case ev.AttemptRefused(verdict):
                self._on_attempt_refused(verdict)
            case ev.BecameReady(unit_id) if unit := units.get(unit_id):
                stages.on_ready(unit)
            case ev.Exited(unit_id, status) if unit := units.get(unit_id):
                stages.on_exit(unit, status)
            case ev.Emptied(unit_id) if unit := units.get(unit_id):
                stages.on_empty(unit)
            case ev.Faulted(unit_id, is_exiting) if unit := units.get(unit_id):
                stages.on_fault(unit, is_exiting)
            case ev.WindingDown(unit_id) if unit := units.get(unit_id):
                unit.winding_down = True
            case ev.WillNotExit(process, reason) if unit := units.get(process.unit):
                self._stopper.kill_process(unit, process, reason)
            case ev.WaitingForDeadPeer(unit_id, process) if (unit := units.get(unit_id)) and self._is_clearing:
                self._stopper.release(unit, process)
            case ev.ForwardRequested(signum, only_if_caught):
                self._stopper.forward(signum, only_if_caught)
            case ev.Progressed():
                self._progressed = True
            case ev.Examined(explained) if self._failure:
                self._failure.examined, self._failure.explained = True, explained
            case ev.Judged(verdict) if self._fire(Trigger.JUDGED):
                self._on_verdict(verdict)
            case ev.StopRequested(signum, by_command, preempted):
                self._on_stop_request(Stop(signum, by_command, preempted))
            case ev.RestartRequested():
                self._on_restart_request()
            case ev.HostDeadline(at, gone_by):
                self.host_deadline = min(self.host_deadline, at)
                self._stopper.finish_by(at, gone_by)
            case ev.Aborted():
                self._coordination.give_up_on_leader()
                self._wake_at = None
                self._end(self._ending or stopped(signal.SIGKILL))
                self._stopper.abort()
            case ev.TimePassed():
                if self._wake_at is not None and self._wake_at <= self._turn.now:
                    self._wake_at = None
                for unit in units.overdue(self._turn.now):
                    stages.on_deadline(unit)
            case ev.Ordered(orders):
                self._on_orders(orders)
            case ev.CutOff(culprit):
                self._coordination.is_cut_off = True
                self._on_node_fault(culprit)
            case ev.Fenced():
                self._stopper.kill_group()
            case ev.Stranded(culprit):
                self._coordination.give_up_on_leader()
                self._end(self._ending or failed(Verdict(culprit)))

    def _advance_stages(self) -> None:
        stages, coordination = self._stages, self._coordination
        match self.state:
            case State.STARTING:
                while not stages.all_started and self._may_go_on_starting:
                    stages.start_next()
            case State.CLEARING if self._may_stop_group:
                stages.stop_next(stages.of_group, coordination.may_stop, self._is_clean_finish)
                if stages.are_gone(stages.of_group):
                    stages.stop_outgoing_sinks()
            case State.CLOSING:
                stages.stop_next(stages.of_sinks, coordination.may_stop, self._is_clean_finish)

    def _condition_holds(self, trigger: Trigger) -> bool:
        """False for a trigger that only an event fires."""
        stages = self._stages
        match trigger:
            case Trigger.ALL_READY:
                return stages.all_started and self._may_go_on_starting
            case Trigger.RANKS_DONE:
                return stages.ranks_left == 0
            case Trigger.GROUP_GONE:
                return self._may_stop_group and stages.group_is_gone
            case Trigger.GONE_AFTER_FAILURE:
                return self._failure is not None and self._wake_at is None and self._condition_holds(Trigger.GROUP_GONE)
            case Trigger.GONE_WITHOUT_FAILURE:
                return self._failure is None and self._condition_holds(Trigger.GROUP_GONE)
            case Trigger.MAY_CLOSE:
                return self.is_ending and self._coordination.may_close(self._stop, stages.of_group.start)
            case Trigger.STUCK_IN_KERNEL:
                return stages.has_stuck_process
            case Trigger.BACKOFF_OVER:
                return self._wake_at is None
            case Trigger.ROUND_BEGUN:
                return self._coordination.has_new_round and not self.is_ending
            case Trigger.SINKS_GONE:
                return stages.are_gone(stages.of_sinks)
        return False

    def _fire(self, trigger: Trigger) -> bool:
        """Change state, if the table has a row, and do what entering the new state calls for."""
        if not self._machine.fire(trigger):
            return False
        if trigger is Trigger.RANKS_DONE:
            self._ending = COMPLETED
        elif trigger is Trigger.STUCK_IN_KERNEL:
            self._ending = failed(Verdict(STUCK))
        elif trigger is Trigger.ROUND_BEGUN:
            self._begin_round()
        match self.state:
            case State.OPENING:
                self.attempt, self._next_attempt = self._next_attempt, self._next_attempt + 1
                self._stages.begin_attempt(self.attempt)
                self._turn.do(act.OpenAttempt(self.attempt))
            case State.STARTING:
                self._opened_at, self._progressed = self._turn.now, False
                self._stages.begin_starting()
            case State.RUNNING:
                self._turn.announce(j.GroupReady(self.attempt))
            case State.CLEARING:
                self._stages.begin_stopping()
            case State.JUDGING:
                assert self._failure and self._failure.suspect
                self._turn.do(act.Judge(self._failure.suspect, self._failure.timed_out))
            case State.WAITING | State.CLOSING:
                self._wake_at = None
            case State.FINISHED:
                assert self._ending
                self._turn.do(act.Finish(self._ending))
        return True

    @property
    def _is_clearing(self) -> bool:
        return self.state is State.CLEARING

    @property
    def _may_go_on_starting(self) -> bool:
        return self._stages.started_are_ready and self._coordination.may_start(self._stages.started)

    @property
    def _may_stop_group(self) -> bool:
        return self._failure is None or self.is_ending or self._coordination.has_enough_evidence(self._failure)

    @property
    def _is_clean_finish(self) -> bool:
        return self._coordination.has_completed(self._ending) and not self._stop

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        self._fire(Trigger.END_DECIDED)

    # Failures

    def _on_attempt_refused(self, verdict: Verdict) -> None:
        if self._coordination.has_leader:
            self._on_node_fault(verdict.culprit)
        elif self.state is State.OPENING:
            self._turn.announce(j.AttemptFailed(self.attempt, verdict))
            self._end(failed(verdict))

    def _on_group_failure(self, unit: Unit, code: int | None, timed_out: bool) -> None:
        if self._failure is None:
            self._failure = Failure(unit.id, self._turn.now, timed_out, may_be_a_stop=code in _STOP_SIGNAL_CODES)
            is_final = unit.role.on_failure is OnFailure.STOP_JOB or code in self._plan.settings.fatal_exit_codes
            self._turn.announce(j.FailureNoticed(UNNAMED, self.attempt, self.may_restart and not is_final), unit.id)
            self._turn.do(act.Examine(unit.id))
            self._fire(Trigger.UNIT_FAILED)
            self._wake_at = self._turn.now + STOP_RACE_WINDOW if self._failure.may_be_a_stop else None
        if unit.role.on_failure is OnFailure.STOP_JOB:
            self._failure.final = f"{unit.role.name} has on_failure = stop-job"

    def _on_verdict(self, verdict: Verdict) -> None:
        assert self._failure is not None
        failure, self._failure = self._failure, None
        decision = self._budget.decide(
            self.attempt,
            verdict,
            final=failure.final,
            stuck=self._stages.has_stuck_process,
            ending=self.is_ending,
            life=failure.at - self._opened_at,
            progressed=self._progressed,
        )
        self._announce(decision)
        self._next_attempt -= decision.excused
        self._wake_at = self._turn.now + decision.delay if decision.delay else None
        if decision.refusal:
            # This replaces the ending of any later stop, because the job had failed first.
            self._ending = failed(verdict)

    def _announce(self, decision: RestartDecision) -> None:
        self.decision = decision
        if decision.excused:
            kind = j.AttemptRepeated if decision.verdict.warm_start_differed else j.PortLost
            self._turn.announce(kind(decision.attempt))
            return
        self._turn.announce(j.AttemptFailed(decision.attempt, decision.verdict, decision.refusal))
        if decision.restart:
            self._turn.announce(j.RestartPlanned(decision.delay, decision.restart))

    # Requests

    def _on_stop_request(self, stop: Stop) -> None:
        self._coordination.own_stop = self._coordination.own_stop or stop
        self._interrupts += stop.signal == signal.SIGINT
        if self._stop is None:
            self._begin_stop(stop)
        elif stop.signal == signal.SIGINT and self._interrupts > 1:
            self._stopper.hurry()

    def _begin_stop(self, stop: Stop) -> None:
        self._stop = stop
        self._turn.announce(j.StopRequested(stop.signal, stop.by_command, stop.preempted))
        if self._failure and self.state is State.CLEARING and self._turn.now - self._failure.at <= STOP_RACE_WINDOW:
            self._failure = None
        self._wake_at = None
        self._end(self._ending or stopped(stop.signal, stop.by_command, stop.preempted))
        self._stopper.begin_stop(stop)

    def _on_restart_request(self) -> None:
        if self._coordination.has_leader:
            self._coordination.wants_restart = self.state in (State.STARTING, State.RUNNING)
        elif self._fire(Trigger.RESTART_REQUESTED):
            self._turn.announce(j.RestartRequested())
        elif self.state is State.WAITING:
            self._wake_at = None

    # Several nodes

    def _on_node_fault(self, culprit: Culprit) -> None:
        if self._fire(Trigger.NODE_FAILED):
            self._coordination.node_fault = culprit

    def _on_orders(self, orders: Orders) -> None:
        coordination = self._coordination
        coordination.take_orders(orders)
        if orders.stop and not self._stop:
            self._begin_stop(orders.stop)
        if orders.decision and orders.decided_round > coordination.decided_round:
            coordination.decided_round = orders.decided_round
            self._budget.used = orders.decision.restart or self._budget.used
            self._announce(orders.decision)
        has_halted = (orders.halt or not coordination.is_in_round) and self._fire(Trigger.ROUND_ENDED)
        if has_halted and orders.halt is Halt.FAILURE:
            self._failure = Failure(None, self._turn.now)
            self._turn.announce(j.FailureNoticed(None, self.attempt, self.may_restart))
            self._turn.do(act.Examine(None))
        if orders.ending:
            self._end(orders.ending)
        elif orders.dismissed and coordination.node_fault:
            self._end(self._ending or failed(Verdict(coordination.node_fault)))

    def _begin_round(self) -> None:
        orders = self._coordination.orders
        assert orders.counts
        self._coordination.begin_round()
        self._next_attempt, self._failure, self._progressed = orders.attempt, None, False
        self._stages.set_counts(orders.counts)
