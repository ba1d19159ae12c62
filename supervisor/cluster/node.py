"""One node's side of the protocol. Text from the store goes in; boards, answers and text for the store come out."""

from collections.abc import Collection
from typing import Protocol

from msgspec.structs import replace

from ..core.records.orders import Orders
from ..plan.model import Plan, Rendezvous
from .codec import BadMessage, Codec
from .fitting import forms_of
from .leader import Leader
from .messages import Answer, Board, Message, Question, Report
from .stores.base import LEADER

#: A leader of an earlier release keeps every question for a node timeout, until its board is too long for the store.
_MOST_UNREPLACED = 12


class Outbox(Protocol):
    def send(self, to: str, text: str) -> None: ...

    def publish(self, text: str) -> None: ...


class JobIsOver(Exception):
    """The store now holds another job, or none."""


class Node:
    def __init__(
        self, plan: Plan, rendezvous: Rendezvous, job: str, codec: Codec, outbox: Outbox, report: Report
    ) -> None:
        #: None until a leader has listed this node. Before that, a board in the store may be from an earlier run.
        self.board: Board | None = None
        #: The last board in the store, while none has listed this node.
        self.overheard: Board | None = None
        self.leader: Leader | None = None
        self.report = report
        self._plan = plan
        self._rendezvous = rendezvous
        self._job = job
        self._codec = codec
        self._outbox = outbox
        self._serial = 0
        self._leader_seen: tuple[str, int] | None = None
        #: This node's questions that no board has shown yet, each with when it was asked.
        self._unposted: list[tuple[Question, float]] = []

    @property
    def id(self) -> str:
        return self.report.node.id

    @property
    def index(self) -> int | None:
        """Its place in the current round."""
        return self.board.index_of(self.id) if self.board else None

    @property
    def orders(self) -> Orders:
        if (board := self.board) is None:
            return Orders()
        index, dismissed = self.index, self.id in board.dismissed
        return Orders(
            round=board.round,
            attempt=board.attempt,
            counts=None if index is None else dict(board.sites[index].counts),
            may_start=board.may_start,
            halt=board.halt,
            examined=board.examined,
            may_stop=board.may_stop,
            stop=board.stop,
            dismissed=dismissed,
            decision=board.decision,
            decided_round=board.decided_round,
            ending=None if dismissed else board.ending,
        )

    def tell(self, report: Report, now: float, again: bool = False) -> None:
        """Send the report to the leader, unless it is unchanged."""
        if report == self.report and not again:
            return
        self.report, self._serial = report, self._serial + 1
        stamped = replace(report, serial=self._serial, sent_at=now)
        if self.leader:
            self.leader.take(stamped, now)
        elif self._leader_seen:
            self._outbox.send(LEADER, self._encode(stamped))

    def ask(self, question: Question, now: float) -> None:
        if self.board and sum(map(question.replaces, self.board.questions)) >= _MOST_UNREPLACED:
            return
        self._unposted = [*(each for each in self._unposted if not question.replaces(each[0])), (question, now)]
        self._post(question, now)

    def _post(self, question: Question, now: float) -> None:
        if self.leader:
            self.leader.post(question, now)
        else:
            self._outbox.send(LEADER, self._encode(question))

    def _repeat(self, now: float) -> None:
        """What was on its way may have been lost with the last leader or connection."""
        self.tell(self.report, now, again=True)
        # The leader takes a question only once in this time.
        self._unposted = [each for each in self._unposted if now - each[1] < self._plan.settings.node_timeout]
        for question, _ in self._unposted:
            self._post(question, now)

    def _encode(self, message: Message) -> str:
        return self._codec.first_that_fits(forms_of(message))

    def answer(self, question: Question, content: object) -> None:
        self._outbox.send(question.asker, self._encode(Answer(sender=self.id, number=question.number, content=content)))

    def decide(self, now: float) -> None:
        """Call after each batch of messages, and at `leader.deadline`. The leader too obeys only published boards."""
        if self.leader and (board := self.leader.decide(now)):
            self._outbox.publish(self._encode(board))

    def on_board(self, text: str, now: float) -> bool:
        """Returns whether this node has a new board to obey."""
        board, known = self._codec.decode(text), self.board
        if not isinstance(board, Board):
            raise BadMessage("it is not a board")
        if known and board.job != known.job:
            raise JobIsOver
        if known and board.version <= known.version and self._leader_seen:
            return False
        posted = {(each.asker, each.number) for each in board.questions}
        self._unposted = [each for each in self._unposted if (each[0].asker, each[0].number) not in posted]
        if self._leader_seen != (board.job, board.term):
            self._leader_seen = board.job, board.term
            self._repeat(now)
        self.board, self.overheard = (board, None) if known or board.knows(self.id) else (None, board)
        return self.board is board

    def on_mail(self, text: str, now: float) -> Answer | None:
        message = self._codec.decode(text)
        if self.leader and isinstance(message, Report):
            self.leader.take(message, now)
        elif self.leader and isinstance(message, Question):
            self.leader.post(message, now)
        return message if isinstance(message, Answer) else None

    def on_lead(self, text: str | None, present: Collection[str], now: float) -> None:
        try:
            found = self._codec.decode(text or "")
        except BadMessage:
            found = None
        board = found if isinstance(found, Board) else None
        if self.board and (board is None or board.job != self.board.job):
            raise JobIsOver
        if board is None or not (self.board or any(map(board.knows, present))):
            board = Board(job=self._job)
        self.leader = Leader(self._plan, self._rendezvous, self.report.node, board, present, now)
        if board.term and not self.board:
            self.leader.distrust_board([each for each in present if board.knows(each)], Board(job=self._job, term=1))
        self._repeat(now)

    def on_gone(self, node_id: str) -> None:
        if self.leader:
            self.leader.lose(node_id)

    def reconnect(self, node_id: str) -> None:
        """Connect to the store again; under a new id, if the other nodes have declared the old one lost."""
        if node_id != self.id:
            self.report, self.leader = replace(self.report, node=replace(self.report.node, id=node_id)), None
        self._leader_seen = self.overheard = None

    def forget_job(self) -> None:
        """Join whatever job is in the next store, as a new node does."""
        self.board = self.overheard = self._leader_seen = None
        self._unposted = []
