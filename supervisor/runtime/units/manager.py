"""Carries out the core's actions on units, and posts what happens to them."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Callable
from typing import Any

from ...core.diagnosis.traces import crash_stack
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.identity import ProcessId, UnitId
from ...core.records.journal_format import ProcessRecord
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...report import source_code
from ...runs import pruning
from ...system import descendants, linux, procfs
from ...system.procfs import ProcessInfo
from ...system.threads import BoundedWait
from ..errors import guarded
from ..journal import Journal
from ..output.routing import Router
from ..probe.dispatch import ProbeDispatcher
from ..processes import inner_ranks
from ..processes.children import Processes, Tree
from ..processes.forks import Forks
from ..processes.member import Member, named
from ..startup.run import Run
from ..warm.starter import Starter
from .error_file import recorded_exception
from .launching import AttemptPlacement, Launcher
from .starting import UnitStarter
from .store_server import StoreServer
from .wrapper_hints import WrapperHints

#: Helpers such as multiprocessing's resource tracker exit within this after their rank, and are not reported.
_REPORT_AFTER = 1.0
#: How long a disk may delay the news of an exit, and the end of a unit that has failed.
_LAST_LOOK_WAIT, _EVIDENCE_WAIT = 5.0, 1.0
_MOST_NAMED = 20
_TRIM_MEMORY_EVERY = 50
_KILL_RECORDS: dict[ev.KillReason, type[ProcessRecord]] = {
    ev.KillReason.CANNOT_UNWIND: j.ProcessCannotUnwind,
    ev.KillReason.SERVER_ENDED: j.ServerEnded,
    ev.KillReason.OUTSIDE_STOP_OVERDUE: j.ProcessKilled,
    ev.KillReason.EXIT_TIMED_OUT: j.ProcessExitTimedOut,
    ev.KillReason.PEER_IS_DEAD: j.ProcessReleased,
    ev.KillReason.DEADLOCKED: j.ProcessStuckFinalizing,
}


class UnitManager:
    def __init__(
        self,
        run: Run,
        framework: Framework,
        members: dict[UnitId, Member],
        processes: Processes,
        forks: Forks,
        journal: Journal,
        router: Router,
        starter: Starter,
        probes: ProbeDispatcher,
        launcher: Launcher,
        post: Callable[[ev.Event], None],
    ) -> None:
        #: The latest member of each unit. One that has ended is kept until the next attempt, as evidence.
        self.members = members
        self.store = StoreServer(launcher.store_port, members, processes, starter, journal, post)
        self._plan = run.plan
        self._folder = run.folder
        self._has_launchers = bool(framework.inner_rank_variables)
        self._processes = processes
        self._journal = journal
        self._router = router
        self._probes = probes
        self._launcher = launcher
        self._post = post
        self._present: set[UnitId] = set()
        self._hints = WrapperHints(journal, run.plan.settings.probe)
        self._unit_starter = UnitStarter(
            processes, forks, journal, router, starter, probes.hangs, launcher, self._hints, post
        )
        self._evidence_reads = BoundedWait(_EVIDENCE_WAIT)

    def begin_attempt(self, attempt: int, agreed: AttemptPlacement | None) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        self.store.end_attempt()
        refusal = self._launcher.begin_attempt(agreed)
        self.store.begin_attempt()
        self._probes.begin_attempt(self._launcher.layout.placement)
        for unit in self.members.keys() - self._present:
            del self.members[unit]
        self._journal.consoles.reset_backlog_limit()
        self._router.begin_attempt(attempt)
        if attempt and attempt % _TRIM_MEMORY_EVERY == 0:
            linux.release_free_memory()
        if (too_old := attempt - self._plan.settings.log_attempts) > 0:
            # Only the group's logs: a sink may still be writing in the folder of the attempt that started it.
            group = [role.name for role in self._plan.roles if role.in_group]
            self._journal.disk.writer.put(lambda _: pruning.remove_attempt(self._folder, group, too_old))
        return refusal

    def start_templates(self) -> None:
        """So that they import their libraries while the other nodes are still arriving."""
        for role in self._plan.roles:
            self._unit_starter.warm_up(role)

    def has(self, kind: Kind) -> bool:
        return any(self.members[unit].role.kind is kind for unit in self._present)

    def spawn(self, unit: UnitId, attempt: int) -> None:
        role = self._plan.role(unit.role)
        tree = Tree(
            on_exit=functools.partial(self._on_exit, unit),
            on_empty=functools.partial(self._on_empty, unit),
            whole=role.kind is not Kind.RANK,
            unit=unit,
        )
        tree.on_leftovers = functools.partial(self._on_leftovers, unit)
        member = self.members[unit] = Member(unit, role, attempt, self._launcher.layout.rank(unit), tree)
        self._present.add(unit)
        self._unit_starter.start(member)

    def terminate(self, unit: UnitId, signum: int) -> None:
        member = self.members[unit]
        member.stop_checking()
        if self._unit_starter.cancel(member):
            return
        self._journal.consoles.raise_backlog_limit()
        self._probes.on_terminate(member, signum)
        self._processes.terminate(member.tree, signum, member.has_raised, inner_ranks.programs_of(member))
        if member.tree.status is None and not member.has_raised:
            self._journal.record(j.ProcessSignalled(member.identity, signal=signum))

    def linger(self, unit: UnitId) -> None:
        asyncio.get_running_loop().call_later(_REPORT_AFTER, self._report_lingering, self.members[unit])

    def kill(self, unit: UnitId) -> None:
        member = self.members[unit]
        member.stop_checking()
        if self._unit_starter.cancel(member):
            return
        member.was_killed = member.tree.status is None
        if member.was_killed:
            self._journal.record(j.ProcessKilled(member.identity))
        elif left := self._processes.processes_in(member.tree)[0]:
            # If the launched process was a shell that has died, the rank's real program is among these.
            if any(process.identity in member.tree.programs for process in left):
                self._journal.record(j.ProcessKilled(member.identity))
            else:
                self._journal.record(j.LeftoversKilled(member.identity, processes=named(left[:_MOST_NAMED])))
        self._processes.kill(member.tree)

    def kill_process(self, process: ProcessId, reason: ev.KillReason) -> None:
        outer = self.members[process.unit]
        if reason is ev.KillReason.REQUESTER_GONE:
            if process.pid in outer.pool_workers:
                descendants.send(outer.pool_workers[process.pid][1], signal.SIGKILL)
        elif client := outer.reports.clients.get(process.pid):
            member = outer if process.inner_rank is None else outer.inner.get(process.inner_rank, outer)
            member.reports.script.was_ended = True
            member.was_killed |= reason is ev.KillReason.PEER_IS_DEAD
            self._journal.record(_KILL_RECORDS[reason](member.identity))
            client.signal(signal.SIGKILL)

    def abandon(self, unit: UnitId) -> None:
        member = self.members[unit]
        stuck = self._processes.processes_in(member.tree)[0]
        self._journal.record(j.ProcessStuck(member.identity, processes=named(stuck[:_MOST_NAMED])))
        self._processes.abandon(member.tree)
        self._close(member)

    def forward(self, unit: UnitId, signum: int, only_if_caught: bool) -> int:
        """Returns how many ranks got the signal."""
        member = self.members[unit]
        if not self._has_launchers:
            return bool(member.tree.pid) and self._processes.forward(member.tree, signum, only_if_caught)
        # Signal the ranks directly: mpirun would also signal, and so kill, those with no handler.
        programs = inner_ranks.programs_of(member)
        takers = [each for each in programs if not only_if_caught or procfs.catches(each.pid, signum)]
        for each in takers:
            descendants.send(each, signum)
        return len(takers)

    def follow_screen_size(self) -> None:
        self._journal.consoles.update_sizes()
        for member in self.members.values():
            for stream in member.streams:
                stream.follow_screen_size()

    @property
    def step(self) -> int | None:
        """The furthest that a rank of this node has got, in the latest attempt that started it."""
        steps = (member.reports.step for member in self.members.values() if member.role.kind is Kind.RANK)
        return max((step for step in steps if step is not None), default=None)

    def process_statuses(self) -> list[dict[str, Any]]:
        """This node's processes as `status` lists them: from the journal, with what only the supervisor knows."""
        present = [self.members[unit] for unit in self._present if self.members[unit].tree.pid]
        trees = self._processes.processes_in(*(member.tree for member in present))
        live = {member.unit: member.details(tree) for member, tree in zip(present, trees, strict=True)}
        recorded = self._journal.job.status()["processes"]
        return [each | live.get(UnitId(each["role"], each["index"]), {}) for each in recorded]

    def _on_exit(self, unit: UnitId, status: int) -> None:
        member = self.members[unit]
        for stream in member.streams:
            stream.drain()
        needs_last_look = member.readiness is not None and member.readiness.needs_last_look
        if needs_last_look or (status and not member.reports.script.raised):
            self._processes.hold(member.tree, True)
            member.closing = asyncio.ensure_future(self._read_what_it_left(member, status, needs_last_look))
        if not needs_last_look:
            self._report_exit(member, status)

    async def _read_what_it_left(self, member: Member, status: int, needs_last_look: bool) -> None:
        try:
            if member.readiness and needs_last_look:
                with guarded(), contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(member.readiness.last_look(), _LAST_LOOK_WAIT)
                if member.unit in self._present and self.members[member.unit] is member:
                    self._report_exit(member, status)
            if status and not member.reports.script.raised:
                crashes = [*member.reports.crashes.values(), member.tail(2)]
                await self._evidence_reads.run(functools.partial(_read_evidence, member, crashes))
        finally:
            self._processes.hold(member.tree, False)

    def _report_exit(self, member: Member, status: int) -> None:
        member.stop_checking()
        if status:
            self._hints.on_failure(member)
        self._journal.record(j.ProcessExited(member.identity, status=status, step=member.reports.step))
        self._probes.on_exit(member)
        self._post(ev.Exited(member.unit, status))

    def _on_empty(self, unit: UnitId) -> None:
        self._close(self.members[unit])
        self._post(ev.Emptied(unit))

    def _close(self, member: Member) -> None:
        self._present.discard(member.unit)
        for stream in member.streams:
            stream.close()

    def _on_leftovers(self, unit: UnitId, leftovers: list[ProcessInfo]) -> None:
        member = self.members[unit]
        if member.tree.status is not None:
            self._journal.record(j.LeftoversSignalled(member.identity, processes=named(leftovers[:_MOST_NAMED])))

    def _report_lingering(self, member: Member) -> None:
        if member.tree.stop_signal is None and (left := self._processes.processes_in(member.tree)[0]):
            processes = named(left[:_MOST_NAMED])
            self._journal.record(j.LeftoversLingering(member.identity, processes=processes, grace=member.role.grace))


def _read_evidence(member: Member, crashes: list[str]) -> None:
    """On a thread, for a process that has failed without the probe saying why."""
    member.recorded = recorded_exception(member.error_file)
    source_code.read_for("".join(filter(None, map(crash_stack, crashes))))
