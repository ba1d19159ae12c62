"""Several nodes and a store, with random faults and partitions, and every message delayed at random."""

import itertools
import math
import random
import signal

from cluster_checks import ClusterChecks
from rankwarden.core.records import events as ev
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Kind, OnFailure, Role
from rankwarden.plan.settings import Settings
from simulated_node import Machine
from simulated_store import Store

TIMEOUT = 30.0
#: Far longer than the timeout, so that only a fence ends a rank that ignores SIGTERM in time.
GRACE = 4 * TIMEOUT
#: In timeouts. A node stops its group after 0.7 of one, and its last renewal may be 1/15 of one old.
SHORT_PARTITIONS = (0.1, 0.4, 0.6)
ANY_PARTITIONS = (0.5, 0.75, 0.9, 0.97, 1.2, 2, 10)


def random_plan(rng, on_node_stop):
    sink = {"on_failure": OnFailure.RESTART_SELF, "first_node_only": rng.random() < 0.5}
    roles = [
        Role(name="sink", kind=Kind.SINK, command=("x",), grace=GRACE, **sink),
        Role(name="server", kind=Kind.RPC, command=("x",), grace=GRACE),
        Role(name="rank", command=("x",), grace=GRACE, count=rng.randint(1, 2)),
    ]
    fewest = rng.randint(1, 3)
    settings = Settings(
        nnodes=(fewest, max(2, fewest + rng.randint(0, 1))),
        max_restarts=rng.randint(0, 3),
        node_timeout=TIMEOUT,
        on_node_stop=on_node_stop,
        rdzv_backend="etcd",
        rdzv_endpoint=("store", 1),
        rdzv_id="run",
        rdzv_conf={"rejoin_timeout": "90"},
    )
    return make_plan("job", settings, roles[rng.randint(0, 2) :])


class World:
    def __init__(self, seed, on_node_stop="stop"):
        rng = self.rng = random.Random(seed)
        self.plan, self.store, self.now = random_plan(rng, on_node_stop), Store(TIMEOUT), 0.0
        self.trouble = rng.choice([0, 0.1, 0.5])
        self.partitions = rng.choice([(), (), SHORT_PARTITIONS, ANY_PARTITIONS, ANY_PARTITIONS])
        self.partitions_left = rng.randint(1, 3) if self.partitions else 0
        self.longest_life = 3 * TIMEOUT if self.partitions else 0.5
        self.ignored_sigterms = rng.choice([0, 0.7]) if self.partitions else 0
        self.lost_ports = rng.choice([0, 0.5])
        self.ports = itertools.count(1024)
        self.checks = ClusterChecks(self)
        self.living = [Machine(self, number) for number in range(self.plan.rendezvous.most + rng.randint(0, 1))]
        self.machines, self.ended = {machine.id: machine for machine in self.living}, []
        self.store.join(self.living, self.now)

    @property
    def is_healthy(self):
        return not self.trouble and self.partitions != ANY_PARTITIONS

    def run(self):
        for _ in range(20_000):
            if not self.living:
                return self
            self.turn()
        raise AssertionError("the job never ended")

    def turn(self):
        moves = [move for machine in self.living for move in self.moves_of(machine)]
        if moves:
            make, *arguments = self.rng.choice(moves)
            make(*arguments)
            self.now += 0.01
        else:
            expiries = (self.store.heard_at[each] + TIMEOUT for each in self.store.members)
            self.now = min([*(machine.next_timer for machine in self.living), *expiries])
            assert self.now < math.inf, "the job is waiting for something that cannot come"
        self.store.expire(self.now)
        for machine in self.living:
            machine.on_time()
        if self.living and all(each.obeyed and each.obeyed.round for each in self.living):
            self.inject(self.rng.choice(self.living), self.rng.random())

    def moves_of(self, machine):
        if machine.is_connected and machine.id in self.store.members:
            if machine.inbox:
                yield (machine.read,)
            if machine.outgoing:
                yield (machine.deliver,)
        if machine.answers:
            yield (lambda: machine.post(machine.answers.popleft()),)
        yield from ((machine.move, unit) for unit, process in machine.units.items() if machine.can_move(process))
        if machine.may_leave:
            yield self.leave, machine

    def inject(self, machine, luck):
        if luck < self.trouble / 200:
            self.checks.crashed.add(machine)
            self.living.remove(machine)
            # A store may see the connection close, or else has to wait for the timeout.
            if machine.is_connected and machine.id in self.store.members and self.rng.random() < 0.7:
                self.store.remove(machine.id)
        elif luck < self.trouble / 70 and not machine.ending:
            self.checks.signalled.add(machine)
            machine.post(ev.StopRequested(signal.SIGTERM, by_command=self.rng.random() < 0.1))
        elif luck < self.trouble / 40 and machine.opened:
            self.checks.rounds_to_restart.add(machine.opened.round)
            machine.post(ev.RestartRequested())
        elif luck > 0.96 and self.partitions_left and machine.answered_at >= machine.heals_at:
            self.partitions_left -= 1
            machine.heals_at = self.now + self.rng.choice(self.partitions) * TIMEOUT
            if self.rng.random() < 0.5:
                # The store heard one more renewal, whose answer was lost.
                self.store.renew(machine.id, self.now)

    def leave(self, machine):
        self.living.remove(machine)
        self.ended.append(machine)
        if machine.is_connected and not machine.is_cut_off and machine.id in self.store.members:
            while machine.outgoing:
                machine.deliver()
            self.store.remove(machine.id)
        board = machine.obeyed
        if self.plan.settings.on_node_stop == "wait" and machine.id in board.dismissed and len(self.living):
            self.replace(machine)

    def replace(self, machine):
        new = Machine(self, machine.node.report.node.node_rank, f"r{len(self.machines)}")
        self.machines[new.id] = new
        self.living.append(new)
        self.store.join([new], self.now)
