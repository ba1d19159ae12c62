"""Checks the core's actions against a `History`: each has an injected reason, and none that is due is missing."""

import signal

from job_history import Attempt, Halt
from rankwarden.core.records import actions as act
from rankwarden.core.records.identity import UnitId
from rankwarden.plan.model import Kind
from simulated_process import Process, Response

KINDS = list(Kind)
#: These are right only as the answer to the event that has just been sent.
ONLY_IF_OWED = (act.KillProcess, act.Forward, act.Abandon, act.Examine, act.Judge)


class ActionChecks:
    def __init__(self, history):
        self.history, self.plan = history, history.plan
        self.attempts, self.ending = [], None
        self.signals_to_live_ranks = 0
        self._earlier = {
            role.name: [each for each in self.plan.roles if self._precedes(each, role)] for role in self.plan.roles
        }

    def _precedes(self, earlier, later):
        """Worked out from the roles themselves, and not from the plan's stages."""
        if earlier.kind is not later.kind:
            return KINDS.index(earlier.kind) < KINDS.index(later.kind)
        return any(name == earlier.name or self._precedes(earlier, self.plan.role(name)) for name in later.after)

    def check(self, action):
        assert self.ending is None, "an action followed Finish"
        if is_owed := action in self.history.owed:
            self.history.owed.remove(action)
        match action:
            case act.OpenAttempt(number):
                self._on_open(number)
            case act.Spawn(unit, number):
                self._on_spawn(unit, number, is_owed)
            case act.Terminate(unit, signum):
                self._on_terminate(self.history.present[unit], signum)
            case act.Linger(unit):
                self._on_linger(self.history.present[unit])
            case act.Kill(unit):
                self._on_kill(self.history.present[unit], is_owed)
            case act.PrepareStop():
                assert self.history.may_stop_group, "a healthy job was stopped, or a failed one before it was examined"
            case act.Finish(ending):
                self._on_finish(ending)
            case _:
                assert isinstance(action, act.Announce) or (is_owed and isinstance(action, ONLY_IF_OWED)), (
                    f"nothing called for {action}"
                )

    def check_nothing_is_missing(self, deadline):
        """Call after each event, with the core's deadline."""
        history = self.history
        assert not history.owed, f"the core did not answer with {history.owed}"
        if history.is_closing and not history.present:
            assert self.ending, "the job is over, and did not finish"
            return
        assert not self._attempt_is_due(), "the next attempt did not begin"
        moments = [at for at, _, _ in history.timers()] + [history.waits_until] * (history.waits_until is not None)
        assert not moments or (deadline is not None and deadline <= min(moments)), "the core will wake too late"
        for process in history.present.values():
            if history.aborted or (history.is_hurried and process.is_rank and process.is_signalled):
                assert process.killed_at is not None, f"{process.unit} was not killed"
            if self._is_stopped_alone(process) or (history.stops and process.lingers_from is not None):
                assert process.is_signalled, f"{process.unit} was not signalled"
        if history.is_closing or (history.may_stop_group and history.has_group):
            names = {unit.role for unit in history.present}
            last = next(stage for stage in reversed(self.plan.stages) if any(role.name in names for role in stage))
            left_alone = [each.unit for each in history.present.values() if each.is_undisturbed and each.role in last]
            assert not left_alone, f"it is the turn of {left_alone} to stop"

    def _attempt_is_due(self):
        history = self.history
        return history.is_between_attempts and not history.ending and history.waits_until is None

    def _on_open(self, number):
        history = self.history
        assert not (history.stops or history.aborted), "an attempt began after a stop"
        assert not history.has_group, "two attempts overlap"
        assert self._attempt_is_due(), "an attempt began with no reason, no restart left, or within the back-off"
        assert number == history.next_attempt
        history.attempt, history.next_attempt = Attempt(number), number + 1
        self.attempts.append(number)

    def _on_spawn(self, unit, number, is_restarted_alone):
        history, role = self.history, self.plan.role(unit.role)
        attempt, before = history.attempt, history.latest.get(unit)
        assert unit not in history.present, "a unit was started twice"
        assert number == attempt.number
        assert not (role.in_group and history.stops) and not history.aborted
        if not is_restarted_alone:
            assert attempt.is_open and not attempt.halt, "a unit was started outside an attempt"
            if before and role.in_group:
                assert before.attempt is not attempt, "a unit was started again for no reason"
            elif before:
                assert before.response is Response.FAIL_GROUP, "a sink was started again for no reason"
            for earlier in self._earlier[role.name]:
                units = (UnitId(earlier.name, position) for position in range(earlier.count))
                assert all(map(history.is_settled, units)), "started too early"
        process = Process(unit, role, attempt, history.now, before if is_restarted_alone else None)
        history.present[unit] = history.latest[unit] = process

    def _is_stopped_alone(self, process):
        if process.response is Response.FAIL_GROUP:
            return not process.role.in_group and self.history.may_stop_group and not self.history.has_group
        return process.response is not None

    def _check_reason_and_order(self, process):
        history = self.history
        if self._is_stopped_alone(process):
            return
        has_reason = history.may_stop_group if process.role.in_group else history.is_closing
        assert has_reason, f"{process.unit} was signalled with no reason"
        later = [each.unit for each in history.present.values() if process.role in self._earlier[each.role.name]]
        assert not later, f"{process.unit} was signalled before {later} had gone"

    def _may_end_by_itself(self, process):
        is_clean_finish = self.history.attempt.halt is Halt.RANKS_DONE and not self.history.stops
        return is_clean_finish and not process.response and (process.is_rank or process.winding_down)

    def _on_terminate(self, process, signum):
        history = self.history
        assert not process.is_signalled, "a unit was asked to stop twice"
        self._check_reason_and_order(process)
        if self._may_end_by_itself(process) and not process.is_starting:
            assert process.lingers_from is not None, "it had no time to end by itself"
            assert history.now >= process.grace_ends(history.hurried_at, history.host_deadlines)[0]
        is_passed_on = history.stops and process.is_rank and not history.stops[0].preempted
        assert signum == (process.role.stop_signal or (history.stops[0].signal if is_passed_on else signal.SIGTERM))
        process.signalled_at, process.is_starting = history.now, False
        self.signals_to_live_ranks += process.is_rank and process.status is None

    def _on_linger(self, process):
        assert self._may_end_by_itself(process) and process.is_undisturbed
        assert process.status == 0 or not process.is_rank
        self._check_reason_and_order(process)
        process.lingers_from = self.history.now

    def _on_kill(self, process, is_owed):
        history = self.history
        assert process.killed_at is None, "a unit was killed twice"
        if history.is_hurried and process.is_rank and not (is_owed or history.aborted):
            self._check_reason_and_order(process)
        elif not (is_owed or history.aborted):
            assert process.signalled_at is not None, "killed with no stop signal first"
            earliest, _ = process.grace_ends(history.hurried_at, history.host_deadlines)
            assert history.now >= earliest, "killed within its grace"
        process.killed_at, process.is_starting = history.now, False
        self.signals_to_live_ranks += process.is_rank and process.status is None

    def _on_finish(self, ending):
        history = self.history
        assert not history.present, "the job ended with processes left"
        assert history.is_closing, "the job ended with no reason"
        assert (ending.outcome, ending.exit_code, ending.verdict) == history.ending
        stop = history.stops[0] if history.stops and ending.exit_code == 128 + history.stops[0].signal else None
        is_reraised = stop and not (ending.verdict or stop.by_command or stop.signal == signal.SIGUSR1)
        assert ending.die_by == (stop.signal if is_reraised else None)
        self.ending = ending
