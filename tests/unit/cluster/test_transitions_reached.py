"""The two simulations use every row of the transition table, with scripts for what they seldom or never inject."""

import signal

import pytest

from cluster_simulation import World
from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.lifecycle.table import TRANSITIONS, Nodes, State, StateMachine
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.orders import Halt, Orders
from rankwarden.core.records.outcome import Cause, Culprit, Outcome, Verdict
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, Role
from rankwarden.plan.settings import Settings
from simulation import Simulation

SINK, RANK = UnitId("sink", 0), UnitId("rank", 0)
ROLES = [Role(name="sink", kind=Kind.SINK, command=("x",), grace=30), Role(name="rank", command=("x",), grace=30)]
TWO_NODES = Settings(nnodes=(2, 2), rdzv_backend="etcd", rdzv_endpoint=("store", 1), rdzv_id="run")


@pytest.fixture
def fired(monkeypatch):
    """Collects each change of state, as (from, trigger, to)."""
    changes, fire = set(), StateMachine.fire

    def recording(machine, trigger):
        source = machine.state
        if has_row := fire(machine, trigger):
            changes.add((source, trigger, machine.state))
        return has_row

    monkeypatch.setattr(StateMachine, "fire", recording)
    return changes


def rows_for(nodes):
    rows = (row for row in TRANSITIONS if row[-1] in (nodes, Nodes.ANY))
    return {(source, trigger, target) for sources, trigger, target, _ in rows for source in sources}


def test_every_row_for_one_node_is_reached(fired):
    stop_before_the_start(Settings())
    fail_a_sink_during_a_back_off()
    assert_reached(rows_for(Nodes.ONE), fired, Simulation)


def test_every_row_for_several_nodes_is_reached(fired):
    stop_before_the_start(TWO_NODES)
    fail_a_sink_between_rounds(State.WAITING)
    fail_a_sink_between_rounds(State.OPENING)
    assert_reached(rows_for(Nodes.SEVERAL), fired, World)


def assert_reached(rows, fired, simulation):
    for seed in range(1000):
        simulation(seed).run()
        if fired == rows:
            return
    raise AssertionError(f"never reached: {rows - fired}")


def stop_before_the_start(settings):
    core = Lifecycle(make_plan("job", settings, ROLES))
    *announced, finish = core.step(ev.StopRequested(signal.SIGTERM), 0)
    assert all(isinstance(action, act.Announce) for action in announced)
    assert finish.ending.outcome is Outcome.STOPPED
    assert core.step(ev.Begin(), 0) == []


def fail_a_sink_during_a_back_off():
    core = Lifecycle(make_plan("job", Settings(max_restarts=2), ROLES))
    judged = ev.Judged(Verdict(Culprit(cause=Cause.EXIT, message="")))
    attempt = [ev.AttemptOpened(), ev.BecameReady(SINK), ev.Exited(RANK, 1), ev.Examined(), ev.Emptied(RANK), judged]
    for event in (ev.Begin(), *attempt, *attempt):
        core.step(event, 0)
    assert (core.state, core.deadline) == (State.WAITING, 0.25)
    assert act.Examine(SINK) in core.step(ev.Exited(SINK, 1), 0.1)
    core.step(ev.Examined(), 0.1)
    assert act.Judge(SINK, timed_out=False) in core.step(ev.Emptied(SINK), 0.1)
    assert core.step(judged, 0.1)[-1].ending.outcome is Outcome.FAILED


def fail_a_sink_between_rounds(state):
    def orders(number, **fields):
        return ev.Ordered(Orders(round=number, counts={"sink": 1, "rank": 1}, may_start=1, **fields))

    core = Lifecycle(make_plan("job", TWO_NODES, ROLES))
    events = [ev.Begin(), orders(1), ev.AttemptOpened(), ev.BecameReady(SINK), orders(1, halt=Halt.CHANGE)]
    for event in events + [orders(2)] * (state is State.OPENING):
        core.step(event, 0)
    assert core.state is state
    assert act.Examine(SINK) in core.step(ev.Exited(SINK, 1), 1)
    assert (core.position.failure.suspect, core.position.idle) == (SINK, False)
