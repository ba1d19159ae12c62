"""Between a node's lifecycle and the protocol: what the node reports, and what a new board means for it."""

from collections.abc import Callable

from msgspec.structs import replace

from ..core.records.orders import Halt, Orders, Position
from .messages import Board, NodeEvidence, Offer, Past, Report


class Reporter:
    """`collect_evidence` is called at most once in a round, when the round has failed and the group is gone."""

    def __init__(self, collect_evidence: Callable[[], NodeEvidence]) -> None:
        self._collect_evidence = collect_evidence
        # Each holds the latest round only.
        self._evidence: dict[int, NodeEvidence] = {}
        self._most_calls: dict[int, int] = {}
        self.past: Past | None = None

    def remember(self, board: Board) -> None:
        """For the last board of a store that has gone. One in which no round began adds nothing."""
        if board.round > (self.past.round if self.past else 0):
            self.past = board.past

    def hold(self, round_number: int, most_calls: int) -> None:
        """For `should_stop`: this node's ranks wait to be told at which call to stop."""
        self._most_calls = {round_number: most_calls}

    def report(
        self, offer: Offer, position: Position, board: Board | None, ports: tuple[int, ...], has_ranks: bool
    ) -> Report:
        """`board` is the last one that the lifecycle was given orders from."""
        saw_store_leave = board is not None and board.store_leaves
        report = Report(node=offer, position=position, ports=ports, saw_store_leave=saw_store_leave, past=self.past)
        if board is None or board.halt is None:
            return report
        is_undecided = board.halt is Halt.FAILURE and board.decided_round < board.round == position.round
        evidence_is_due = is_undecided and position.idle
        if evidence_is_due and position.round not in self._evidence:
            self._evidence = {position.round: self._collect_evidence()}
        return replace(
            report,
            saw_halt=board.round,
            holding=self._most_calls.get(position.round, None if has_ranks else 0),
            node_evidence=self._evidence[position.round] if evidence_is_due else None,
        )


def awaits_the_leader(node_id: str, position: Position, board: Board | None) -> bool:
    """Whether the node has reported a stop or a failure that the board does not answer yet."""
    if board is None:
        return position.stop is not None
    has_failed = position.round == board.round and bool(position.failure or position.node_fault)
    return (position.stop is not None or has_failed) and board.halt is None and node_id not in board.dismissed


def orders_ending_last_round(before: Board | None, board: Board, orders: Orders) -> Orders | None:
    """One board can both end a round and begin the next. The lifecycle gets these first."""
    if before is None or board.round <= before.round:
        return None
    return Orders(decision=orders.decision, decided_round=orders.decided_round)


def must_fence(node_id: str, before: Board | None, board: Board) -> bool:
    """Whether the other nodes no longer wait for this node's group to stop, so that it has to be killed."""
    return node_id in board.lost or (before is not None and board.round > before.round)
