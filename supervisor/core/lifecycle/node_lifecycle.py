"""The life of one node of a job on several. It starts, stops and ends only as far as the leader's orders allow."""

import copy

from ...plan.model import Plan
from ..records import actions as act
from ..records import events as ev
from ..records import journal as j
from ..records.orders import Failure, Halt, Orders, Position, Stop
from ..records.outcome import Culprit, Verdict, failed
from .machine import Lifecycle, State


class NodeLifecycle(Lifecycle):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._orders = Orders()
        self._round = 0
        self._decided_round = 0
        self._opened = False
        self._node_fault: Culprit | None = None
        self._own_stop: Stop | None = None
        self._wants_restart = False
        #: It cannot hear the leader, so it waits for no other node.
        self._alone = False
        self._stranded = False
        self._blocked_until: float | None = None

    @property
    def position(self) -> Position:
        stages, halted = self._plan.stages, self.state not in (State.OPENING, State.STARTING, State.RUNNING)
        return Position(
            round=self._round,
            ready=self._stages_started - (not self._started_stages_are_ready()) if self._opened else -1,
            ranks_done=self._opened and self._stages_started == len(stages) and self._ranks_left == 0,
            a_rank_completed=self._a_rank_completed,
            progressed=self._progressed,
            failure=copy.copy(self._failure),
            node_fault=self._node_fault,
            halted=halted,
            gone_from=max((index + 1 for index, stage in enumerate(stages) if self._units.any_of(stage)), default=0),
            idle=halted and self.state is not State.CLEARING,
            stuck=self._stuck,
            stop=self._own_stop,
            wants_restart=self._wants_restart,
            finished=self.state is State.FINISHED,
        )

    @property
    def deadline(self) -> float | None:
        return min((at for at in (super().deadline, self._blocked_until) if at is not None), default=None)

    @property
    def restarts_are_left(self) -> bool:
        return self._budget.used < self._plan.settings.max_restarts

    def _take(self, event: ev.Event) -> None:
        match event:
            case ev.Begin() if self.state is State.NEW:
                self.state = State.WAITING
            case ev.AttemptOpened():
                self._opened = self.state is State.OPENING
                super()._take(event)
            case ev.AttemptRefused(verdict):
                self._suffer(verdict.culprit)
            case ev.StopRequested():
                self._own_stop = self._own_stop or Stop(event.signal, event.by_command, event.preempted)
                super()._take(event)
            case ev.RestartRequested():
                self._wants_restart = self.state in (State.STARTING, State.RUNNING)
            case ev.Aborted():
                self._alone = self._stranded = True
                super()._take(event)
            case ev.Ordered(orders):
                self._obey(orders)
            case ev.CutOff(culprit):
                self._alone = True
                self._suffer(culprit)
            case ev.Fenced():
                for unit in self._units.of([role for role in self._plan.roles if role.in_group]):
                    self._stopper.kill(unit)
            case ev.Stranded(culprit):
                self._alone = self._stranded = True
                self._end(self._ending or failed(Verdict(culprit)))
            case _:
                super()._take(event)

    def _suffer(self, node_fault: Culprit) -> None:
        if self.state in (State.OPENING, State.STARTING, State.RUNNING):
            self._node_fault = node_fault
            self._clear_group()

    def _obey(self, orders: Orders) -> None:
        self._orders, self._alone = orders, self._stranded
        if orders.stop and not self._stop:
            self._begin_stop(orders.stop)
        if orders.decision and orders.decided_round > self._decided_round:
            self._decided_round = orders.decided_round
            self._budget.used = orders.decision.restart or self._budget.used
            self._announce_decision(orders.decision)
        if self.state in (State.OPENING, State.STARTING, State.RUNNING) and (orders.halt or not self._in_round):
            if orders.halt is Halt.FAILURE:
                self._failure = Failure(None, self._now)
                self._turn.announce(j.FailureNoticed(None, self.attempt))
                self._turn.do(act.Examine(None))
            self._clear_group()
        if orders.ending:
            self._end(orders.ending)
        elif orders.dismissed and self._node_fault:
            self._end(self._ending or failed(Verdict(self._node_fault)))

    @property
    def _in_round(self) -> bool:
        return self._orders.round == self._round and self._orders.counts is not None

    def _advance(self) -> bool:
        orders = self._orders
        match self.state:
            case State.RUNNING:
                return False
            case State.WAITING if self._ending and (orders.ending or orders.dismissed or self._is_on_its_own):
                self.state = State.CLOSING
            case State.WAITING if orders.counts and orders.round > self._round and not (orders.halt or self._alone):
                if self._ending:
                    return False
                self._begin_round(orders.counts)
            case State.WAITING:
                return False
            case _:
                return super()._advance()
        return True

    @property
    def _is_on_its_own(self) -> bool:
        """With nothing running, or no time left, a node that is ending need not wait for the leader's word."""
        is_for_all = self._orders.stop is not None or (self._stop is not None and self._stop.by_command)
        never_ran = self._round == 0 and self._orders.counts is None and not is_for_all
        return self._alone or never_ran or self._is_overdue(len(self._sink_stages))

    def _begin_round(self, counts: dict[str, int]) -> None:
        self._round, self._next_attempt, self._counts = self._orders.round, self._orders.attempt, counts
        self._failure, self._node_fault, self._wants_restart, self._opened = None, None, False, False
        self._progressed = False
        for unit in self._units.of(self._plan.roles):
            if unit.id.position >= counts[unit.id.role]:
                # A sink of the first node, which this one no longer is.
                self._failed_sinks.add(unit.id)
                self._stopper.terminate(unit)
        self._open_attempt()

    def _after_clearing(self) -> bool:
        self.state, self._wake_at = State.WAITING, None
        return True

    def _may_start(self, stage: int) -> bool:
        return stage < self._orders.may_start

    def _has_seen_enough(self) -> bool:
        failure = self._failure
        told = self._orders.examined or self._orders.halt not in (None, Halt.FAILURE) or not self._in_round
        return failure is None or failure.explained or told or self._alone or self._ending is not None

    def _may_stop(self, stage: int) -> bool:
        is_first = stage == len(self._plan.stages) - 1
        is_told = not self._in_round or (self._orders.halt is not None and stage >= self._orders.may_stop)
        return is_first or is_told or self._alone or self._is_overdue(stage + 1)

    def _is_overdue(self, stage: int) -> bool:
        """Whether a host's deadline means that this stage is gone from every node that still lives."""
        limit = self._stopper.limit_of(self._plan.stages[stage][0])
        self._blocked_until = limit if self._now < limit < float("inf") else None
        return self._now >= limit

    def _is_clean_finish(self) -> bool:
        return self._orders.halt is Halt.COMPLETION and not self._stop

    def _is_last_hope(self) -> bool:
        return False

    def step(self, event: ev.Event, now: float) -> list[act.Action]:
        self._blocked_until = None
        return super().step(event, now)
