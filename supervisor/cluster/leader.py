"""The one node that decides: from the latest report of each node to the next board.

Nothing here depends on the order or the number of reports, only on the latest of each. So a report
may be repeated or skipped, and a new leader needs only the last board.
"""

import copy
import math
import signal
from collections.abc import Collection

from msgspec.structs import replace

from ..core.diagnosis.leavers import left_early
from ..core.lifecycle.restart import STOP_RACE_WINDOW, STUCK, RestartBudget
from ..core.records.orders import Halt, Position, Stop
from ..core.records.outcome import COMPLETED, Cause, Culprit, Verdict, failed, stopped
from ..plan.model import Plan, Rendezvous
from . import roster
from .admission import Admissions, objection
from .messages import Arrival, Board, Offer, Past, Question, Report
from .verdict import too_few_nodes, verdict_of

#: Every node reads every board, so arrivals are announced in batches.
_ARRIVALS_PAUSE = 2.0
#: Time for nodes that were started together to arrive, before a spare takes a place or the group grows.
_ARRIVAL_WINDOW = 5.0
_REMEMBERED = 64


class Leader:
    def __init__(
        self, plan: Plan, terms: Rendezvous, own: Offer, board: Board, present: Collection[str], now: float
    ) -> None:
        self._plan = plan
        self._own_terms = terms
        self._own = own
        self._published = board
        self._board = copy.copy(board)
        self._board.term += 1
        self._budget = RestartBudget(plan.settings)
        self._budget.used = board.restarts_used
        self._reports: dict[str, Report] = {}
        self._offsets: dict[str, float] = {}
        self._gone = {site.id for site in board.sites if site.id not in present}
        self._admissions = Admissions(board)
        self._earlier_spares = {each.id for each in board.waiting if each.id in present}
        #: Why a node cannot join. It is told only once it is known not to be of the next job.
        self._objections: dict[str, str] = {}
        self._earlier_nodes: set[str] = set()
        self._trusts_board = True
        self._fresh_start: Board | None = None
        self._asked_at = {(each.asker, each.number): now for each in board.questions}
        self._now = self._began_at = self._halted_at = self._not_before = now
        self._listed_at = self._roll_called_at = -math.inf
        #: When each condition that has to last for some time was first seen.
        self._since: dict[str, float] = {}
        #: When `decide` has to be called again, if no news comes first.
        self.deadline: float | None = None

    @property
    def _rendezvous(self) -> Rendezvous:
        limits, own = self._board.limits, self._own_terms
        return replace(own, fewest=limits.fewest, most=limits.most) if limits else own

    @property
    def is_needed(self) -> bool:
        """Whether another node still needs a board from this leader before it can end."""
        members = {*(node for node in self._reports if node in self._admissions), *(s.id for s in self._board.sites)}
        others = members - {self._own.id} - self._gone
        return any(node not in self._reports or self._needs_boards(self._reports[node]) for node in others)

    @property
    def version(self) -> int:
        """Of the last board that it published."""
        return self._published.version

    def _needs_boards(self, report: Report) -> bool:
        can_move = report.saw_store_leave and report.position.idle and self._board.ending is None
        return not (report.position.finished or can_move)

    def take(self, report: Report, now: float) -> None:
        node = report.node
        if node.id in self._gone or (node.id in self._reports and report.serial <= self._reports[node.id].serial):
            return
        self._offsets[node.id] = min(now - report.sent_at, self._offsets.get(node.id, math.inf))
        self._admissions.hear(report, self._offsets[node.id])
        if reason := objection(node, self._own):
            self._objections[node.id] = reason
            return
        self._trusts_board |= node.id in self._earlier_nodes
        self._reports[node.id] = report

    def post(self, question: Question, now: float) -> None:
        if (key := (question.asker, question.number)) not in self._asked_at:
            self._asked_at[key] = now
            for earlier in filter(question.replaces, self._board.questions):
                del self._asked_at[earlier.asker, earlier.number]
            self._board.questions = (*(each for each in self._board.questions if not question.replaces(each)), question)

    def lose(self, node_id: str) -> None:
        self._gone.add(node_id)
        self._objections.pop(node_id, None)
        if self._fresh_start and not any(map(self._board.knows, {*self._earlier_nodes, *self._reports} - self._gone)):
            self._board, self._fresh_start, self._budget.used = self._fresh_start, None, 0
            self._admissions, self._trusts_board, self._since = Admissions(self._board), True, {}
            # Their reports were for the old job. The new board asks for them again.
            self._reports, self._objections, self._earlier_spares = {}, {}, set()

    def distrust_board(self, earlier_nodes: Collection[str], fresh_start: Board) -> None:
        """The board in the store may be an earlier job's. It is used only while one of its nodes is known to live."""
        self._earlier_nodes, self._fresh_start, self._trusts_board = set(earlier_nodes), fresh_start, False

    def decide(self, now: float) -> Board | None:
        """The board to publish, if anything has changed."""
        self._now, self.deadline, board = now, None, self._board
        if self._trusts_board:
            self._move_on()
        if board == self._published:
            return None
        # Boards can be skipped, so a question stays until any node that has not seen it would be lost.
        timeout = self._plan.settings.node_timeout
        self._asked_at = {key: at for key, at in self._asked_at.items() if now - at < timeout}
        board.questions = tuple(each for each in board.questions if (each.asker, each.number) in self._asked_at)
        board.version += 1
        self._published = copy.copy(board)
        return self._published

    def _move_on(self) -> None:
        board = self._board
        board.limits = board.limits or self._own.limits
        self._handle_stops()
        self._count_losses()
        if board.round and board.halt is None:
            self._watch_round()
        if board.halt:
            self._follow_halt()
        roster.choose_hook_nodes(board, self._gone, self._own.id)
        if board.ending is None and not board.store_leaves and self._is_between_rounds():
            self._form_round()
            roster.choose_hook_nodes(board, self._gone, self._own.id)
        self._admit_spares()
        self._list_arrivals()

    # Membership

    def _round_reports(self) -> list[Report | None]:
        """The reports of the round's nodes that are not lost. None for one that has not reported to this leader."""
        return [self._reports.get(site.id) for site in self._board.sites if site.id not in self._gone]

    def _positions(self) -> list[Position]:
        """The positions of `_round_reports`. A node that has not begun this round gets a default one."""
        waiting = Position(round=self._board.round)
        return [
            each.position if each and each.position.round == waiting.round else waiting
            for each in self._round_reports()
        ]

    def _taking_part(self) -> list[Report]:
        return [each for each in self._round_reports() if each and each.position.round == self._board.round]

    def _candidates(self) -> list[Report]:
        out = {*self._gone, *self._board.dismissed}
        available = (each for node, each in self._reports.items() if node not in out)
        return [each for each in available if not (each.position.stop or each.position.finished)]

    def _count_available(self) -> int:
        """The nodes that could run a round, including those that have not reported to this leader yet."""
        unheard_spares = self._earlier_spares.difference(self._reports, self._gone, self._board.dismissed)
        return len(self._candidates()) + self._round_reports().count(None) + len(unheard_spares)

    def _admit_spares(self) -> None:
        board, admissions, here = self._board, self._admissions, [*self._reports, *self._objections]
        admissions.admit_spares(here, board, self._now)
        if admissions.needs_roll_call(here, board) and self._is_past(self._roll_called_at + _ARRIVALS_PAUSE):
            board.term, self._roll_called_at = board.term + 1, self._now
            admissions.note_roll_call(self._now)
        for node in [each for each in self._objections if each in admissions]:
            board.refused = dict([*board.refused.items(), (node, self._objections.pop(node))][-_REMEMBERED:])

    def _handle_stops(self) -> None:
        board = self._board
        for node, report in self._reports.items():
            stop = report.position.stop
            if stop is None or node in board.dismissed or board.stop or board.ending:
                continue
            is_member = board.index_of(node) is not None
            if self._may_leave(report, stop, is_member):
                self._dismiss(node)
                board.store_leaves |= report.node.is_vital
                name = f"node {board.index_of(node)} ({report.node.host})" if is_member else report.node.host
                if (is_member or (board.round and report.node.is_vital)) and self._stop_takes_precedence():
                    self._halt(Halt.CHANGE, f"{name} is leaving")
                continue
            board.stop = stop
            if self._stop_takes_precedence() or board.halt is Halt.CHANGE:
                self._halt(Halt.STOP)
            if board.halt is not Halt.FAILURE or board.decided_round == board.round:
                board.ending = stopped(stop.signal, stop.by_command, stop.preempted)

    def _may_leave(self, report: Report, stop: Stop, is_member: bool) -> bool:
        if stop.by_command or stop.preempted:
            return False
        # When the last node is stopped too, none is left to wait, and the job ends.
        if report.node.is_replaceable and stop.signal == signal.SIGTERM and self._count_available():
            return True
        if report.node.is_vital:
            return False
        is_elastic = self._rendezvous.fewest < self._rendezvous.most and stop.signal == signal.SIGTERM
        return not is_member or (is_elastic and self._count_available() >= self._rendezvous.fewest)

    def _stop_takes_precedence(self) -> bool:
        """A failure just before a stop is taken to be caused by the stop's signal."""
        board = self._board
        undecided = board.halt is Halt.FAILURE and board.decided_round < board.round and not board.lost
        return board.halt is None or (undecided and self._now - self._halted_at <= STOP_RACE_WINDOW)

    def _dismiss(self, node: str) -> None:
        board = self._board
        members = {site.id for site in board.sites}
        remembered = [each for each in board.dismissed if each not in self._gone or each in members]
        board.dismissed = (*remembered, node)

    def _count_losses(self) -> None:
        board = self._board
        for site in board.sites:
            if site.id not in self._gone or site.id in board.lost or site.id in board.dismissed:
                continue
            last = self._reports[site.id].position if site.id in self._reports else Position(idle=False)
            had_nothing_left = last.round == board.round and last.ranks_done and last.gone_from == 0
            if (
                had_nothing_left
                or board.ending
                or board.decided_round == board.round
                or (board.halt is Halt.CHANGE and last.idle)
            ):
                self._dismiss(site.id)
                continue
            board.lost = (*board.lost, site.id)
            if board.halt is not Halt.FAILURE:
                self._halt(Halt.FAILURE)
        for node in self._gone & self._reports.keys():
            del self._reports[node], self._offsets[node]

    # A round

    def _watch_round(self) -> None:
        board, positions = self._board, self._positions()
        unfit = [each for each in self._taking_part() if each.position.node_fault]
        if unfit and self._can_do_without(unfit):
            for each in unfit:
                self._dismiss(each.node.id)
            self._halt(Halt.CHANGE, f"{', '.join(each.node.host for each in unfit)} did not pass the preflight")
        elif any(each.failure or each.node_fault for each in positions):
            self._halt(Halt.FAILURE)
        elif all(each.ranks_done for each in positions):
            self._halt(Halt.COMPLETION)
            none = Culprit(cause=Cause.UNKNOWN, message="every rank failed, though its role ignores failures")
            finished = board.dismissed or any(each.a_rank_completed for each in positions)
            leavers = left_early([rank for each in self._taking_part() for rank in each.final_counts])
            board.ending = replace(COMPLETED, left_early=leavers) if finished else failed(Verdict(none))
        elif any(each.wants_restart for each in positions):
            self._halt(Halt.CHANGE, "on request")
        elif self._should_grow(positions):
            self._halt(Halt.CHANGE, "more nodes have come")
        else:
            board.may_start = max(board.may_start, min(each.ready for each in positions) + 1)

    def _can_do_without(self, unfit: list[Report]) -> bool:
        refused = all(each.position.node_fault and each.position.node_fault.cause is Cause.PREFLIGHT for each in unfit)
        enough = self._count_available() - len(unfit) >= self._rendezvous.fewest
        return refused and enough and not any(each.node.is_vital for each in unfit)

    def _should_grow(self, positions: list[Position]) -> bool:
        board = self._board
        has_room = len(board.sites) < self._rendezvous.most and not any(each.ranks_done for each in positions)
        if has_room and len(roster.choose(self._candidates(), board.sites, self._rendezvous.most)) > len(board.sites):
            return self._has_lasted("newcomer", min(_ARRIVAL_WINDOW, self._rendezvous.last_call))
        self._since.pop("newcomer", None)
        return False

    def _halt(self, halt: Halt, change: str | None = None) -> None:
        self._board.halt, self._board.change, self._halted_at = halt, change, self._now

    def _follow_halt(self) -> None:
        board, reports, stages = self._board, self._round_reports(), len(self._plan.stages)
        heard = [each for each in reports if each and each.saw_halt >= board.round]
        all_heard = len(heard) == len(reports)
        board.may_stop = max((each.position.gone_from for each in heard), default=0) - 1 if all_heard else stages
        if all_heard and board.stop_at is None and all(each.holding is not None for each in heard):
            most_calls = max((each.holding or 0 for each in heard), default=0)
            # If no rank waits for the answer, leave it out, so that no extra board is published.
            board.stop_at = most_calls + 1 if most_calls or any(not each.position.idle for each in heard) else None
        if board.halt is not Halt.FAILURE or board.decided_round == board.round:
            return
        positions = [each.position for each in self._taking_part()]
        failures = [each.failure for each in positions if each.failure]
        is_explained = (
            board.lost or any(each.node_fault for each in positions) or any(each.explained for each in failures)
        )
        board.examined |= bool(is_explained) or (all_heard and all(each.examined for each in failures))
        may_be_a_stop = any(each.may_be_a_stop for each in failures) and not self._is_past(
            self._halted_at + STOP_RACE_WINDOW
        )
        if self._is_cleared() and not may_be_a_stop:
            self._decide_restart(positions)

    def _is_cleared(self) -> bool:
        return all(each and each.saw_halt >= self._board.round and each.position.idle for each in self._round_reports())

    def _decide_restart(self, positions: list[Position]) -> None:
        board, reports = self._board, self._taking_part()
        if not all(each.node_evidence for each in reports):
            return
        verdict = verdict_of(board, reports, self._offsets, self._plan.settings.node_timeout)
        self._budget.limit = (board.limits or self._plan.settings).max_restarts
        if board.lost and self._budget.used >= self._budget.limit:
            # With no restarts left, a cut-off node does not kill its group, so no free retry may start beside it.
            verdict = Verdict(verdict.culprit, verdict.victims)
        decision = self._budget.decide(
            board.attempt,
            verdict,
            final=next((each.failure.final for each in positions if each.failure and each.failure.final), None),
            stuck=any(each.stuck for each in positions),
            ending=board.stop is not None,
            life=self._halted_at - self._began_at,
            progressed=any(each.progressed for each in positions),
        )
        board.decision, board.decided_round, board.restarts_used = decision, board.round, self._budget.used
        self._not_before = self._now + decision.delay
        if decision.refusal:
            board.ending = failed(verdict)
        elif board.stop:
            board.ending = stopped(board.stop.signal, board.stop.by_command, board.stop.preempted)

    # The next round

    def _is_between_rounds(self) -> bool:
        board = self._board
        is_settled = board.halt is Halt.CHANGE or (board.halt is Halt.FAILURE and board.decided_round == board.round)
        # Until it has gone, a node that is to be replaced may be writing its kept state, or sending it to its partners.
        if any(each and each.node.is_replaceable and each.node.id in board.dismissed for each in self._round_reports()):
            return False
        return board.round == 0 or (is_settled and self._is_cleared() and self._is_past(self._not_before))

    def _form_round(self) -> None:
        board, terms = self._board, self._rendezvous
        self._admissions.admit([*self._reports, *self._objections])
        candidates = [each for each in self._candidates() if each.position.idle]
        if any(each.position.stuck for each in candidates):
            board.ending = failed(Verdict(STUCK))
            return
        if any(each.past and not each.position.idle for each in self._candidates()):
            return  # Its ranks from before the store moved are still stopping.
        chosen = roster.choose(candidates, board.sites, terms.most)
        if len(chosen) < terms.fewest:
            self._since.pop("enough", None)
            has_run = board.round or any(each.past for each in chosen)
            if self._has_lasted("too few", timeout := terms.rejoin_timeout if has_run else terms.join_timeout):
                board.ending = failed(Verdict(too_few_nodes(board, chosen, terms.fewest, timeout, self._own.host)))
            return
        self._since.pop("too few", None)
        if board.round == 0 and not self._has_lasted("enough", self._last_call(chosen)):
            return
        board.attempt = board.next_attempt
        for past in filter(None, (each.past for each in chosen)):
            self._continue_from(past)
        board.round += 1
        board.limits = roster.limits_of(chosen, board.limits)
        board.sites, board.named_ports = roster.sites_of(chosen), board.named_ports or chosen[0].node.named_ports
        board.lost, board.may_start, board.may_stop, board.stop_at = (), 0, len(self._plan.stages), None
        board.halt, board.change, board.examined = None, None, False
        board.waiting = tuple(each for each in board.waiting if board.index_of(each.id) is None)
        self._began_at, self._since = self._now, {}

    def _continue_from(self, past: Past) -> None:
        board = self._board
        if board.round == 0:
            board.first_job, board.named_ports = past.job, past.named_ports
        board.round, board.attempt = max(board.round, past.round), max(board.attempt, past.next_attempt)
        board.restarts_used = self._budget.used = max(board.restarts_used, past.restarts_used)

    def _last_call(self, chosen: list[Report]) -> float:
        if len(chosen) < self._rendezvous.most:
            return self._rendezvous.last_call
        return 0.0 if roster.is_in_order(chosen) else min(_ARRIVAL_WINDOW, self._rendezvous.last_call)

    def _list_arrivals(self) -> None:
        board, chosen = self._board, {site.id for site in self._board.sites}
        others = (each.node for node, each in self._reports.items() if node not in chosen and node in self._admissions)
        waiting = tuple(Arrival(each.id, each.host, each.node_rank) for each in others)
        if waiting != board.waiting and (board != self._published or self._is_past(self._listed_at + _ARRIVALS_PAUSE)):
            board.waiting, self._listed_at = waiting, self._now

    def _has_lasted(self, what: str, seconds: float) -> bool:
        return self._is_past(self._since.setdefault(what, self._now) + seconds)

    def _is_past(self, moment: float) -> bool:
        if moment > self._now:
            self.deadline = min(moment, self.deadline or math.inf)
        return moment <= self._now
