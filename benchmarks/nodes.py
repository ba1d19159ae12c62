"""Several nodes: recovery time compared with torchrun, and the protocol with many nodes."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from rankwarden.cluster.codec import Codec
from rankwarden.cluster.messages import Offer, Report
from rankwarden.cluster.node import Node
from rankwarden.cluster.stores.helper import STORES
from rankwarden.core.records.orders import Position
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Role
from rankwarden.plan.settings import Settings
from rankwarden.system import linux
from rankwarden.system.ports import Port

from .common import OURS, TORCHRUN, Figure
from .starts import JOBS, faster

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from nodes import etcd_server


@contextlib.contextmanager
def two_nodes(bench, launcher, *flags, count=2):
    """Yields the launchers, and a function that waits for all ranks' first step and returns their pids and the time."""
    port, (reading, writing) = Port(), os.pipe()
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port.number}", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, *flags, JOBS / "ddp.py"]

    def first_steps(ranks):
        reports = []
        while len(reports) < ranks:
            reports += [(line := output.readline()).split()[-2:]] * (b"first step" in line)
        return sorted(int(pid) for pid, _ in reports), max(float(at) for _, at in reports)

    with open(reading, "rb") as output, contextlib.ExitStack() as stack:
        stack.callback(os.close, writing)
        others = [
            subprocess.Popen(list(map(str, command)), env=bench.env, stdout=writing, stderr=-3)
            for _ in range(count - 1)
        ]
        first = stack.enter_context(bench.launch(*command, stdout=writing))
        yield [first, *others], first_steps


def two_node_restart(bench):
    def recoveries(launcher, crashes):
        with two_nodes(bench, launcher, "--nnodes=2", "--nproc-per-node=2", "--max-restarts=9") as (_, first_steps):
            pids, _ = first_steps(4)
            for crash in range(crashes):
                time.sleep(4)
                killed_at = time.monotonic()
                os.kill(pids[crash % 4], signal.SIGKILL)
                pids, stepped = first_steps(4)
                yield stepped - killed_at

    ours = median(recoveries(OURS, 7))
    theirs = median(seconds for _ in range(3) for seconds in recoveries(TORCHRUN, 1))
    yield faster("2 nodes of 2 ranks: SIGKILL to the next step", ours, theirs, 10)


def frozen_node(bench):
    import psutil

    with two_nodes(bench, OURS, "--nnodes=2:3", "--max-restarts=1", count=3) as (launchers, first_steps):
        first_steps(3)
        time.sleep(4)
        trees = [[each := psutil.Process(launcher.pid), *each.children(recursive=True)] for launcher in launchers]
        # Do not freeze the node that serves the store, which has the most connections.
        frozen = min(trees, key=lambda tree: sum(len(each.net_connections()) for each in tree))
        frozen_at = time.monotonic()
        for process in frozen:
            process.suspend()
        seconds = first_steps(2)[1] - frozen_at
        for process in frozen:
            process.kill()
    yield Figure("A node freezes, until the other two make a step", f"{seconds:.1f} s", "", "", "20 s", seconds <= 20)


class SimulatedNode:
    """Runs the real protocol over a real store, for a node whose ranks start and stop instantly."""

    def __init__(self, plan, number, config, events):
        self.id, self.round, self.outgoing = f"1{number:014x}", 0, queue.SimpleQueue()
        config = config | {"id": self.id, "is_host": number == 0}
        self.store = STORES[config["store"]](config, lambda *event: events.put((self, event)))
        offer = Offer(
            id=self.id,
            host=f"node{number}",
            address="127.0.0.1",
            node_rank=number,
            counts_if_first=plan.counts(),
            counts=plan.counts(),
        )
        self.node = Node(plan, plan.rendezvous, "job", Codec("run", "secret"), self, Report(node=offer, ports=(29500,)))

    def send(self, to, text):
        self.outgoing.put(lambda: self.store.send(to, text))

    def publish(self, text):
        self.outgoing.put(lambda: self.store.publish(text))

    def serve(self):
        self.store.open()
        while True:
            self.outgoing.get()()

    def take(self, kind, *values):
        node, now = self.node, time.monotonic()
        if kind == "lead":
            node.on_lead(*values, now)
        for text in values if kind == "mail" else ():
            node.on_mail(text, now)
        if kind == "board" and node.on_board(values[0], now) and (board := node.board).round:
            over = board.halt is not None
            wants_restart = node.index == 1 and board.round == 1 and board.may_start == 2
            position = Position(
                round=board.round, ready=min(board.may_start, 1), halted=over, idle=over, wants_restart=wants_restart
            )
            node.tell(replace(node.report, position=position, saw_halt=board.round * over), now)
            self.round = board.round if board.may_start == 2 else self.round
        node.decide(now)


def simulate(store, port, count):
    """Prints the seconds to agree on a restart, then its store operations: the most of any node, and the leader's."""
    linux.raise_file_limit()
    where = {"rdzv_backend": "c10d", "rdzv_endpoint": ("127.0.0.1", port)}
    plan = make_plan(
        "job", Settings(nnodes=(count, count), **where), [Role(name="rank", command=("x",), grace=1, count=8)]
    )
    config = {
        "store": store,
        "backend": store,
        "host": "127.0.0.1",
        "port": port,
        "options": {},
        "run_id": f"run{count}",
    }
    events = queue.SimpleQueue()
    nodes = [SimulatedNode(plan, number, config | {"timeout": 600, "resume": False}, events) for number in range(count)]
    for each in nodes:
        threading.Thread(target=each.serve, daemon=True).start()
    began, before = None, None
    while not all(each.round == 2 for each in nodes):
        node, event = events.get(timeout=300)
        node.take(*event)
        if began is None and nodes[1].round == 1:
            began, before = time.monotonic(), [each.store.operations for each in nodes]
    seconds = time.monotonic() - began
    used = {each: each.store.operations - earlier for each, earlier in zip(nodes, before, strict=True)}
    print(
        seconds,
        *(max(used[each] for each in nodes if bool(each.node.leader) == leads) for leads in (False, True)),
        flush=True,
    )
    os._exit(0)


def many_nodes(bench):
    def simulated(store, port, count):
        program = f"from benchmarks.nodes import simulate; simulate({store!r}, {port}, {count})"
        return list(
            map(float, subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.DEVNULL).split())
        )

    with etcd_server(bench.folder) as etcd_port:
        for title, store in (("TCPStore", "tcp"), ("etcd", "etcd")):
            few, many = (
                simulated(store, etcd_port if store == "etcd" else Port().number, count) for count in (16, 256)
            )
            yield Figure(
                f"{title}, 256 nodes (and 16): agreeing on a restart", f"{many[0]:.2f} s", f"{few[0]:.2f} s", ""
            )
            for who, field, target in (("any other node", 1, "no growth"), ("the leader", 2, "")):
                flat = not target or many[field] <= few[field] * 1.25
                yield Figure(
                    f"{title}: store operations of {who}", f"{many[field]:.0f}", f"{few[field]:.0f}", "", target, flat
                )


BENCHMARKS = [two_node_restart, frozen_node, many_nodes]
