"""Passes each probe's message to whatever has to act on it."""

import asyncio
import math
import signal
import socket
from collections.abc import Callable, Mapping

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records import probe_messages as m
from ...core.records.identity import UnitId
from ...core.records.placement import Placement
from ...core.records.probe_messages import Fact
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...system.oom import OomCounter
from ..journal import Journal
from ..peers import Peers
from ..processes import inner_ranks
from ..processes.children import Processes
from ..processes.member import Member
from ..processes.probe_client import ProbeClient
from ..state.holder import StateHolder
from ..warm.starter import Starter
from .agreement import StopAgreement
from .checkpoints import Checkpoints
from .dead_peers import DeadPeerWatch
from .exit_watchdog import ExitWatchdog
from .hangs import HangWatch
from .inspector import Inspector
from .segments import Segments
from .server import ProbeServer

_NESTED = (
    "this job starts a torchrun of its own, so rankwarden supervises that launcher as one rank. For warm restarts and "
    "a grace for each rank, use `rankwarden exec -- COMMAND`, which serves the torchrun under COMMAND"
)


class ProbeDispatcher:
    def __init__(
        self,
        settings: Settings,
        framework: Framework,
        members: Mapping[UnitId, Member],
        processes: Processes,
        journal: Journal,
        peers: Peers,
        starter: Starter,
        state: StateHolder,
        post: Callable[[ev.Event], None],
    ) -> None:
        self.server = ProbeServer(processes, self._on_message)
        self.inspector = Inspector()
        self.oom = OomCounter()
        self.forked_with_grpc = False
        self._has_told_of_nesting = False
        self._settings = settings
        self._members = members
        self._journal = journal
        self._peers = peers
        self._post = post
        self._starter = starter
        self._state = state
        self._checkpoints = Checkpoints(members, framework, self.inspector, peers)
        self._exit_watchdog = ExitWatchdog(journal, self.inspector, self._checkpoints, settings.exit_timeout, post)
        self._segments = {"group": Segments(), "sinks": Segments()}
        self._framework = framework
        self.dead_peers = DeadPeerWatch(framework, members, self.inspector, post, peers)
        self.hangs = HangWatch(settings, framework, members, self.inspector, journal, post, peers)
        self.agreement = StopAgreement(peers)
        self._group_is_stopping = False
        self._not_told_of_an_exit: set[ProbeClient] = set()

    def begin_attempt(self, placement: Placement) -> None:
        self.dead_peers.begin_attempt(placement)
        self._reclaim("group")
        self.oom.reset()
        self.hangs.begin(placement)
        self._checkpoints.begin_attempt(placement.node)
        self.agreement, self._group_is_stopping = StopAgreement(self._peers), False

    def end_attempt(self, restarting: bool) -> None:
        """The group is about to be stopped."""
        if restarting and not self._group_is_stopping:
            for member in self._members.values():
                if member.role.in_group:
                    _order_listeners(member, "restarting")
            # Later, so that forking does not delay the stop signals.
            asyncio.get_running_loop().call_soon(self._starter.expect_restart, list(self._members.values()))
        self._group_is_stopping = True
        self.hangs.close()
        self.dead_peers.start()

    def end_job(self) -> None:
        self.dead_peers.cancel()
        self._reclaim("group")
        self._reclaim("sinks")

    def on_terminate(self, member: Member, signum: int) -> None:
        inner_ranks.note_signal(member, signum)
        if member.is_warm:
            _order_listeners(member, "stopping")
        if self._framework.preemption_listeners and signum == signal.SIGTERM and not member.has_raised:
            _order_listeners(member, "unwind", *self._framework.preemption_listeners, programs_only=True)
        if member.role.kind is Kind.RANK and self._group_is_stopping:
            ranks = (each for each in self._members.values() if each.role.kind is Kind.RANK)
            self.agreement.begin((client for each in ranks for client in _cooperating(each)), member.role.grace)
        else:
            for client in _cooperating(member):
                client.order("stop_at", 0)

    def on_exit(self, member: Member) -> None:
        if member.role.kind is Kind.RANK and not self._group_is_stopping:
            self.hangs.on_leaving(member)
        if member.role.kind in (Kind.RANK, Kind.RPC):
            self._tell_that_a_peer_left()

    def _tell_that_a_peer_left(self) -> None:
        while self._not_told_of_an_exit:
            self._not_told_of_an_exit.pop().order("peer_gone")

    def _reclaim(self, owners: str) -> None:
        if names := self._segments[owners].reclaim(self._settings.keep_shm, self.server.drain_all()):
            self._journal.record(j.ShmReclaimed(count=len(names), names=names[:20]))

    def _on_message(self, client: ProbeClient, message: m.Message | None) -> None:
        if isinstance(message, m.Segment) and message.inode is None:
            # Accepted from any process, even one that exited before we could tell whose it was.
            for each in self._segments.values():
                each.note_released(message.name, message.at)
        if message is None:
            self._not_told_of_an_exit.discard(client)
        member = self._members.get(client.tree.unit) if client.tree.unit else None
        if member is None or member.tree is not client.tree:
            return
        segments = self._segments["group" if member.role.in_group else "sinks"]
        variables, counts_before = self._framework.inner_rank_variables, client.counts
        rank = inner_ranks.take(member, client, message, variables)
        if message is None:
            self._on_disconnect(member, client, segments)
            return
        member.reports.take(client, message)
        if isinstance(message, m.Exiting) and client.is_program:
            self._exit_watchdog.on_exiting(rank or member, client)
        match message:
            case m.Hello():
                segments.note_start(client.pid)
                self.hangs.on_hello(member, message)
                if member.inner_launch and not self._has_told_of_nesting:
                    self._has_told_of_nesting = True
                    self._journal.record(j.Note(_NESTED))
            case m.Notice(what=what):
                self._on_notice(member, rank if rank and client.nested else member, client, what)
            case m.Raised() | m.Exiting() | m.LeftGroup() if client.nested:
                pass  # Its torchrun decides what that means.
            case m.Raised(uncaught=True) if client.is_program:
                self._journal.record(j.ProcessRaised(member.identity))
            case m.Exiting() if member.has_raised and client.pid == member.tree.pid:
                self._exit_watchdog.on_failing_exit(member, client)
                self._post(ev.Faulted(member.unit, is_exiting=True))
            case m.Exiting() if rank and rank.has_raised:
                self._post(ev.Faulted(member.unit))
            case m.Finalizing() if client.is_program:
                self._exit_watchdog.on_finalizing(rank or member, client)
            case m.Progress() if member.role.kind is Kind.RANK:
                self.oom.refresh()
                if member.reports.step:
                    self._starter.on_step(member)
                    self._state.on_progress()
                self.hangs.on_counts(counts_before, client.counts)
            case m.LeftGroup() if member.role.kind is Kind.RANK:
                self.hangs.on_leaving(rank or member)
            case m.Worker():
                member.tree.loader_workers.add(client.process.identity)
            case m.WorkerWanted() if len(client.attached) == 2:
                status_socket, worker_fd = socket.socket(fileno=client.attached.pop(0)), client.attached.pop()
                self._starter.start_worker(member, client.pid, message.python, status_socket, worker_fd)
            case m.Healed():
                self._journal.record(
                    j.WorkerReplaced(member.identity, worker=message.index, worker_pid=message.pid, how=message.how)
                )
            case m.Watched() if client.attached:
                self._starter.take_report(member, client.process.identity, client.attached[0])
            case m.Mismatch(goes_on=True):
                self._journal.record(j.WarmStartDoubted(member.identity, what=message.what, library=message.library))
            case m.Mismatch():
                self._starter.on_mismatch(member, message.library, message.what)
                self._post(ev.Faulted(member.unit))
            case m.Segment(inode=int(inode)):
                segments.note_made(message.name, inode, message.at, member.tree)
            case m.Holding():
                self.agreement.take(client, message.calls)
            case m.Stacks():
                self.inspector.take(client, message)
            case _ if isinstance(message, m.StateMessage):
                self._state.on_message(member, client, message)

    def _on_disconnect(self, member: Member, client: ProbeClient, segments: Segments) -> None:
        member.reports.disconnect(client)
        segments.note_end(client.pid)
        self.inspector.take(client, None)
        self.agreement.take(client, 0)
        self._exit_watchdog.on_disconnect(client)
        self._checkpoints.note(client, False)
        member.tree.loader_workers.discard(client.process.identity)
        for requester, worker in member.pool_workers.values():
            if requester == client.pid:
                self._post(ev.WillNotExit(member.id_of(worker.pid), ev.KillReason.REQUESTER_GONE))

    def _on_notice(self, member: Member, rank: Member, client: ProbeClient, what: Fact) -> None:
        """`rank` is the member itself, or the rank of a torchrun in it."""
        is_rank = member.role.kind is Kind.RANK
        match what:
            case Fact.READY:
                if member.readiness:
                    member.readiness.notified()
                client.order("noted")
            case Fact.LISTENING:
                self._not_told_of_an_exit.add(client)
            case Fact.FRAMEWORK if is_rank:
                self.hangs.on_framework()
            case Fact.SIGTERM_PENDING:
                self._exit_watchdog.on_sigterm(
                    rank, client, self._framework.servers_never_return and member.role.kind is Kind.RPC
                )
            case Fact.UNWINDING if client.is_program:
                self._exit_watchdog.on_unwinding(rank, client)
            case Fact.HOLDING_SIGTERM:
                self._exit_watchdog.on_holding(rank, client)
            case Fact.CHECKPOINTING | Fact.CHECKPOINT_OVER:
                self._checkpoints.note(client, what == Fact.CHECKPOINTING)
            case Fact.JOINED_GROUP:
                self.hangs.on_joining(member)
                self._checkpoints.announce_saves()
            case Fact.COOPERATING if is_rank:
                self.agreement.join(client)
            case Fact.ASKED_TO_STOP if not is_rank or (client.nested and member.tree.signalled_at == math.inf):
                client.order("stop_at", 0)
            case Fact.ASKED_TO_STOP if member.tree.signalled_at == math.inf:
                # The SIGTERM was not ours. All ranks will now exit 0, which must not count as completing the job.
                self._post(ev.StopRequested(signal.SIGTERM))
            case Fact.UNSHIELDED:
                member.tree.loader_workers.discard(client.process.identity)
            case Fact.WINDING_DOWN:
                self._post(ev.WindingDown(member.unit))
            case Fact.FORKED_WITH_GRPC if not self.forked_with_grpc:
                self.forked_with_grpc = True
                self._journal.record(j.ForkedWithGrpc(member.identity))


def _cooperating(member: Member) -> list[ProbeClient]:
    return [client for client in member.reports.clients.values() if Fact.COOPERATING in client.facts]


def _order_listeners(member: Member, *words: str, programs_only: bool = False) -> None:
    for client in member.reports.clients.values():
        if Fact.LISTENING in client.facts and (client.is_program or not programs_only):
            client.order(*words)
