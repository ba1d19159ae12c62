"""Several nodes' cores and the real protocol between them, with random faults and every message delayed at random."""

import collections
import random
import signal

import pytest
from msgspec.structs import replace

from rankwarden.cluster.codec import Codec
from rankwarden.cluster.messages import NodeEvidence, Offer, Report
from rankwarden.cluster.node import Node
from rankwarden.cluster.stores.base import LEADER
from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records.evidence import Evidence
from rankwarden.core.records.orders import Halt
from rankwarden.core.records.outcome import Outcome
from rankwarden.core.records.placement import Placement
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, OnFailure, Role
from rankwarden.plan.settings import Settings

KINDS = list(Kind)


class Machine:
    def __init__(self, world, number):
        self.world, self.id, self.core = world, f"n{number}", Lifecycle(world.plan)
        self.inbox, self.answers, self.outgoing = collections.deque(), collections.deque(), collections.deque()
        #: Unit -> what it is doing: starting, running, stopping or exited.
        self.units, self.statuses, self.ending, self.obeyed = {}, {}, None, None
        counts = {"counts_if_first": world.plan.counts(), "counts": world.plan.counts(first_node=False)}
        report = Report(node=Offer(id=self.id, host=self.id, address=self.id, node_rank=number, **counts))
        self.node = Node(world.plan, world.plan.rendezvous, "job", Codec("run", "secret"), self, report)
        self.post(ev.Begin())

    def send(self, to, text):
        assert to == LEADER
        self.outgoing.append(text)

    def publish(self, text):
        self.world.board = text
        for machine in self.world.living:
            machine.inbox.append(("board", text))

    def read(self):
        kind, *values = self.inbox.popleft()
        now = self.world.now
        if kind == "board" and self.node.on_board(values[0], now):
            self.obeyed = self.node.board
            self.post(ev.Ordered(self.node.orders))
        elif kind != "board":
            getattr(self.node, f"on_{kind}")(*values, *[now] * (kind != "gone"))
        self.node.decide(now)

    def post(self, event):
        for action in self.core.step(event, self.world.now):
            self.carry_out(action)
        board, position, node_evidence = self.obeyed, self.core.position, None
        if board and board.halt is Halt.FAILURE and position.idle and position.round == board.round:
            placement = Placement(board.sites, self.node.index)
            evidence = (
                Evidence(unit=placement.in_job(u), rank=0, status=s, exited_at=0) for u, s in self.statuses.items()
            )
            node_evidence = NodeEvidence(evidence=tuple(evidence))
        saw_halt = board.round if board and board.halt else 0
        self.node.tell(
            replace(self.node.report, position=position, saw_halt=saw_halt, node_evidence=node_evidence), self.world.now
        )
        self.node.decide(self.world.now)

    def carry_out(self, action):
        world = self.world
        match action:
            case act.OpenAttempt(attempt):
                self.statuses = {}
                self.answers.append(ev.AttemptOpened())
                assert world.attempts.setdefault(self.obeyed.round, attempt) == attempt
            case act.Spawn(unit, _):
                if world.plan.role(unit.role).in_group:
                    rounds = {m.core.position.round for m in world.living if m.has(Kind.RPC, Kind.RANK)}
                    assert rounds <= {self.obeyed.round}, "two groups are alive"
                self.units[unit] = "starting"
            case act.Terminate(unit, _) | act.Kill(unit):
                later = KINDS[KINDS.index(world.plan.role(unit.role).kind) + 1 :]
                is_member = self.node.index is not None
                assert not (is_member and any(m.has(*later) for m in world.living)), "the stop order is broken"
                self.units[unit] = "exited" if self.units[unit] == "exited" else "stopping"
            case act.Examine():
                self.answers.append(ev.Examined(world.rng.random() < 0.5))
            case act.Finish(ending):
                assert not self.units
                self.ending = ending

    def has(self, *kinds):
        return any(self.world.plan.role(unit.role).kind in kinds for unit in self.units)

    def move(self, unit):
        state, rng, kind = self.units[unit], self.world.rng, self.world.plan.role(unit.role).kind
        if state == "starting":
            self.units[unit] = "running"
            self.post(ev.BecameReady(unit))
        elif state == "exited":
            del self.units[unit]
            self.post(ev.Emptied(unit))
        elif state == "stopping" or (kind is Kind.RANK and rng.random() < 0.1):
            self.units[unit], self.statuses[unit] = (
                "exited",
                int(state == "running" and rng.random() < self.world.trouble),
            )
            self.post(ev.Exited(unit, self.statuses[unit]))


class World:
    """The store is as etcd: it outlives any node, and the first living one leads."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        roles = [
            Role(
                name="sink",
                kind=Kind.SINK,
                command=("x",),
                grace=1e6,
                on_failure=OnFailure.RESTART_SELF,
                first_node_only=rng.random() < 0.5,
            ),
            Role(name="server", kind=Kind.RPC, command=("x",), grace=1e6),
            Role(name="rank", command=("x",), grace=1e6, count=rng.randint(1, 2)),
        ]
        fewest = rng.randint(1, 3)
        most = max(2, fewest + rng.randint(0, 1))
        where = {"rdzv_backend": "etcd", "rdzv_endpoint": ("store", 1), "rdzv_id": "run"}
        self.plan = make_plan(
            "job", Settings(nnodes=(fewest, most), max_restarts=rng.randint(0, 3), **where), roles[rng.randint(0, 2) :]
        )
        self.now, self.board, self.attempts, self.trouble = 0.0, None, {}, rng.choice([0, 0.1, 0.5])
        self.living = [Machine(self, number) for number in range(most + rng.randint(0, 1))]
        self.ended, self.signalled = [], set()
        self.elect()

    def elect(self):
        for machine in self.living[:1]:
            machine.inbox.append(("lead", self.board, [each.id for each in self.living]))

    def remove(self, machine):
        was_leader = machine is self.living[0]
        while machine.outgoing and not was_leader:
            self.deliver(machine)
        self.living.remove(machine)
        self.elect() if was_leader else self.living[0].inbox.append(("gone", machine.id))

    def deliver(self, machine):
        self.living[0].inbox.append(("mail", machine.outgoing.popleft()))

    def run(self):
        for _ in range(50_000):
            if not self.living:
                return self
            self.now += 0.01
            self.turn(self.rng.choice(self.living), self.rng.random())
        raise AssertionError("the job never ended")

    def turn(self, machine, luck):
        leader, has_begun = machine.node.leader, all(each.obeyed and each.obeyed.round for each in self.living)
        if luck < self.trouble / 300 and has_begun:
            self.remove(machine)
        elif luck < self.trouble / 100 and has_begun and not machine.ending:
            self.signalled.add(machine)
            machine.post(ev.StopRequested(signal.SIGTERM))
        elif luck < self.trouble / 50:
            machine.post(ev.RestartRequested())
        elif machine.inbox and luck < 0.5:
            machine.read()
        elif machine.outgoing and luck < 0.7:
            self.deliver(machine)
        elif machine.answers:
            machine.post(machine.answers.popleft())
        elif machine.units:
            machine.move(self.rng.choice(sorted(machine.units)))
        elif machine.ending and not (leader and machine.obeyed.ending and leader.is_needed):
            self.ended.append(machine)
            self.remove(machine)
        if (
            leader
            and machine in self.living
            and leader.deadline
            and not any(m.inbox or m.outgoing for m in self.living)
        ):
            self.now = max(self.now, min(leader.deadline, self.now + 5))
            machine.node.decide(self.now)


@pytest.mark.parametrize("batch", range(2))
def test_nodes_keep_one_group_one_order_and_one_outcome(batch):
    outcomes = collections.Counter()
    for seed in range(batch * 400, (batch + 1) * 400):
        try:
            world = World(seed).run()
            stayers = [machine for machine in world.ended if machine.obeyed.ending and machine not in world.signalled]
            assert len({machine.ending for machine in stayers}) <= 1
            assert all(machine.obeyed.restarts_used <= world.plan.settings.max_restarts for machine in stayers)
            assert all(machine in world.signalled or machine in stayers for machine in world.ended)
            assert world.trouble or {machine.ending.outcome for machine in world.ended} == {Outcome.COMPLETED}
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        outcomes.update(machine.ending.outcome for machine in stayers[:1])
    assert min(outcomes[outcome] for outcome in (Outcome.COMPLETED, Outcome.FAILED, Outcome.STOPPED)) > 10
