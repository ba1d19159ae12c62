"""What a node reports, and what a new board means for it."""

import signal

import pytest

from rankwarden.cluster.messages import Board, NodeEvidence, Offer
from rankwarden.cluster.reporting import Reporter, awaits_the_leader, must_fence, orders_ending_last_round
from rankwarden.core.records.orders import Failure, Halt, Orders, Position, RestartDecision, Stop
from rankwarden.core.records.outcome import Cause, Culprit, Verdict

OFFER = Offer(id="a", host="a", address="a", counts_if_first={}, counts={})
CULPRIT = Culprit(cause=Cause.EXIT, message="")
STOP, FAILURE = Stop(signal.SIGTERM), Failure(None, 0)


def board(number=2, **fields):
    return Board(job="job", round=number, **fields)


@pytest.mark.parametrize(
    ("before", "after", "is_fenced"),
    [
        (None, board(), False),
        (board(), board(), False),
        (board(), board(halt=Halt.FAILURE, lost=("b",)), False),
        (board(), board(halt=Halt.FAILURE, lost=("a",)), True),
        (None, board(halt=Halt.FAILURE, lost=("a",)), True),
        # The board that listed this node as lost was skipped.
        (board(), board(3), True),
    ],
)
def test_a_group_is_killed_only_once_the_others_no_longer_wait_for_it(before, after, is_fenced):
    assert must_fence("a", before, after) is is_fenced


def test_a_board_that_begins_a_round_first_ends_the_last():
    decision = RestartDecision(attempt=1, verdict=Verdict(CULPRIT), restart=2)
    orders = Orders(round=3, counts={"rank": 1}, may_start=1, decision=decision, decided_round=2)
    assert orders_ending_last_round(board(), board(3), orders) == Orders(decision=decision, decided_round=2)
    assert orders_ending_last_round(board(3), board(3), orders) is None
    assert orders_ending_last_round(None, board(3), orders) is None


@pytest.mark.parametrize(
    ("position", "latest", "is_waiting"),
    [
        (Position(), None, False),
        (Position(stop=STOP), None, True),
        (Position(round=2), board(), False),
        (Position(round=2, stop=STOP), board(), True),
        (Position(round=2, failure=FAILURE), board(), True),
        (Position(round=2, node_fault=CULPRIT), board(), True),
        (Position(round=1, failure=FAILURE), board(), False),
        (Position(round=2, failure=FAILURE), board(halt=Halt.FAILURE), False),
        (Position(round=2, stop=STOP), board(dismissed=("a",)), False),
    ],
)
def test_a_node_awaits_the_leader_only_while_its_stop_or_failure_is_unanswered(position, latest, is_waiting):
    assert awaits_the_leader("a", position, latest) is is_waiting


def test_evidence_is_collected_once_when_the_group_is_gone_and_sent_until_the_decision():
    collected = []

    def collect():
        collected.append(NodeEvidence(evidence=(), still_for=len(collected)))
        return collected[-1]

    def evidence(position, latest):
        return reporter.report(OFFER, position, latest, (), has_ranks=False).node_evidence

    reporter, failed = Reporter(collect), board(halt=Halt.FAILURE)
    assert evidence(Position(round=2, idle=False), failed) is None
    assert evidence(Position(round=1), failed) is None
    assert evidence(Position(round=2), board(halt=Halt.CHANGE)) is None
    assert [evidence(Position(round=2), failed) for _ in range(2)] == collected * 2
    assert evidence(Position(round=2), board(halt=Halt.FAILURE, decided_round=2)) is None
    assert evidence(Position(round=3), board(3, halt=Halt.FAILURE)).still_for == 1


def test_ranks_are_reported_as_holding_only_after_a_halt_and_only_in_their_round():
    def holding(latest, has_ranks=True):
        report = reporter.report(OFFER, Position(round=latest.round), latest, (5000,), has_ranks)
        assert (report.ports, report.saw_halt) == ((5000,), latest.round if latest.halt else 0)
        return report.holding

    reporter, halted = Reporter(lambda: NodeEvidence(evidence=())), board(halt=Halt.STOP)
    assert (holding(halted), holding(halted, has_ranks=False)) == (None, 0)
    reporter.hold(2, 17)
    assert (holding(board()), holding(halted), holding(halted, has_ranks=False)) == (None, 17, 17)
    assert holding(board(3, halt=Halt.STOP)) is None
