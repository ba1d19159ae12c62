"""What the leader does for `--on-node-stop wait`."""

import itertools
import signal

from rankwarden.cluster.leader import Leader
from rankwarden.cluster.messages import Board, Offer, Past, Report
from rankwarden.core.records.orders import Position, Stop
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Role
from rankwarden.plan.settings import Settings


def offer(name):
    counts = {"counts_if_first": {"rank": 1}, "counts": {"rank": 1}}
    return Offer(id=name, host=name, address=name, is_replaceable=True, **counts)


class Job:
    def __init__(self, nodes, **conf):
        settings = Settings(nnodes=(nodes, nodes), rdzv_backend="c10d", rdzv_endpoint=("a", 1), rdzv_conf=conf)
        plan = make_plan("job", settings, [Role(name="rank", command=("x",), grace=30)])
        self.board, self.serials = Board(job="job"), itertools.count()
        self.leader = Leader(plan, plan.rendezvous, offer("a"), self.board, ["a"], 0)

    def report(self, name, **fields):
        self.leader.take(Report(node=offer(name), serial=next(self.serials), **fields), 0)
        return self.board_at(0)

    def board_at(self, now):
        self.board = self.leader.decide(now) or self.board
        return self.board


def test_no_round_begins_while_the_node_that_leaves_may_still_be_handing_over_its_state():
    job = Job(2)
    for name in ("a", "b", "replacement"):
        job.report(name)
    job.report("b", position=Position(round=1, stop=Stop(signal.SIGTERM), finished=True), saw_halt=1)
    assert job.report("a", position=Position(round=1), saw_halt=1).round == 1
    job.leader.lose("b")
    assert [site.id for site in job.board_at(0).sites] == ["a", "replacement"]


def test_a_job_that_has_moved_to_another_store_waits_for_as_long_as_one_that_has_not():
    job = Job(3, join_timeout="10", rejoin_timeout="100")
    job.report("a")
    job.report("b", past=Past(job="old", round=1, next_attempt=1, restarts_used=0, named_ports={}))
    assert job.board_at(99).ending is None
    assert job.board_at(100).ending
