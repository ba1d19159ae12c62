"""On several nodes it is the leader that keeps the restart budget, the back-off and the fatal codes."""

import pytest

from rankwarden.cluster.leader import Leader
from rankwarden.cluster.messages import Board, NodeEvidence, Offer, Report
from rankwarden.core.records.evidence import Evidence
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.orders import Failure, Position
from rankwarden.core.records.outcome import Outcome
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Role
from rankwarden.plan.settings import Settings

RANK = UnitId("rank", 0)
OFFERS = [Offer(id=name, host=name, address=name, counts_if_first={"rank": 1}, counts={"rank": 1}) for name in "ab"]


class TwoNodes:
    def __init__(self, **settings):
        where = {"nnodes": (2, 2), "rdzv_backend": "etcd", "rdzv_endpoint": ("store", 1), "rdzv_id": "run"}
        self.plan = make_plan("job", Settings(**where, **settings), [Role(name="rank", command=("x",), grace=30)])
        self.board, self.now, self.serial = Board(job="job"), 0.0, 0
        self.elect()
        self.report(position=Position())

    def elect(self):
        self.leader = Leader(self.plan, self.plan.rendezvous, OFFERS[0], self.board, ["a", "b"], self.now)

    def report(self, **fields):
        self.serial += 1
        for offer in OFFERS:
            self.leader.take(Report(node=offer, serial=self.serial, sent_at=self.now, **fields), self.now)
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.board = self.leader.decide(self.now) or self.board

    def fail(self, code=1, final=None, progressed=False):
        failure = Failure(RANK, self.now, final=final, examined=True, explained=True)
        position = Position(round=self.board.round, failure=failure, halted=True, progressed=progressed)
        evidence = NodeEvidence(evidence=(Evidence(unit=RANK, rank=0, status=code, exited_at=self.now),))
        self.report(position=position, saw_halt=self.board.round, node_evidence=evidence)


@pytest.mark.parametrize("leader_changes", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 3])
def test_the_group_is_restarted_exactly_as_often_as_allowed(budget, leader_changes):
    job = TwoNodes(max_restarts=budget)
    for attempt in range(budget + 1):
        assert (job.board.attempt, job.board.halt, job.board.ending) == (attempt, None, None)
        if leader_changes:
            job.elect()
        job.fail(code=3, progressed=True)
    assert (job.board.attempt, job.board.ending.outcome, job.board.ending.exit_code) == (budget, Outcome.FAILED, 3)


@pytest.mark.parametrize("failure", [{"code": 42}, {"final": "rank has on_failure = stop-job"}])
def test_a_fatal_failure_is_not_retried(failure):
    job = TwoNodes(max_restarts=3, fatal_exit_codes=(42,))
    job.fail(**failure)
    assert (job.board.round, job.board.ending.outcome) == (1, Outcome.FAILED)


def test_short_lives_wait_longer_each_time():
    job = TwoNodes(max_restarts=9)
    job.fail()
    for attempt, delay in [(1, 0.25), (2, 0.5), (3, 1)]:
        job.fail()
        assert job.leader.deadline == job.now + delay
        job.wait(delay * 0.75)
        assert job.board.attempt == attempt
        job.wait(delay * 0.25)
        assert job.board.attempt == attempt + 1
    job.wait(10)
    job.fail()
    assert job.board.attempt == 5
