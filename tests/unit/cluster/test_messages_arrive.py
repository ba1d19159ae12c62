"""No message between nodes is dropped: not for its length, nor among many, nor with a leader."""

import msgspec
import pytest

from rankwarden.cluster.codec import Codec
from rankwarden.cluster.messages import Board, Offer, Question, Report
from rankwarden.cluster.node import Node
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.orders import Position
from rankwarden.core.records.outcome import COMPLETED, Cause, Culprit, Verdict, Victim, failed
from rankwarden.core.records.placement import Site
from rankwarden.core.records.stacks import Frame, Snapshot, Thread
from rankwarden.plan.build import make_plan
from rankwarden.plan.model import Role
from rankwarden.plan.settings import Settings

CODEC = Codec("run", None)
MARK = "cut to fit"
QUESTION = Question(asker="b", number=1, what="stacks")


class Wired(Node):
    """A node that keeps what it would write to the store."""

    def __init__(self, name):
        plan = make_plan("job", Settings(nnodes=(2, 2)), [Role(name="rank", command=("x",), grace=1)])
        offer = Offer(id=name, host=name, address=name, counts={"rank": 1}, counts_if_first={"rank": 1})
        super().__init__(plan, plan.rendezvous, "job", CODEC, self, Report(node=offer))
        self.sent, self.boards = [], []

    def send(self, to, text):
        self.sent.append(text)

    def publish(self, text):
        self.boards.append(text)


def leader_of(board=None):
    leader = Wired("a")
    leader.board = board
    leader.on_lead(board and CODEC.encode(board), ["a", "b"], 0.0)
    leader.decide(0.0)
    return leader


def thread(name, depth):
    return Thread(
        name, tuple(Frame("/site-packages/torch/nn/modules/module.py", line, "call") for line in range(depth))
    )


def answer_with(processes, threads, depth):
    stacks = (thread("MainThread", depth), *[thread("pool", depth)] * threads)
    units = (UnitId("rank", rank) for rank in range(processes))
    node = Wired("a")
    node.answer(QUESTION, [Snapshot(unit=u, rank=u.position, pid=1, is_program=True, threads=stacks) for u in units])
    assert MARK in node.sent[0]
    return msgspec.convert(CODEC.decode(node.sent[0]).content, list[Snapshot])


def test_other_threads_are_cut_before_the_main_ones():
    assert [each.main for each in answer_with(8, threads=50, depth=100)] == [thread("", 100).frames] * 8


def test_a_deep_stack_keeps_its_innermost_frames():
    snapshots = answer_with(64, threads=0, depth=900)
    assert [(MARK in each.main[0].file, each.main[-1].line) for each in snapshots] == [(True, 899)] * 64


def test_the_most_processes_that_a_node_can_have_still_give_an_answer():
    assert len(answer_with(10_000, threads=0, depth=2)) == 1000


def test_a_report_of_a_long_fault_is_cut():
    node = Wired("b")
    node.on_board(leader_of().boards[-1], 0.0)
    fault = Culprit(cause=Cause.PREFLIGHT, message="é" * 2**20 + "the end")
    node.tell(Report(node=node.report.node, position=Position(node_fault=fault)), 1.0)
    message = CODEC.decode(node.sent[-1]).position.node_fault.message
    assert MARK in message and message.endswith("the end")


@pytest.mark.sweep
@pytest.mark.parametrize(("traceback", "victims"), [("x" * 2**20, 1), ("x", 50_000)], ids=["traceback", "victims"])
def test_a_board_with_a_long_verdict_is_published_with_all_its_nodes(traceback, victims):
    sites = tuple(Site(id=f"n{node}", host="h", address="h", counts={"rank": 8}) for node in range(2000))
    leader = leader_of(Board(job="job", sites=sites, round=1, ending=COMPLETED))
    culprit = Culprit(cause=Cause.EXCEPTION, message="bad batch", traceback=traceback, exit_code=3)
    leader.leader._board.ending = failed(Verdict(culprit, (Victim("rank", 1),) * victims))
    leader.decide(1.0)
    board = CODEC.decode(leader.boards[-1])
    assert (board.ending.exit_code, board.sites) == (3, sites)
    assert MARK in leader.boards[-1]


def test_many_long_questions_all_reach_the_board():
    leader, node = leader_of(), Wired("b")
    for number in range(100):
        details = {"stack": "x" * 2**21 * (number < 30)}
        node.ask(Question(asker="b", number=number, what="stillness", details=details), 0.0)
        leader.on_mail(node.sent[-1], 0.0)
    leader.decide(0.0)
    assert [each.number for each in CODEC.decode(leader.boards[-1]).questions] == list(range(100))


@pytest.mark.parametrize("reached_the_old_leader", [False, True])
def test_a_question_outlives_its_leader_and_is_posted_once(reached_the_old_leader):
    old, node = leader_of(), Wired("b")
    node.on_board(old.boards[-1], 0.0)
    old.on_mail(node.sent.pop(), 0.0)
    node.ask(QUESTION, 0.0)
    if reached_the_old_leader:
        old.on_mail(node.sent[-1], 0.0)
    old.decide(0.0)
    new = leader_of(CODEC.decode(old.boards[-1]))
    node.sent.clear()
    node.on_board(new.boards[-1], 1.0)
    for text in node.sent:
        new.on_mail(text, 1.0)
    new.decide(1.0)
    assert CODEC.decode(new.boards[-1]).questions == (QUESTION,)


def test_comparisons_of_the_ranks_do_not_pile_up_on_the_board():
    """Other questions stay for a node timeout, which may be a day."""
    leader = leader_of()
    leader.ask(QUESTION, 0.0)
    for number in range(2, 40):
        leader.ask(Question(asker="a", number=number, what=("tracks", "waits")[number % 2]), 0.0)
        leader.decide(0.0)
    assert [each.number for each in CODEC.decode(leader.boards[-1]).questions] == [1, 38, 39]


def test_nor_on_the_board_of_an_earlier_release():
    node, board = Wired("b"), Board(job="job", sites=(Site(id="b", host="h", address="h", counts={"rank": 1}),))
    for number in range(100):
        node.on_board(CODEC.encode(board), 0.0)
        node.sent.clear()
        node.ask(Question(asker="b", number=number, what="tracks"), 0.0)
        board.questions, board.version = (*board.questions, *map(CODEC.decode, node.sent)), board.version + 1
    assert 3 < len(board.questions) < 20
