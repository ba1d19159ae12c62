"""Putting what the board says about the nodes into the journal."""

import asyncio

from ...cluster.messages import Board
from ...core.records import journal as j
from ...core.records.orders import Halt
from ...plan.model import Rendezvous
from ...plan.settings import Settings
from ..journal import Journal

#: Nodes that are started together arrive within this, so a shorter wait is not reported.
_REPORT_AFTER = 2.0


class BoardLogger:
    def __init__(self, journal: Journal, rendezvous: Rendezvous, settings: Settings) -> None:
        self._node_timeout = settings.node_timeout
        self._max_restarts = settings.max_restarts
        self._journal = journal
        self._rendezvous = rendezvous
        self._timer: asyncio.TimerHandle | None = None
        self._reported: object = None
        self._has_run = False
        self._reported_errors: set[str] = set()

    def on_board(self, before: Board | None, board: Board, own_id: str) -> None:
        record = self._journal.record
        if board.round > (before.round if before else 0):
            hosts = [site.host for site in board.sites]
            record(j.NodesAgreed(job=board.job_id, attempt=board.attempt, node=board.index_of(own_id), hosts=hosts))
            if board.limits and board.limits.max_restarts > self._max_restarts:
                self._max_restarts = board.limits.max_restarts
                record(j.Note(text=f"the job has --max-restarts {self._max_restarts}, the most that any node gives"))
        if board.halt is Halt.CHANGE and not (before and before.halt is Halt.CHANGE and before.round == board.round):
            record(j.GroupChanging(reason=board.change))
        for index, site in enumerate(board.sites):
            if site.id in board.lost and not (before and site.id in before.lost):
                record(j.NodeLost(node=index, host=site.host, seconds=self._node_timeout))
        self._has_run |= board.index_of(own_id) is not None
        if board.ending and board.round and not self._has_run and not (before and before.ending):
            record(j.Note(text="this node was a spare and ran nothing; the outcome is that of the other nodes"))
        if self._timer:
            self._timer.cancel()
        is_between_rounds = not board.round or board.halt is Halt.CHANGE or board.decided_round == board.round
        if is_between_rounds and not (board.ending or own_id in board.dismissed):
            self._timer = asyncio.get_running_loop().call_later(_REPORT_AFTER, self._report_waiting, board)

    def on_overheard(self, board: Board) -> None:
        """For the board of a job that has begun, and has not admitted this node."""
        if self._timer:
            self._timer.cancel()
        state = "has ended; waiting" if board.ending else "has no place for this node; waiting for one, or"
        text = f"the job at {self._rendezvous.endpoint} {state} for the next job there"
        self._timer = asyncio.get_running_loop().call_later(0 if board.ending else _REPORT_AFTER, self._note_once, text)

    def _note_once(self, text: str) -> None:
        if text != self._reported:
            self._reported = text
            self._journal.record(j.Note(text=text))

    def on_bad_message(self, why: str) -> None:
        if why[:20] not in self._reported_errors:
            self._reported_errors.add(why[:20])
            self._journal.record(
                j.Note(text=f"a message in the store at {self._rendezvous.endpoint} is ignored: {why}")
            )

    def _report_waiting(self, board: Board) -> None:
        away = {*board.lost, *board.dismissed}
        staying = [(site.host, index) for index, site in enumerate(board.sites) if site.id not in away]
        here = staying + [(each.host, each.node_rank) for each in board.waiting if each.id not in away]
        limits = board.limits or self._rendezvous
        enough = limits.fewest if board.round else limits.most
        if len(here) >= enough or here == self._reported:
            return
        self._reported, ranks = here, {rank for _, rank in here}
        are_numbered = None not in ranks and len(ranks) == len(here)
        self._journal.record(
            j.NodesAwaited(
                arrived=[host for host, _ in here],
                missing=[rank for rank in range(enough) if rank not in ranks] if are_numbered else [],
                fewest=limits.fewest,
                most=limits.most,
                last_call=self._rendezvous.last_call,
            )
        )
