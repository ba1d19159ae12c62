"""A pretend machine for the core: random jobs, random events in random order, and the promises checked throughout."""

import collections
import random
import signal

from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.lifecycle.stopper import HURRIED_GRACE
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records import journal as j
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.journal_format import event_of
from rankwarden.core.records.outcome import Cause, Culprit, Verdict, shell_code
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, OnFailure, Readiness, Role
from rankwarden.plan.settings import Settings

KINDS = list(Kind)


def random_plan(rng):
    kinds = sorted([Kind.RANK, *rng.choices(KINDS, k=rng.randint(0, 5))], key=KINDS.index)
    roles = []
    for number, kind in enumerate(kinds):
        usual = OnFailure.RESTART_SELF if kind is Kind.SINK else OnFailure.RESTART_GROUP
        roles.append(
            Role(
                name=f"{kind.value}{number}",
                kind=kind,
                command=("x",),
                count=rng.randint(1, 3),
                grace=rng.choice([0, 1, 30]),
                ready=rng.choice([None, Readiness("notify", (), 20)]),
                after=tuple(role.name for role in roles if rng.random() < 0.3),
                stop_signal=rng.choice([None, None, signal.SIGUSR2]),
                on_failure=usual if rng.random() < 0.7 else rng.choice(list(OnFailure)),
            )
        )
    rng.shuffle(roles)
    return make_plan("job", Settings(max_restarts=rng.randint(0, 3), fatal_exit_codes=(42,)), roles)


class Process:
    def __init__(self, role, attempt):
        self.role, self.attempt = role, attempt
        self.ready = self.failed = self.killed = False
        self.status = self.signalled_at = None


class Simulation:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.plan = random_plan(self.rng)
        self.core = Lifecycle(self.plan)
        self.now = 0.0
        self.present = {}
        self.latest = {}
        self.answers = collections.deque()
        self.stops = []
        self.announced = []
        self.attempts = []
        self.aborted = False
        self.ending = None
        # Some jobs have a quiet life, so that every outcome is reached often.
        self.trouble = self.rng.choice([0, 0.1, 1])

    def run(self):
        self.send(ev.Begin())
        for _ in range(5000):
            if self.ending:
                return self
            self.send(self.next_event())
        raise AssertionError("the job never ended")

    def count(self, event):
        return sum(event_of(type(each)) == event for each in self.announced)

    def next_event(self):
        rng, trouble = self.rng, self.trouble
        choices = [(10, self.answers.popleft)] if self.answers else []
        for unit, process in self.present.items():
            if process.status is not None:
                choices.append((3, lambda unit=unit: self.empty(unit)))
                continue
            if process.signalled_at is not None or process.killed:
                choices.append((3, lambda unit=unit: self.exit(unit, rng.choice([0, 1, -15]))))
            if not process.ready:
                choices.append((10, lambda unit=unit: self.ready(unit)))
            if process.ready:
                choices.append((1 if process.role.kind is Kind.RANK else 0.02, lambda unit=unit: self.exit(unit, 0)))
            choices.append((trouble * 0.3, lambda unit=unit: self.exit(unit, rng.choice([0, 1, 1, 42, -9, -15]))))
            choices.append((trouble * 0.05, lambda unit=unit: self.fault(unit)))
        if self.core.deadline is not None:
            choices.append((0.02 + trouble, self.reach_deadline))
        assert any(weight for weight, _ in choices), "the job is waiting for something that cannot come"
        choices += [(trouble * 0.3, self.stop), (trouble * 0.2, ev.RestartRequested), (trouble * 0.02, self.abort)]
        weights, makers = zip(*choices, strict=True)
        self.now += rng.choice([0, 0.001, 0.1])
        return rng.choices(makers, weights)[0]()

    def ready(self, unit):
        self.present[unit].ready = True
        return ev.BecameReady(unit)

    def exit(self, unit, status):
        process = self.present[unit]
        process.status = status
        process.failed |= process.signalled_at is None and (status != 0 or not process.ready)
        return ev.Exited(unit, status)

    def fault(self, unit):
        self.present[unit].failed = True
        return ev.Faulted(unit)

    def empty(self, unit):
        del self.present[unit]
        return ev.Emptied(unit)

    def reach_deadline(self):
        self.now = max(self.now, self.core.deadline)
        return ev.TimePassed()

    def stop(self):
        self.stops.append(self.rng.choice([signal.SIGTERM, signal.SIGINT]))
        return ev.StopRequested(self.stops[-1])

    def abort(self):
        self.aborted = True
        return ev.Aborted()

    def send(self, event):
        for action in self.core.step(event, self.now):
            assert self.ending is None, "an action followed Finish"
            getattr(self, f"on_{type(action).__name__.lower()}")(action)
        if self.aborted:
            assert all(process.killed for process in self.present.values())

    def on_openattempt(self, action: act.OpenAttempt):
        assert not (self.stops or self.aborted), "an attempt began after a stop"
        assert not any(process.role.in_group for process in self.present.values()), "two attempts overlap"
        self.attempts.append(action.attempt)
        self.answers = collections.deque([ev.AttemptOpened()])

    def on_spawn(self, action: act.Spawn):
        role = self.plan.role(action.unit.role)
        assert action.unit not in self.present, "a unit was started twice"
        assert action.attempt == self.attempts[-1]
        assert not (role.in_group and self.stops) and not self.aborted
        first_life = action.unit not in self.latest or (
            role.in_group and self.latest[action.unit].attempt < action.attempt
        )
        if first_life and role.on_failure is not OnFailure.RESTART_SELF:
            for earlier in filter(lambda other: self.precedes(other, role), self.plan.roles):
                lives = [self.latest[UnitId(earlier.name, position)] for position in range(earlier.count)]
                assert all(life.ready or life.failed or life.status == 0 for life in lives), "started too early"
        self.present[action.unit] = self.latest[action.unit] = Process(role, action.attempt)

    def precedes(self, earlier, later):
        """Worked out from the roles themselves, and not from the plan's stages."""
        if earlier.kind is not later.kind:
            return KINDS.index(earlier.kind) < KINDS.index(later.kind)
        return any(name == earlier.name or self.precedes(earlier, self.plan.role(name)) for name in later.after)

    def check_stop_order(self, process):
        if not (process.failed or self.aborted):
            later = [other.role.name for other in self.present.values() if self.precedes(process.role, other.role)]
            assert not later, f"{process.role.name} was signalled before {later} had gone"

    def on_terminate(self, action: act.Terminate):
        process = self.present[action.unit]
        assert process.signalled_at is None, "a unit was asked to stop twice"
        self.check_stop_order(process)
        has_reason = self.stops or self.aborted or process.failed or self.count("stage_stopping")
        assert has_reason, "a healthy unit was signalled"
        received = self.stops[0] if self.stops and process.role.kind is Kind.RANK else signal.SIGTERM
        assert action.signal == (process.role.stop_signal or received)
        process.signalled_at = self.now

    def on_linger(self, action: act.Linger):
        assert not self.stops
        assert self.present[action.unit].status == 0

    def on_kill(self, action: act.Kill):
        process = self.present[action.unit]
        hurried = self.stops.count(signal.SIGINT) > 1
        self.check_stop_order(process)
        if not (self.aborted or (hurried and process.role.kind is Kind.RANK)):
            grace = min(process.role.grace, HURRIED_GRACE) if hurried else process.role.grace
            assert self.now >= process.signalled_at + grace, "killed within its grace"
        process.killed = True

    def on_abandon(self, action: act.Abandon):
        assert self.present.pop(action.unit).killed

    def on_examine(self, action: act.Examine):
        self.answers.append(ev.Examined())

    def on_judge(self, action: act.Judge):
        assert not any(process.role.in_group for process in self.present.values())
        suspect = self.latest[action.suspect]
        assert suspect.failed
        culprit = Culprit(cause=Cause.EXIT, message="", exit_code=shell_code(suspect.status or 0) or 1)
        self.answers = collections.deque([ev.Judged(Verdict(culprit, lost_port=self.rng.random() < 0.05))])

    def on_announce(self, action: act.Announce):
        self.announced.append(action.record)
        if isinstance(action.record, j.ProcessNotReady):
            self.present[action.unit].failed = True

    def on_preparestop(self, action: act.PrepareStop):
        if not (self.stops or self.aborted):
            ranks = [life for life in self.latest.values() if life.role.kind is Kind.RANK]
            finished = all(life.status == 0 or life.failed for life in ranks)
            assert finished or self.count("failure_noticed") or self.count("restart_requested"), "a healthy job stopped"

    def on_finish(self, action: act.Finish):
        assert not self.present, "the job ended with processes left"
        self.ending = action.ending
