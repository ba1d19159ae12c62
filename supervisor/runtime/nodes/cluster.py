"""This node's use of the protocol: boards become events for the core, and the core's position becomes reports."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from ...cluster.codec import BadMessage, Codec, IncompatibleNode, shows_an_ending
from ...cluster.messages import Board, NodeEvidence, Question, Report
from ...cluster.node import JobIsOver, Node
from ...cluster.reporting import Reporter, awaits_the_leader, must_fence, orders_ending_last_round
from ...core.lifecycle.machine import Lifecycle
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.outcome import Cause, Culprit
from ...core.records.placement import Placement
from ...plan.model import Kind
from ...system import network
from ...system.linux import host_name
from ..diagnosis.collector import EvidenceCollector, with_source_lines
from ..journal import Journal
from ..link import Link
from ..peers import Details, Peers
from ..probe.dispatch import ProbeDispatcher
from ..processes.children import Processes
from ..startup.run import Run
from ..units.launching import AttemptPlacement, Launcher
from ..units.manager import UnitManager
from .board_log import BoardLogger
from .membership import Membership
from .offer import offer_of

#: Added to the join timeout, so that the leader is the first to report that too few nodes have come.
_LEADER_HEAD_START = 5.0
#: How many node timeouts we wait for the leader's answer. etcd needs the time to elect another.
_LEADER_TIMEOUT_FACTOR = 3


class Cluster:
    def __init__(
        self,
        run: Run,
        lifecycle: Lifecycle,
        link: Link,
        processes: Processes,
        journal: Journal,
        peers: Peers,
        probes: ProbeDispatcher,
        launcher: Launcher,
        units: UnitManager,
        collector: EvidenceCollector,
        post: Callable[[ev.Event], None],
    ) -> None:
        """It only reads `lifecycle`, and changes it by posting events."""
        assert run.plan.rendezvous
        self._run = run
        self._rendezvous = terms = run.plan.rendezvous
        self._lifecycle = lifecycle
        self._link = link
        self._journal = journal
        self._peers = peers
        self._probes = probes
        self._launcher = launcher
        self._units = units
        self._collector = collector
        self._post = post
        self._membership = Membership(run, terms, processes, journal, self)
        self._board_logger = BoardLogger(journal, terms, run.plan.settings)
        self._node: Node | None = None
        self._address = ""
        self._started_at = time.monotonic()
        self._admission_timer: asyncio.TimerHandle | None = None
        #: The board that the core last had orders from.
        self._board: Board | None = None
        self._reporter = Reporter(self._collect_evidence)
        self._answered: set[tuple[str, int]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._stranded = False
        #: The members that were left waiting when the store's node went, and this node's id among them.
        self._stayers: list[str] = []
        self._stayed_as = ""
        self._fence: float | None = None
        peers.post, peers.hold = self._ask, self._hold

    def start(self) -> None:
        self._membership.start()

    @property
    def agreed(self) -> AttemptPlacement:
        """The placement of the round that is being opened."""
        assert self._board and self._node
        board, index = self._board, self._board.index_of(self._node.id) or 0
        store_host = self._membership.store_host
        sites = tuple(replace(site, address=store_host) if site.is_at_endpoint else site for site in board.sites)
        others = [site.address for site in sites if site is not sites[index]]
        needs_hint = not self._membership.own_name_is_reachable
        interface = network.interface_towards([*others, self._address]) if needs_hint else None
        return AttemptPlacement(Placement(sites, index), board.named_ports, board.job_id, interface)

    @property
    def runs_finish_hook(self) -> bool:
        """Exactly one node should run `on_finish`."""
        node, board = self._node, self._board
        if node is None or board is None:
            # If this node is stopped, any other goes on waiting.
            is_over = self._lifecycle.position.stop is None or len(self._stayers) == 1
            return is_over and self._stayers[:1] == [self._stayed_as]
        if board.ending is None:
            return self._membership.store_has_gone and node.index == 1
        return board.finish_hook_node == node.id

    @property
    def runs_event_hook(self) -> bool:
        """At any moment, exactly one node should run `on_event`."""
        node, board = self._node, self._board
        # With no leader to name one, it is as for `on_finish`.
        if node is None or board is None or board.event_node is None or (self._stranded and board.ending is None):
            return self.runs_finish_hook
        return board.event_node == node.id and (board.ending is not None or not self._lifecycle.position.finished)

    @property
    def could_be_replaced(self) -> bool:
        board = self._board
        limits = (board and board.limits) or self._rendezvous
        # The others go on without a node that is leaving, and that takes no restart.
        may_leave = limits.fewest < limits.most or self._run.plan.settings.on_node_stop == "wait"
        may_be_leaving = self._lifecycle.is_ending and may_leave
        others_allow_restarts = bool(board and board.limits and board.restarts_used < board.limits.max_restarts)
        is_over = board is not None and (board.ending or board.stop or board.store_leaves)
        return (self._lifecycle.restarts_are_left or others_allow_restarts or may_be_leaving) and not is_over

    @property
    def has_joined(self) -> bool:
        return self._node is not None and self._node.board is not None

    @property
    def expects_another_store(self) -> bool:
        board = self._node.board if self._node else None
        return board is not None and board.store_leaves and not (board.ending or board.stop)

    def report(self) -> None:
        """Call after the core has handled its events."""
        node, board, position = self._node, self._board, self._lifecycle.position
        if position.stop and not self._stranded and (node is None or node.board is None):
            self.on_stranded("it was stopped before the job began")
        if node is None or self._stranded:
            return
        self._expect_an_answer(awaits_the_leader(node.id, position, board))
        ports, has_ranks = self._launcher.next_ports, self._units.has(Kind.RANK)
        report = self._reporter.report(node.report.node, position, board, ports, has_ranks)
        # After the evidence, which can show that the script wants the port for itself.
        report = replace(report, serves_store=self._launcher.will_serve_store)
        if position.ranks_done and not position.halted:
            report = replace(report, final_counts=self._collector.final_counts())
        if report != node.report:
            node.tell(report, time.monotonic())
            self._decide()

    def _expect_an_answer(self, is_due: bool) -> None:
        """A frozen leader has to be timed out here, since its store may still be answering."""
        if self._unanswered and not is_due:
            self._unanswered.cancel()
            self._unanswered = None
        elif is_due and not self._unanswered:
            timeout = _LEADER_TIMEOUT_FACTOR * self._run.plan.settings.node_timeout
            why = f"the leading node has not answered for {timeout:g} s"
            self._unanswered = asyncio.get_running_loop().call_later(timeout, self.on_stranded, why)

    async def close(self, stop_waiting: asyncio.Event) -> None:
        """The leader stays until the other nodes have ended, since each of their stages waits for its orders."""
        node, interrupted = self._node, asyncio.ensure_future(stop_waiting.wait())
        while node and node.leader and not (self._stranded or interrupted.done()) and self._others_need(node):
            self._changed.clear()
            await asyncio.wait(
                [news := asyncio.ensure_future(self._changed.wait()), interrupted], return_when="FIRST_COMPLETED"
            )
            news.cancel()
        interrupted.cancel()
        await self._membership.leave()
        self.on_lease(None)

    def _others_need(self, node: Node) -> bool:
        # A job that goes on elects another leader, unless this node serves its store.
        is_stopping_all = node.report.node.is_vital and node.report.position.stop is not None
        if node.leader is None or not (is_stopping_all or (node.board and node.board.ending)):
            return False
        # Its own last board may say that the job has ended after all, and that this node runs `on_finish`.
        is_behind = node.board is not None and node.board.store_leaves and node.board.version < node.leader.version
        return node.leader.is_needed or is_behind

    # Called by the Membership

    def on_connected(self, address: str, is_host: bool) -> None:
        run, node, self._address = self._run, self._node, address
        if node:
            node.reconnect(self._membership.id)
        if self.has_joined:
            return
        is_static = run.plan.settings.rdzv_backend == "static"
        self._launcher.share_nodes_store(self._rendezvous.port if is_host and is_static else None)
        offer = offer_of(run, self._membership, address, is_host, self._launcher.own_named_ports, self._started_at)
        if node:
            # The store may be another one by now, which this node serves.
            node.report = replace(node.report, node=offer)
            if self._reporter.past:
                self._await_admission()
            return
        codec = Codec(run.plan.meeting.run_id, run.secret)
        report = Report(node=offer, ports=self._launcher.next_ports)
        self._node = Node(run.plan, self._rendezvous, run.job_id, codec, self._membership, report)
        self._await_admission()
        self.report()

    def on_store_left(self) -> None:
        assert self._node and self._node.board
        board = self._node.board
        if board.round:
            self._stayers = [site.id for site in board.sites if site.id not in (*board.lost, *board.dismissed)]
            self._stayed_as = self._node.id
        self._reporter.remember(board)
        self._node.forget_job()
        self._board, self._peers.others = None, ()
        self.on_lease(None)
        # Ranks that are still stopping wait for no more orders.
        self._post(ev.Ordered(self._node.orders))

    def _await_admission(self) -> None:
        if self._admission_timer:
            self._admission_timer.cancel()
        timeout = self._rendezvous.join_timeout + _LEADER_HEAD_START
        self._admission_timer = asyncio.get_running_loop().call_later(timeout, self._give_up_if_not_admitted)

    def _give_up_if_not_admitted(self) -> None:
        # With no store, it is the Membership that gives up.
        if self._board or self._node is None or (self._reporter.past and not self._membership.is_connected):
            return
        other, endpoint = self._node.overheard, self._rendezvous.endpoint
        if other and other.ending:
            self.on_stranded(f"the job at {endpoint} has ended without this node, and no other has begun there")
        elif other and other.round:
            # Like a spare, it waits for as long as the job runs.
            self._await_admission()
        else:
            self.on_stranded(f"the leader at {endpoint} has not answered; is RANKWARDEN_SECRET the same?")

    def on_messages(self, events: Sequence[list[Any]]) -> None:
        if (node := self._node) is None or not events:
            return
        for kind, *values in events:
            for value in values if kind == "mail" else values[:1]:
                try:
                    self._take(node, kind, value, values)
                except JobIsOver:
                    self.on_stranded("the job ended while this node was cut off from it")
                except BadMessage as error:
                    is_final = kind == "board" and node.board is None and self._rendezvous.store == "tcp"
                    if isinstance(error, IncompatibleNode) and is_final and not shows_an_ending(value):
                        self.on_stranded(f"cannot join the job at {self._rendezvous.endpoint}: {error}")
                    self._board_logger.on_bad_message(str(error))
        self._decide()

    def _take(self, node: Node, kind: str, value: Any, values: list[Any]) -> None:
        now = time.monotonic()
        if kind == "board" and node.on_board(value, now) and not self._membership.is_cut_off:
            self._apply_board(node)
        elif kind == "board" and node.overheard and node.overheard.round:
            self._board_logger.on_overheard(node.overheard)
            self._await_admission()
        elif kind == "mail" and (answer := node.on_mail(value, now)):
            self._peers.take(answer.sender, answer.number, answer.content)
        elif kind == "lead":
            node.on_lead(value, values[1], now)
        elif kind == "gone":
            node.on_gone(value)

    def on_cut_off(self, why: str) -> None:
        self._journal.record(j.NodeCutOff(reason=why))
        self._post(ev.CutOff(Culprit(host=host_name(), cause=Cause.NODE_LOST, message=why)))

    def on_fenced(self) -> None:
        self._post(ev.Fenced())

    def on_back(self) -> None:
        self._journal.record(j.NodeBack())
        if self._node:
            self._apply_board(self._node)

    def on_stranded(self, why: str) -> None:
        if self._stranded:
            return
        self._stranded, has_run = True, bool(self._reporter.past or (self._board and self._board.round))
        if has_run and not self._lifecycle.is_ending:
            self._journal.record(j.NodeStranded(reason=why))
        culprit = Culprit(host=host_name(), cause=Cause.NODE_LOST if has_run else Cause.NOT_READY, message=why)
        self._post(ev.Stranded(culprit))
        self._changed.set()

    def on_lease(self, guardian_kills_at: float | None) -> None:
        """Tell the guardian when to kill the job, in case this process is frozen by then."""
        may_start = self._node is not None and self._node.index is not None and not self._membership.is_cut_off
        fence = guardian_kills_at if may_start or not self._lifecycle.position.idle else None
        if fence != self._fence:
            self._fence = fence
            self._link.set_fence(fence)

    # Boards

    def _apply_board(self, node: Node) -> None:
        if (board := node.board) is None or self._stranded:
            return
        if objection := board.refused.get(node.id):
            self.on_stranded(f"cannot join the job: {objection}")
            return
        before, self._board, orders = self._board, board, node.orders
        away = {node.id, *board.lost, *board.dismissed}
        self._peers.others = {site.id for site in board.sites} - away
        if board.lost and not (before and before.lost):
            self._probes.dead_peers.start(node_lost=True)
        if orders.decision:
            orders = replace(
                orders, decision=replace(orders.decision, verdict=with_source_lines(orders.decision.verdict))
            )
        if orders.ending and orders.ending.verdict:
            orders = replace(orders, ending=replace(orders.ending, verdict=with_source_lines(orders.ending.verdict)))
        asked = {(each.asker, each.number): each for each in board.questions if each.asker != node.id}
        for key in asked if node.index is not None else ():
            if key in self._answered:
                continue
            if handler := self._peers.urgent_handlers.get(asked[key].what):
                handler(asked[key].details)
            else:
                self._start_task(self._answer(node, asked[key]))
        self._answered = set(asked)
        if earlier := orders_ending_last_round(before, board, orders):
            self._post(ev.Ordered(earlier))
        self._board_logger.on_board(before, board, node.id)
        if must_fence(node.id, before, board):
            self.on_fenced()
        self._membership.check_lease()
        self._post(ev.Ordered(orders))
        if board.stop_at is not None and board.round == self._lifecycle.position.round:
            self._probes.agreement.decide(board.stop_at)

    def _decide(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._changed.set()
        if self._node and self._node.leader and not self._stranded:
            self._node.decide(now := time.monotonic())
            if (deadline := self._node.leader.deadline) is not None:
                self._timer = asyncio.get_running_loop().call_later(deadline - now + 0.002, self._decide)

    def _collect_evidence(self) -> NodeEvidence:
        collector, failure = self._collector, self._lifecycle.position.failure
        suspect = failure.suspect if failure else None
        return NodeEvidence(
            evidence=tuple(collector.evidence(suspect)),
            still_for=collector.still_for(suspect),
            lost_port=collector.lost_port(),
            warm_start_differed=collector.warm_start_differed(),
            forked_with_grpc=self._probes.forked_with_grpc,
        )

    def _hold(self, calls: int) -> None:
        self._reporter.hold(self._lifecycle.position.round, calls)
        asyncio.get_running_loop().call_soon(self.report)

    def _ask(self, number: int, what: str, details: Details) -> None:
        if self._node and not self._stranded:
            self._node.ask(
                Question(asker=self._node.id, number=number, what=what, details=dict(details)), time.monotonic()
            )
            self._decide()

    async def _answer(self, node: Node, question: Question) -> None:
        handler = self._peers.handlers.get(question.what)
        content = await handler(question.details) if handler else None
        if question.number > 0:
            node.answer(question, content)

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
