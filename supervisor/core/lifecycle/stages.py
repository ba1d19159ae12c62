"""This node's units: starting and stopping them stage by stage, and applying each role's `on_failure`."""

from collections.abc import Callable, Mapping

from ...plan.model import Kind, OnFailure, Plan
from ..records import actions as act
from ..records import journal as j
from ..records.identity import UnitId
from ..records.outcome import shell_code
from . import restart
from .stopper import Stopper
from .table import State, StateMachine
from .turn import UNNAMED, Turn
from .units import Phase, Unit, Units


class Stages:
    """`fail_group` is called with a unit that has failed the group, its exit code, and whether it timed out."""

    def __init__(
        self,
        plan: Plan,
        machine: StateMachine,
        turn: Turn,
        is_ending: Callable[[], bool],
        fail_group: Callable[[Unit, int | None, bool], None],
    ) -> None:
        self.units = Units(plan.roles)
        self.stopper = Stopper(plan, self.units, turn, self._forget)
        #: Indices into the plan's stages.
        self.of_sinks = range(sum(not stage[0].in_group for stage in plan.stages))
        self.of_group = range(len(self.of_sinks), len(plan.stages))
        #: How many stages have been started in this attempt.
        self.started = 0
        self.ranks_left = 0
        self.a_rank_completed = False
        #: Some process has survived SIGKILL.
        self.has_stuck_process = False
        self._plan = plan
        self._machine = machine
        self._turn = turn
        self._is_ending = is_ending
        self._fail_group = fail_group
        self._counts: Mapping[str, int] = plan.counts()
        self._attempt = 0
        self._not_ready: set[UnitId] = set()
        self._sinks_started: set[UnitId] = set()
        #: Sinks that have to go before the next attempt, which starts them again if it needs them.
        self._outgoing_sinks: set[UnitId] = set()
        self._stage_stopping: int | None = None

    # Starting

    def set_counts(self, counts: Mapping[str, int]) -> None:
        """On several nodes, a node's share of the processes can change between rounds."""
        self._counts = counts
        for unit in self.units.of(self._plan.roles):
            if unit.id.position >= counts[unit.id.role]:
                # This sink runs only on the first node, and another node is now the first.
                self._outgoing_sinks.add(unit.id)
                self.stopper.terminate(unit)

    def begin_attempt(self, attempt: int) -> None:
        self._attempt, self.started = attempt, 0

    def begin_starting(self) -> None:
        self.a_rank_completed = False
        self.ranks_left = sum(self._counts[role.name] for role in self._plan.roles if role.kind is Kind.RANK)

    @property
    def all_started(self) -> bool:
        return self.started == len(self._plan.stages)

    @property
    def started_are_ready(self) -> bool:
        started = {role.name for stage in self._plan.stages[: self.started] for role in stage}
        return not any(unit_id.role in started for unit_id in self._not_ready)

    def start_next(self) -> None:
        for role in self._plan.stages[self.started]:
            for position in range(self._counts[role.name]):
                unit = Unit(UnitId(role.name, position), role, self._turn.now)
                if unit.id in self._sinks_started:
                    continue
                if not role.in_group:
                    self._sinks_started.add(unit.id)
                self.units.add(unit)
                self._spawn(unit)
        self.started += 1

    def _spawn(self, unit: Unit) -> None:
        ready, now = unit.role.ready, self._turn.now
        unit.started_at, unit.exited, unit.will_restart, unit.awaits_exit_code = now, False, False, False
        self.units.move(unit, Phase.STARTING, now + ready.timeout if ready else None)
        self._not_ready.add(unit.id)
        self._turn.do(act.Spawn(unit.id, self._attempt))

    # Stopping

    def begin_stopping(self) -> None:
        self._stage_stopping = None

    def are_gone(self, stages: range) -> bool:
        return not any(self.units.any_of(self._plan.stages[index]) for index in stages)

    @property
    def group_is_gone(self) -> bool:
        return self.are_gone(self.of_group) and not self._outgoing_sinks

    def stop_next(self, stages: range, may_stop: Callable[[int], bool], clean_finish: bool) -> None:
        """Stop the last of these stages that still has a unit."""
        for index in reversed(stages):
            stage = self._plan.stages[index]
            if self._stage_stopping != index and self.units.any_of(stage) and may_stop(index):
                self._stage_stopping = index
                self.stopper.stop_stage(stage, clean_finish)
            if self.units.any_of(stage):
                return

    def stop_outgoing_sinks(self) -> None:
        for unit in filter(None, map(self.units.get, sorted(self._outgoing_sinks))):
            self.stopper.terminate(unit)

    # What happens to one unit

    def on_ready(self, unit: Unit) -> None:
        if unit.phase is Phase.STARTING and not unit.exited:
            self._stop_waiting_for(unit)
            unit.was_ready = True

    def on_exit(self, unit: Unit, status: int) -> None:
        unit.exited = True
        is_rank = unit.role.kind is Kind.RANK
        if status == 0 and (unit.phase is Phase.RUNNING or (is_rank and unit.phase is Phase.STARTING)):
            self._stop_waiting_for(unit)
            self.ranks_left -= is_rank
            self.a_rank_completed |= is_rank
            return
        code = shell_code(status)
        was_to_restart = unit.will_restart and unit.phase is Phase.STOPPING and self._still_needed(unit)
        if was_to_restart and unit.awaits_exit_code and code in self._plan.settings.fatal_exit_codes:
            unit.will_restart = False
            self.units.move(unit, Phase.RUNNING)
        self._on_failure(unit, code=code)

    def on_fault(self, unit: Unit, is_exiting: bool) -> None:
        unit.awaits_exit_code |= is_exiting and not unit.will_restart
        self._on_failure(unit)

    def on_empty(self, unit: Unit) -> None:
        if not (unit.will_restart and self._still_needed(unit)):
            self._forget(unit)
            return
        unit.restarts += 1
        delay = restart.backoff(unit.restarts, self._plan.settings.max_backoff)
        self._turn.announce(j.ProcessRestarting(UNNAMED, delay), unit.id)
        self.units.move(unit, Phase.BACKING_OFF, self._turn.now + delay)

    def on_deadline(self, unit: Unit) -> None:
        match unit.phase:
            case Phase.STARTING:
                self._turn.announce(j.ProcessNotReady(UNNAMED), unit.id)
                self._on_failure(unit, timed_out=True)
            case Phase.LINGERING:
                self.stopper.terminate(unit)
            case Phase.STOPPING:
                self.stopper.kill(unit)
            case Phase.KILLED:
                self._turn.do(act.Abandon(unit.id))
                self.has_stuck_process = True
                if unit.will_restart and unit.role.kind is Kind.RANK and self._still_needed(unit):
                    self._escalate(unit, None, timed_out=False)
                self._forget(unit)
            case Phase.BACKING_OFF if self._still_needed(unit):
                self._spawn(unit)
            case Phase.BACKING_OFF:
                self._forget(unit)

    def _on_failure(self, unit: Unit, code: int | None = None, timed_out: bool = False) -> None:
        if unit.phase not in (Phase.STARTING, Phase.RUNNING):
            return
        policy, is_rank = self._policy_for(unit), unit.role.kind is Kind.RANK
        if policy is OnFailure.RESTART_SELF and self._still_needed(unit) and self._may_restart_alone(unit, code):
            self.stopper.terminate(unit)
            unit.will_restart = True
            self._not_ready.add(unit.id)
        elif self._is_ending() or (unit.role.in_group and self._machine.state is State.CLEARING):
            # What it left running is signalled with its stage, which keeps the stop order.
            self._stop_waiting_for(unit)
        elif policy is OnFailure.IGNORE or (policy is OnFailure.RESTART_SELF and not is_rank):
            self._turn.announce(j.ProcessGivenUp(UNNAMED, policy.value), unit.id)
            self.ranks_left -= is_rank
            self.stopper.terminate(unit)
            self._not_ready.discard(unit.id)
        else:
            self._escalate(unit, code, timed_out)

    def _policy_for(self, unit: Unit) -> OnFailure:
        policy = unit.role.on_failure
        if policy is OnFailure.RESTART_SELF and not unit.was_ready:
            # It has never been ready, so it is probably misconfigured, and the job must not go on without it.
            return OnFailure.RESTART_GROUP
        # A job in which no rank finished has not completed. On several nodes, the leader checks that.
        is_last_rank = unit.role.kind is Kind.RANK and self.ranks_left == 1 and self._plan.rendezvous is None
        if policy is OnFailure.IGNORE and is_last_rank and not self.a_rank_completed:
            return OnFailure.RESTART_GROUP
        return policy

    def _may_restart_alone(self, unit: Unit, code: int | None) -> bool:
        if self._turn.now - unit.started_at >= restart.STABLE_LIFE:
            unit.restarts = 0
        return unit.restarts < restart.SELF_RESTARTS and code not in self._plan.settings.fatal_exit_codes

    def _escalate(self, unit: Unit, code: int | None, timed_out: bool) -> None:
        self.units.move(unit, Phase.RUNNING)
        if not unit.role.in_group:
            self._outgoing_sinks.add(unit.id)
        self._fail_group(unit, code, timed_out)

    def _still_needed(self, unit: Unit) -> bool:
        """A member of the group is needed while the group runs, and a sink until the sinks are stopped."""
        if unit.role.in_group:
            return self._machine.state in (State.STARTING, State.RUNNING)
        return self._machine.state is not State.CLOSING and not self.stopper.hurried

    def _stop_waiting_for(self, unit: Unit) -> None:
        self.units.move(unit, Phase.RUNNING)
        self._not_ready.discard(unit.id)

    def _forget(self, unit: Unit) -> None:
        self.units.remove(unit)
        self._not_ready.discard(unit.id)
        if unit.id in self._outgoing_sinks:
            self._outgoing_sinks.remove(unit.id)
            self._sinks_started.remove(unit.id)
