"""What the simulation has done to a job on one node, and what that calls for. It never reads the core's records.

The numbers are written out and not imported, so that a change to one in the core fails a test.
"""

import dataclasses
import enum
import math
import signal

from rankwarden.core.lifecycle.restart import STUCK
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.outcome import Outcome, Verdict, shell_code
from rankwarden.plan.model import Kind, OnFailure
from simulated_process import Response, backoff

FATAL_CODE = 42
STOP_RACE_WINDOW = 0.5
STOP_CODES = {128 + each for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)}


class Halt(enum.Enum):
    FAILURE = enum.auto()
    REQUEST = enum.auto()
    RANKS_DONE = enum.auto()
    END = enum.auto()


@dataclasses.dataclass
class Attempt:
    """Each attempt gets a new one, so nothing that happened in one can justify a stop in the next."""

    number: int
    is_open: bool = False
    is_running: bool = False
    halt: Halt | None = None
    ranks_completed: int = 0
    ranks_given_up: int = 0


@dataclasses.dataclass
class Failure:
    suspect: UnitId
    at: float
    timed_out: bool
    is_final: bool = False
    is_examined: bool = False
    is_being_judged: bool = False


class History:
    def __init__(self, plan):
        self.plan, self.now = plan, 0.0
        self.units = [UnitId(role.name, position) for role in plan.roles for position in range(role.count)]
        self.rank_count = sum(role.count for role in plan.roles if role.kind is Kind.RANK)
        self.present, self.latest = {}, {}
        self.attempt, self.next_attempt, self.failure = Attempt(-1, halt=Halt.REQUEST), 0, None
        self.opened_at, self.progressed = 0.0, False
        #: The end of a back-off, or of the wait for a stop that may explain a failure.
        self.waits_until = None
        self.restarts = self.short_lives = self.ports_lost = 0
        self.stops, self.hurried_at, self.host_deadlines = [], math.inf, []
        self.aborted = self.is_stuck = self.is_closing = False
        #: The outcome, exit code and verdict that the job has to end with.
        self.ending = None
        #: The actions that have to answer the latest event.
        self.owed = []

    @property
    def is_hurried(self):
        return self.hurried_at < math.inf

    @property
    def has_group(self):
        return any(process.role.in_group for process in self.present.values())

    @property
    def may_stop_group(self):
        return self.attempt.halt and (self.failure is None or self.failure.is_examined or self.ending)

    @property
    def is_cleared(self):
        """The group has gone, and so has any sink that failed it."""
        return self.may_stop_group and not any(
            each.role.in_group or each.response is Response.FAIL_GROUP for each in self.present.values()
        )

    @property
    def is_between_attempts(self):
        return self.failure is None and self.is_cleared

    def is_needed(self, process):
        if process.role.in_group:
            return self.attempt.halt is None and process.attempt is self.attempt
        return not (self.is_closing or self.is_hurried or self.aborted)

    def is_settled(self, unit):
        """Whether the stages after this unit's need not wait for it."""
        process = self.latest.get(unit)
        return process and process.is_settled and (process.attempt is self.attempt or not process.role.in_group)

    def take(self, event, now):
        self.now, self.owed, attempt = now, [], self.attempt
        process = self.present.get(getattr(event, "unit", None))
        match event:
            case ev.AttemptOpened() if not attempt.halt:
                attempt.is_open, self.opened_at, self.progressed = True, now, False
            case ev.AttemptRefused(verdict) if not attempt.halt:
                self._end(Outcome.FAILED, verdict.culprit.exit_code, verdict)
            case ev.BecameReady() if process.is_starting:
                process.is_starting, process.is_settled, process.was_ready = False, True, True
            case ev.Exited(_, status):
                self._on_exit(process, status)
            case ev.Faulted(_, is_exiting):
                process.awaits_exit_code |= is_exiting and process.is_undisturbed
                self._on_failure(process)
            case ev.Emptied():
                self._on_empty(process)
            case ev.WindingDown():
                process.winding_down = True
            case ev.WillNotExit(target, reason) if process := self.present.get(target.unit):
                if not (reason is ev.KillReason.OUTSIDE_STOP_OVERDUE and process.is_signalled):
                    self.owed.append(act.KillProcess(target, reason))
            case ev.WaitingForDeadPeer() if attempt.halt and process.killed_at is None:
                self.owed.append(act.Kill(process.unit))
            case ev.ForwardRequested(signum, only_if_caught):
                ranks = [unit for unit, each in self.present.items() if each.is_rank]
                self.owed += [act.Forward(unit, signum, only_if_caught) for unit in ranks]
            case ev.Progressed():
                self.progressed = True
            case ev.Examined() if self.failure:
                self.failure.is_examined = True
            case ev.Judged(verdict):
                self._on_verdict(verdict)
            case ev.StopRequested():
                self._on_stop(event)
            case ev.RestartRequested() if attempt.is_open and not attempt.halt:
                attempt.halt = Halt.REQUEST
            case ev.RestartRequested() if self.is_between_attempts:
                self.waits_until = None
            case ev.HostDeadline(at):
                self.host_deadlines.append((now, at))
            case ev.Aborted():
                self.aborted, self.waits_until = True, None
                self._end(Outcome.STOPPED, 128 + signal.SIGKILL)
            case ev.TimePassed():
                self._on_time()
        self._conclude()

    def timers(self):
        """(when, unit, what to do) for all that has to happen even if no event comes."""
        for unit, process in self.latest.items():
            if process.restarts_at is not None:
                if self.is_needed(process):
                    yield process.restarts_at, unit, self._restart_alone
            elif unit not in self.present:
                continue
            elif process.killed_at is not None:
                yield process.killed_at + self.plan.settings.kill_timeout, unit, self._abandon
            elif process.signalled_at is not None:
                yield process.grace_ends(self.hurried_at, self.host_deadlines)[1], unit, self._kill
            elif process.lingers_from is not None:
                yield process.lingers_from + process.role.grace, unit, self._end_lingering
            elif process.is_starting and process.role.ready:
                yield process.started_at + process.role.ready.timeout, unit, self._miss_readiness

    def _on_time(self):
        if self.waits_until is not None and self.waits_until <= self.now:
            self.waits_until = None
        for _, unit, handle in sorted(each for each in self.timers() if each[0] <= self.now):
            handle(self.latest[unit])

    def _restart_alone(self, process):
        if self.is_needed(process):
            self.owed.append(act.Spawn(process.unit, self.attempt.number))

    def _abandon(self, process):
        self.owed.append(act.Abandon(process.unit))
        self.is_stuck = process.is_settled = True
        del self.present[process.unit]
        if process.response is Response.RESTART_ALONE and process.is_rank and self.is_needed(process):
            self._fail_group(process, None, timed_out=False)

    def _kill(self, process):
        self.owed.append(act.Kill(process.unit))

    def _end_lingering(self, process):
        self.owed.append(act.Terminate(process.unit, process.role.stop_signal or signal.SIGTERM))

    def _miss_readiness(self, process):
        self._on_failure(process, timed_out=True)

    def _on_exit(self, process, status):
        process.status, code = status, shell_code(status)
        was_to_restart = process.response is Response.RESTART_ALONE and self.is_needed(process)
        if was_to_restart and process.awaits_exit_code and code == FATAL_CODE and process.killed_at is None:
            # The code is its own, so the failure is handled anew, and what the process left is signalled anew.
            process.signalled_at = process.response = None
        if status == 0 and process.is_undisturbed and (process.is_rank or not process.is_starting):
            process.is_starting, process.is_settled = False, True
            self.attempt.ranks_completed += process.is_rank
        else:
            self._on_failure(process, code)

    def _on_empty(self, process):
        del self.present[process.unit]
        if process.response is Response.RESTART_ALONE and self.is_needed(process):
            process.restarts += 1
            process.restarts_at = self.now + backoff(process.restarts, self.plan.settings.max_backoff)

    def _on_failure(self, process, code=None, timed_out=False):
        if not process.is_undisturbed:
            return
        process.failed, process.is_starting = True, False
        policy, attempt = process.role.on_failure, self.attempt
        is_last_hope = process.is_rank and attempt.ranks_given_up == self.rank_count - 1
        may_go_on_without = (policy is OnFailure.IGNORE and not is_last_hope) or (
            policy is OnFailure.RESTART_SELF and process.was_ready and not process.is_rank
        )
        if process.may_restart_alone(self.now) and code != FATAL_CODE and self.is_needed(process):
            process.response, process.is_settled = Response.RESTART_ALONE, False
        elif self.ending or (process.role.in_group and attempt.halt):
            return
        elif may_go_on_without:
            process.response, process.is_settled = Response.GIVE_UP, True
            attempt.ranks_given_up += process.is_rank
        else:
            self._fail_group(process, code, timed_out)

    def _fail_group(self, process, code, timed_out):
        process.response, process.is_settled = Response.FAIL_GROUP, False
        if self.failure is None:
            self.failure, self.attempt.halt = Failure(process.unit, self.now, timed_out), Halt.FAILURE
            self.waits_until = self.now + STOP_RACE_WINDOW if code in STOP_CODES else None
            self.owed.append(act.Examine(process.unit))
        self.failure.is_final |= process.role.on_failure is OnFailure.STOP_JOB

    def _on_verdict(self, verdict):
        failure, self.failure, settings = self.failure, None, self.plan.settings
        is_fatal = failure.is_final or verdict.culprit.exit_code == FATAL_CODE
        if not verdict.warm_start_differed:
            self.ports_lost = self.ports_lost + 1 if verdict.lost_port and not is_fatal else 0
        if (verdict.warm_start_differed or 0 < self.ports_lost <= 5) and not (self.ending or self.is_stuck):
            self.next_attempt -= 1
        elif is_fatal or self.is_stuck or self.restarts == settings.max_restarts:
            self.ending = Outcome.FAILED, verdict.culprit.exit_code, verdict
        elif not self.ending:
            self.restarts += 1
            is_short = failure.at - self.opened_at < 10 and not self.progressed
            self.short_lives = self.short_lives + 1 if is_short else 0
            delay = backoff(self.short_lives, settings.max_backoff)
            self.waits_until = self.now + delay if delay else None

    def _on_stop(self, stop):
        self.stops.append(stop)
        if sum(each.signal == signal.SIGINT for each in self.stops) > 1:
            self.hurried_at = min(self.hurried_at, self.now)
        if len(self.stops) == 1:
            if self.failure and not self.failure.is_being_judged and self.now - self.failure.at <= STOP_RACE_WINDOW:
                self.failure = None
            self.waits_until = None
            self._end(Outcome.PREEMPTED if stop.preempted else Outcome.STOPPED, 128 + stop.signal)

    def _end(self, outcome, code, verdict=None):
        self.ending = self.ending or (outcome, code, verdict)
        self.attempt.halt = self.attempt.halt or Halt.END

    def _conclude(self):
        attempt = self.attempt
        if attempt.is_open and not attempt.halt:
            attempt.is_running = attempt.is_running or all(map(self.is_settled, self.units))
            if attempt.is_running and attempt.ranks_completed + attempt.ranks_given_up == self.rank_count:
                attempt.halt = Halt.RANKS_DONE
                self._end(Outcome.COMPLETED, 0)
        if self.is_between_attempts:
            if self.is_stuck:
                self._end(Outcome.FAILED, 1, Verdict(STUCK))
            if self.ending:
                self.is_closing, self.waits_until = True, None
        elif self.failure and not self.failure.is_being_judged and self.waits_until is None and self.is_cleared:
            self.failure.is_being_judged = True
            self.owed.append(act.Judge(self.failure.suspect, self.failure.timed_out))
