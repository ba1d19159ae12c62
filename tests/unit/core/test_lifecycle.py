"""The promises, over random jobs and random orders of events. The simulation checks each action as it comes."""

import collections
import signal
import typing

import pytest

from job_history import FATAL_CODE
from rankwarden.core.lifecycle import restart
from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.lifecycle.restart import STOP_RACE_WINDOW
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records import journal as j
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.outcome import Cause, Culprit, Outcome, Verdict
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, OnFailure, Role
from rankwarden.plan.settings import Settings
from simulation import Simulation


@pytest.mark.parametrize("batch", range(4))
def test_the_promises_hold_in_any_order_of_events(batch):
    outcomes, events = collections.Counter(), set()
    for seed in range(batch * 1000, (batch + 1) * 1000):
        try:
            job = Simulation(seed).run()
            check_ending(job)
            check_journal(job)
            if job.is_healthy:
                check_undisturbed(job)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        outcomes[job.checks.ending.outcome] += 1
        events.update(event.reason if isinstance(event, ev.WillNotExit) else type(event) for event in job.events)
    assert min(outcomes[outcome] for outcome in (Outcome.COMPLETED, Outcome.FAILED, Outcome.STOPPED)) > 100
    assert outcomes[Outcome.PREEMPTED] > 10
    between_nodes = {ev.Ordered, ev.CutOff, ev.Fenced, ev.Stranded}
    assert events == {*typing.get_args(ev.Event), *ev.KillReason} - {ev.WillNotExit, *between_nodes}


def check_ending(job):
    ending, history = job.checks.ending, job.history
    assert (ending.exit_code == 0) == (ending.outcome is Outcome.COMPLETED)
    assert (ending.verdict is not None) == (ending.outcome is Outcome.FAILED)
    if ending.outcome is Outcome.COMPLETED:
        ranks = [life for life in history.latest.values() if life.role.kind is Kind.RANK]
        assert len(ranks) == sum(role.count for role in job.plan.roles if role.kind is Kind.RANK)
        assert all(life.status == 0 or life.role.on_failure is OnFailure.IGNORE for life in ranks)
        assert any(life.status == 0 for life in ranks)
        assert all(life.attempt is history.attempt for life in ranks)
    if ending.outcome is Outcome.STOPPED:
        first_stop = [stop.signal for stop in history.stops[:1]]
        assert ending.exit_code - 128 in (first_stop + [signal.SIGKILL] * history.aborted)


def check_journal(job):
    attempts = job.checks.attempts
    assert job.count("restart_planned") == job.history.restarts <= job.plan.settings.max_restarts
    assert sorted(set(attempts)) == list(range(attempts[-1] + 1))
    assert attempts[-1] <= job.count("restart_planned") + job.count("restart_requested")
    for entry in job.announced:
        if isinstance(entry, j.AttemptFailed) and entry.verdict.culprit.exit_code == FATAL_CODE:
            assert entry.attempt == attempts[-1]


def check_undisturbed(job):
    assert (job.checks.ending.outcome, job.checks.attempts) == (Outcome.COMPLETED, [0])
    assert job.checks.signals_to_live_ranks == 0
    assert job.count("failure_noticed") == 0


RANKS = [UnitId("r", 0), UnitId("r", 1)]


def running_job(**settings):
    core = Lifecycle(make_plan("job", Settings(**settings), [Role(name="r", command=("x",), count=2, grace=1800)]))
    for event in (ev.Begin(), ev.AttemptOpened(), *map(ev.BecameReady, RANKS)):
        core.step(event, 0)
    return core


def feed(core, now, *events):
    actions = (action for event in events for action in core.step(event, now))
    return [action for action in actions if not isinstance(action, act.Announce | act.PrepareStop)]


def all_die(status):
    return [event for rank in RANKS for event in (ev.Exited(rank, status), ev.Emptied(rank))]


def test_a_running_job_has_no_deadline():
    assert running_job().deadline is None


def test_the_kill_comes_exactly_when_the_grace_ends():
    core = running_job()
    feed(core, 10, ev.StopRequested(signal.SIGTERM))
    assert core.deadline == 1810
    assert feed(core, 1809.9, ev.StopRequested(signal.SIGTERM), ev.TimePassed()) == []
    assert feed(core, 1810, ev.TimePassed()) == list(map(act.Kill, RANKS))


def test_ranks_felled_by_the_signal_that_reaches_us_later_are_no_failure():
    core = running_job()
    feed(core, 10, *all_die(-signal.SIGTERM))
    (finish,) = feed(core, 10 + STOP_RACE_WINDOW / 2, ev.StopRequested(signal.SIGTERM))
    assert finish.ending.outcome is Outcome.STOPPED


def test_a_stop_long_after_the_last_failure_does_not_hide_it():
    core = running_job()
    feed(core, 10, ev.Exited(RANKS[0], 3), ev.Examined(), ev.Emptied(RANKS[0]))
    feed(core, 20, ev.StopRequested(signal.SIGTERM), ev.Exited(RANKS[1], 0), ev.Emptied(RANKS[1]))
    (finish,) = feed(core, 20, ev.Judged(Verdict(Culprit(cause=Cause.EXIT, message="", exit_code=3))))
    assert (finish.ending.outcome, finish.ending.exit_code) == (Outcome.FAILED, 3)


def test_a_stop_during_the_back_off_ends_the_job_at_once():
    core = running_job(max_restarts=3)
    failure = [*all_die(1), ev.Examined(), ev.Judged(Verdict(Culprit(cause=Cause.EXIT, message="")))]
    feed(core, 1, *failure, ev.AttemptOpened(), *failure)
    assert core.deadline == 1.25
    (finish,) = feed(core, 1.1, ev.StopRequested(signal.SIGTERM))
    assert finish.ending.outcome is Outcome.STOPPED


def test_a_hosts_deadline_leaves_time_for_the_later_stages():
    sink = UnitId("s", 0)
    roles = [Role(name="s", kind=Kind.SINK, command=("x",), grace=1800), Role(name="r", command=("x",), grace=1800)]
    core = Lifecycle(make_plan("job", Settings(), roles))
    feed(core, 0, ev.Begin(), ev.AttemptOpened(), ev.BecameReady(sink), ev.BecameReady(RANKS[0]))
    feed(core, 100, ev.StopRequested(signal.SIGTERM), ev.HostDeadline(200))
    assert core.deadline == 160
    assert feed(core, 160, ev.TimePassed()) == [act.Kill(RANKS[0])]
    assert feed(core, 161, ev.Exited(RANKS[0], -9), ev.Emptied(RANKS[0])) == [act.Terminate(sink, signal.SIGTERM)]
    assert core.deadline == 200


def test_a_stop_deadline_ends_the_wait_for_a_process_that_was_killed_before_it():
    core = Lifecycle(make_plan("job", Settings(), [Role(name="r", command=("x",), grace=1)]))
    feed(core, 0, ev.Begin(), ev.AttemptOpened(), ev.BecameReady(RANKS[0]), ev.RestartRequested())
    assert feed(core, 1, ev.TimePassed()) == [act.Kill(RANKS[0])]
    feed(core, 2, ev.HostDeadline(10, gone_by=11), ev.StopRequested(signal.SIGTERM))
    assert core.deadline == 11
    assert feed(core, 11, ev.TimePassed())[-1].ending.outcome is Outcome.STOPPED


@pytest.mark.parametrize(("life", "restarts"), [(59, 5), (60, 20)])
def test_a_rank_is_restarted_alone_five_times_unless_it_lives_long(life, restarts):
    role = Role(name="r", command=("x",), grace=1800, on_failure=OnFailure.RESTART_SELF)
    core, now, actions = Lifecycle(make_plan("job", Settings(), [role])), 0, []
    feed(core, now, ev.Begin(), ev.AttemptOpened())
    for _ in range(20):
        actions += feed(core, now + life, ev.BecameReady(RANKS[0]), ev.Exited(RANKS[0], 1), ev.Emptied(RANKS[0]))
        if act.Examine(RANKS[0]) in actions:
            break
        now = core.deadline
        actions += feed(core, now, ev.TimePassed())
    assert actions.count(act.Spawn(RANKS[0], 0)) == restarts


def test_a_long_life_resets_the_back_off():
    budget = restart.RestartBudget(Settings(max_restarts=100, max_backoff=1))
    lives = [1, 1, 1, 1, 1, restart.SHORT_LIFE, 1, 1]
    assert [budget.spend(life, progressed=False) for life in lives] == [0, 0.25, 0.5, 1, 1, 0, 0, 0.25]
    assert budget.spend(1, progressed=True) == 0


def test_a_port_that_is_lost_again_and_again_is_no_longer_excused():
    budget = restart.RestartBudget(Settings())
    verdict = Verdict(Culprit(cause=Cause.EXIT, message=""), lost_port=True)
    assert [budget.excuses(verdict) for _ in range(restart.PORT_RETRIES + 1)][-2:] == [True, False]
