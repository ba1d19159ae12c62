"""A simulated machine for the core: random jobs, and random events in random order.

`job_history.py` works out what the events call for, and `action_checks.py` holds the core to that.
"""

import collections
import random
import signal

from action_checks import KINDS, ActionChecks
from job_history import FATAL_CODE, History
from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records.identity import ProcessId
from rankwarden.core.records.journal_format import event_of
from rankwarden.core.records.outcome import Cause, Culprit, Verdict, shell_code
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, OnFailure, Readiness, Role
from rankwarden.plan.settings import Settings

STOPS = [
    *[ev.StopRequested(signal.SIGTERM), ev.StopRequested(signal.SIGINT)] * 3,
    ev.StopRequested(signal.SIGTERM, by_command=True),
    ev.StopRequested(signal.SIGUSR1, preempted=True),
]
EXIT_STATUSES = [0, 1, 1, 1, 1, 1, 3, FATAL_CODE, -signal.SIGKILL, -signal.SIGTERM]
#: How often processes fail, and how often requests come. Without a mix, a stop would end most jobs early.
TROUBLES = [(0, 0), (0, 0), (0.1, 0.1), (1, 1), (1, 0.03), (0.03, 1), (4, 0)]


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
                on_failure=usual if rng.random() < 0.6 else rng.choice(list(OnFailure)),
            )
        )
    rng.shuffle(roles)
    settings = Settings(
        max_restarts=rng.randint(0, 4), max_backoff=rng.choice([0.3, 30]), fatal_exit_codes=(FATAL_CODE,)
    )
    return make_plan("job", settings, roles)


class Simulation:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.plan = random_plan(self.rng)
        self.core = Lifecycle(self.plan)
        self.history = History(self.plan)
        self.checks = ActionChecks(self.history)
        self.now = 0.0
        self.answers = collections.deque()
        #: Only for checking the journal. No announcement is taken as a reason for anything.
        self.announced = []
        self.events = []
        self.faults, self.requests = self.rng.choice(TROUBLES)

    @property
    def is_healthy(self):
        return not (self.faults or self.requests)

    def run(self):
        self.send(ev.Begin())
        for _ in range(5000):
            if self.checks.ending:
                return self
            self.send(self.next_event())
        raise AssertionError("the job never ended")

    def count(self, event):
        return sum(event_of(type(each)) == event for each in self.announced)

    def send(self, event):
        self.events.append(event)
        self.history.take(event, self.now)
        for action in self.core.step(event, self.now):
            self.checks.check(action)
            self.prepare_answer(action)
        self.checks.check_nothing_is_missing(self.core.deadline)

    def prepare_answer(self, action):
        rng = self.rng
        match action:
            case act.Announce(record):
                self.announced.append(record)
            case act.OpenAttempt():
                refused = ev.AttemptRefused(Verdict(Culprit(cause=Cause.PREFLIGHT, message="")))
                self.answers = collections.deque([refused if rng.random() < self.faults / 30 else ev.AttemptOpened()])
            case act.Examine():
                self.answers.append(ev.Examined(explained=rng.random() < 0.5))
            case act.Judge(suspect):
                code = shell_code(self.history.latest[suspect].status or 0) or 1
                culprit = Culprit(cause=Cause.EXIT, message="", exit_code=code)
                verdict = Verdict(culprit, lost_port=rng.random() < 0.08, warm_start_differed=rng.random() < 0.05)
                self.answers = collections.deque([ev.Judged(verdict)])

    def next_event(self):
        rng, failure = self.rng, self.history.failure
        choices = [(10, self.answers.popleft)] if self.answers else []
        # The runtime answers Judge before it takes any news of a process.
        if not (failure and failure.is_being_judged):
            for process in self.history.present.values():
                choices += self.choices_for(process)
            if self.core.deadline is not None and not (self.is_healthy and self.some_process_is_starting):
                choices.append((0.1 + max(self.faults, self.requests), self.reach_deadline))
            assert any(choice[0] for choice in choices), "the job is waiting for something that cannot come"
            choices += [(0.5, self.harmless_event), (self.faults * 0.3, self.will_not_exit)]
        choices.append((self.requests * (2 if self.history.stops else 0.7), self.request))
        if self.history.waits_until is not None and not failure:
            # Only jobs with few requests get as far as a back-off, so few requests would come during one.
            choices.append((2, self.request))
        self.now += rng.choice([0, 0.001, 0.1])
        _, make, *arguments = rng.choices(choices, [choice[0] for choice in choices])[0]
        return make(*arguments)

    @property
    def some_process_is_starting(self):
        return any(process.is_starting for process in self.history.present.values())

    def choices_for(self, process):
        """Each is a weight, a function that makes an event, and its arguments."""
        unit = process.unit
        if process.status is not None:
            return [(3, ev.Emptied, unit)]
        # Sinks fail less while the group runs, so that some live to fail between two attempts.
        share = 0.4 if process.role.in_group else 0.1 if self.history.has_group or not self.history.restarts else 1
        choices = [(self.faults * share, self.fail, process)]
        if not process.is_undisturbed or process.awaits_exit_code:
            choices.append((3, self.end, process))
        if process.said_ready:
            choices.append((1 if process.is_rank else 0.02, ev.Exited, unit, 0))
        else:
            choices.append((10, self.become_ready, process))
        return choices

    def become_ready(self, process):
        process.said_ready = True
        return ev.BecameReady(process.unit)

    def end(self, process):
        return ev.Exited(process.unit, self.rng.choice([0, 1, FATAL_CODE, -signal.SIGTERM]))

    def fail(self, process):
        if self.rng.random() < 0.3:
            return ev.Faulted(process.unit, is_exiting=self.rng.random() < 0.5)
        return ev.Exited(process.unit, self.rng.choice(EXIT_STATUSES))

    def will_not_exit(self):
        # The unit may have gone by the time the report comes.
        process = ProcessId(self.rng.choice(self.history.units), pid=1000)
        return ev.WillNotExit(process, self.rng.choice(list(ev.KillReason)))

    def harmless_event(self):
        """None of these may stop a job that is running."""
        rng = self.rng
        live = [each for each in self.history.present.values() if each.status is None]
        events = [ev.Progressed(), ev.TimePassed(), ev.ForwardRequested(signal.SIGUSR2, rng.random() < 0.5)]
        events += [ev.WaitingForDeadPeer(each.unit) for each in live if each.is_rank][:2]
        events += [ev.WindingDown(each.unit) for each in live if each.is_settled and not each.is_rank][-2:]
        event = rng.choice(events)
        if isinstance(event, ev.TimePassed):
            # Up to just before the next thing that is due, so that a core that acts early is seen to.
            moments = [at for at, _, _ in self.history.timers()] + [self.history.waits_until or self.now + 100]
            if not (self.is_healthy and self.some_process_is_starting):
                self.now = max(self.now, min(moments) - 0.01)
        return event

    def request(self):
        rng = self.rng
        events = [rng.choice(STOPS), ev.RestartRequested(), ev.HostDeadline(self.now + rng.choice([0, 2, 40]))]
        return rng.choices([*events, ev.Aborted()], [15, 10, 4, 1])[0]

    def reach_deadline(self):
        self.now = max(self.now, self.core.deadline)
        return ev.TimePassed()
