"""Passes each probe's message to whatever has to act on it."""

import asyncio
import math
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Protocol

from ...core import events as ev
from ...core.placement import Placement
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...system import family
from ...system.oom import OomWitness
from ..journal import Journal
from ..member import Member
from ..nodes.peers import Peers
from ..processes import Processes
from ..warm.starter import Starter
from . import messages as m
from .agreement import StopAgreement
from .endings import Endings
from .hangs import HangWatch
from .inspector import Inspector, standing_of
from .segments import Segments
from .switchboard import Caller, Switchboard

_STUCK_LOOK = 0.5


class Steering(Protocol):
    peers: Peers

    def post(self, event: ev.Event) -> None: ...
    def stop(self, signum: int) -> None: ...


class Hub:
    def __init__(
        self,
        settings: Settings,
        framework: Framework,
        members: Mapping[ev.UnitId, Member],
        processes: Processes,
        journal: Journal,
        job: Steering,
        starter: Starter,
    ) -> None:
        self.switchboard = Switchboard(processes, self._on_message)
        self.inspector = Inspector()
        self.oom = OomWitness()
        self.forked_with_grpc = False
        self._settings = settings
        self._members = members
        self._journal = journal
        self._job = job
        self._starter = starter
        self._endings = Endings(journal, self.inspector)
        self._segments = {"group": Segments(), "sinks": Segments()}
        self._framework = framework
        self.hangs = HangWatch(settings, framework, members, self.inspector, journal, job.post, job.peers)
        self.agreement = StopAgreement(job.peers)
        self._group_is_stopping = False

    def begin_attempt(self, placement: Placement) -> None:
        self._reclaim("group")
        self.oom.reset()
        self.hangs.begin(placement)
        self.agreement, self._group_is_stopping = StopAgreement(self._job.peers), False

    async def release_the_stuck(self, kill: Callable[[ev.UnitId], None]) -> None:
        """A node is lost. A rank that waits for it in a collective will never get to save, whatever its grace."""
        ranks = [each for each in self._members.values() if each.role.kind is Kind.RANK]
        waiting: set[ev.UnitId] = set()
        while running := [each for each in ranks if each.tree.status is None and not each.was_killed]:
            await asyncio.sleep(_STUCK_LOOK)
            snapshots = await self.inspector.snapshots(running)
            before = waiting
            waiting = {each.unit for each in running if standing_of(each, snapshots, self._framework).in_collective}
            for member in running:
                if member.unit in waiting & before and member.tree.status is None:
                    kill(member.unit)

    def end_attempt(self, restarting: bool) -> None:
        """The group is about to be stopped."""
        for member in self._members.values() if restarting and not self._group_is_stopping else ():
            for caller in member.testimony.callers.values():
                if member.role.in_group and "listening" in caller.said:
                    caller.order("restarting")
        self._group_is_stopping = True
        self.hangs.close()

    def end_job(self) -> None:
        self._reclaim("group")
        self._reclaim("sinks")

    def on_terminate(self, member: Member) -> None:
        if member.role.kind is Kind.RANK and self._group_is_stopping:
            ranks = (each for each in self._members.values() if each.role.kind is Kind.RANK)
            self.agreement.begin((caller for each in ranks for caller in _cooperating(each)), member.role.grace)
        else:
            for caller in _cooperating(member):
                caller.order("stop_at", 0)

    def on_exit(self, member: Member) -> None:
        if member.role.kind is Kind.RANK and not self._group_is_stopping:
            self.hangs.on_rank_exit()
        if member.role.kind in (Kind.RANK, Kind.RPC):
            self._tell_of_departure()

    def _tell_of_departure(self) -> None:
        for member in self._members.values():
            for caller in member.testimony.callers.values():
                if "listening" in caller.said and "told_of_departure" not in caller.said:
                    caller.said.add("told_of_departure")
                    caller.order("peer_gone")

    def _reclaim(self, owners: str) -> None:
        self.switchboard.drain()
        if names := self._segments[owners].reclaim(self._settings.keep_shm):
            self._journal.record("shm_reclaimed", count=len(names), names=names[:20])

    def _on_message(self, caller: Caller, message: m.Message | None) -> None:
        member = self._members.get(caller.tree.unit) if caller.tree.unit else None
        if member is None or member.tree is not caller.tree:
            return
        segments = self._segments["group" if member.role.in_group else "sinks"]
        if message is None:
            member.testimony.hang_up(caller)
            segments.note_end(caller.pid)
            self.inspector.take(caller, None)
            self.agreement.take(caller, 0)
            self._endings.on_hang_up(caller)
            member.tree.disposable.discard(caller.process.identity)
            for requester, worker in member.pool_workers.values():
                if requester == caller.pid:
                    family.send(worker, signal.SIGKILL)
            return
        counts_before = caller.counts
        member.testimony.take(caller, message)
        match message:
            case m.Hello():
                segments.note_start(caller.pid)
            case m.Notice(what=what):
                self._on_notice(member, caller, what)
            case m.Exiting() if member.has_raised and caller.pid == member.tree.pid:
                self._endings.on_failing_exit(member, caller)
                self._job.post(ev.Faulted(member.unit))
            case m.Finalizing() if caller.is_program:
                self._endings.on_finalizing(member, caller)
            case m.Progress() if member.role.kind is Kind.RANK:
                self.oom.refresh()
                self.hangs.on_counts(counts_before, caller.counts)
            case m.Worker():
                member.tree.disposable.add(caller.process.identity)
            case m.WorkerWanted() if len(caller.attached) == 2:
                news, line = socket.socket(fileno=caller.attached.pop(0)), caller.attached.pop()
                self._starter.start_worker(member, caller.pid, message.python, news, line)
            case m.Healed():
                self._journal.record(
                    "worker_replaced", **member.identity, worker=message.index, worker_pid=message.pid, how=message.how
                )
            case m.Imported() if (
                template := member.worker_template if caller.pid in member.pool_workers else member.template
            ):
                template.learn(message.names)
            case m.Mismatch() if member.template and not member.template.cold:
                self._journal.record(
                    "warm_start_differs", **member.identity, what=message.what, library=message.library
                )
                member.template.distrust(
                    message.library, f"the script changes {message.what} before importing {message.library}"
                )
            case m.Segment():
                segments.note(message.name, message.inode)
            case m.Holding():
                self.agreement.take(caller, message.calls)
            case m.Stacks():
                self.inspector.take(caller, message)

    def _on_notice(self, member: Member, caller: Caller, what: str) -> None:
        is_rank = member.role.kind is Kind.RANK
        match what:
            case "ready":
                if member.readiness:
                    member.readiness.notified()
                caller.order("noted")
            case "framework" if is_rank:
                self.hangs.on_framework()
            case "sigterm_pending":
                self._endings.on_sigterm(member, caller)
            case "cooperating" if is_rank:
                self.agreement.join(caller)
            case "asked_to_stop" if not is_rank:
                caller.order("stop_at", 0)
            case "asked_to_stop" if member.tree.signalled_at == math.inf:
                # Someone else's SIGTERM. The ranks will all leave together, and that must not pass for finishing.
                self._job.stop(signal.SIGTERM)
            case "unshielded":
                member.tree.disposable.discard(caller.process.identity)
            case "winding_down":
                self._job.post(ev.WindingDown(member.unit))
            case "forked_with_grpc" if not self.forked_with_grpc:
                self.forked_with_grpc = True
                self._journal.record("forked_with_grpc", **member.identity)


def _cooperating(member: Member) -> list[Caller]:
    return [caller for caller in member.testimony.callers.values() if "cooperating" in caller.said]
