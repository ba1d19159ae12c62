"""Carries out the core's actions on units, and posts what happens to them."""

import asyncio
import contextlib
import functools
import signal
import time
from collections.abc import Callable
from typing import Any

from ...core.health.progress import straggler
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.evidence import CannotStart
from ...core.records.identity import ProcessId, UnitId
from ...core.records.journal_format import ProcessRecord
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...runs import pruning
from ...system import descendants, linux, procfs
from ...system.procfs import ProcessInfo
from ...system.spawn import Launch, SpawnError
from ..journal import Journal
from ..output.routing import Router
from ..probe.dispatch import ProbeDispatcher
from ..processes import inner_ranks
from ..processes.children import Processes, Tree
from ..processes.member import Member, named
from ..processes.readiness import ReadinessCheck
from ..startup.run import Run
from ..warm.starter import Starter
from ..warm.template import Template
from .launching import AttemptPlacement, Launcher

#: Helpers such as multiprocessing's resource tracker exit within this after their rank, and are not reported.
_REPORT_AFTER = 1.0
_MOST_NAMED = 20
_TRIM_MEMORY_EVERY = 50
_KILL_RECORDS: dict[ev.KillReason, type[ProcessRecord]] = {
    ev.KillReason.CANNOT_UNWIND: j.ProcessCannotUnwind,
    ev.KillReason.SERVER_ENDED: j.ServerEnded,
    ev.KillReason.OUTSIDE_STOP_OVERDUE: j.ProcessKilled,
    ev.KillReason.EXIT_TIMED_OUT: j.ProcessExitTimedOut,
    ev.KillReason.DEADLOCKED: j.ProcessStuckFinalizing,
}


class UnitManager:
    def __init__(
        self,
        run: Run,
        framework: Framework,
        members: dict[UnitId, Member],
        processes: Processes,
        journal: Journal,
        router: Router,
        starter: Starter,
        probes: ProbeDispatcher,
        launcher: Launcher,
        post: Callable[[ev.Event], None],
    ) -> None:
        #: The latest member of each unit. One that has ended is kept until the next attempt, as evidence.
        self.members = members
        self._plan = run.plan
        self._folder = run.folder
        self._has_launchers = bool(framework.inner_rank_variables)
        self._processes = processes
        self._journal = journal
        self._router = router
        self._starter = starter
        self._probes = probes
        self._launcher = launcher
        self._post = post
        self._present: set[UnitId] = set()

    def begin_attempt(self, attempt: int, agreed: AttemptPlacement | None) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        refusal = self._launcher.begin_attempt(agreed)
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
            with contextlib.suppress(SpawnError):
                launch = self._launcher.launch_of(UnitId(role.name, 0), 0, "")
                if template := self._starter.template_for(role, launch, self._launcher.varying(role)):
                    template.warm_up()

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
        try:
            launch = self._prepare(member)
            if template := self._starter.assign_template(member, launch):
                member.starting = asyncio.ensure_future(self._start_warm(member, template, launch))
            else:
                self._start_cold(member, launch)
        except SpawnError as error:
            self._not_started(member, error)

    def _prepare(self, member: Member) -> Launch:
        unit, attempt, local_rank = member.unit, member.attempt, self._launcher.layout.local_rank(member.unit)
        if self._launcher.layout.in_world(member.role):
            member.error_file = self._router.error_file(unit, attempt, local_rank)
        member.launch = launch = self._launcher.launch_of(unit, attempt, member.error_file)
        member.varying = self._launcher.varying(member.role)
        if ready := member.role.ready:
            target = list(map(self._launcher.expander(unit, attempt), ready.target))
            on_ready = functools.partial(self._on_ready, member)
            member.readiness = ReadinessCheck(ready.check, target, launch, self._processes, on_ready)
        try:
            for descriptor in (1, 2):
                member.streams.append(
                    self._router.open(member.role, unit, attempt, member.rank, local_rank, descriptor)
                )
        except OSError as error:
            raise SpawnError(f"cannot start {launch.argv[0]}: {error.strerror}", 126) from None
        return launch

    async def _start_warm(self, member: Member, template: Template, launch: Launch) -> None:
        try:
            member.is_warm = await self._starter.start_warm(template, member, launch)
            member.starting = None
            if member.is_warm:
                self._started(member)
            else:
                self._start_cold(member, template.watched(launch))
        except SpawnError as error:
            self._not_started(member, error)

    def _start_cold(self, member: Member, launch: Launch) -> None:
        self._processes.start(member.tree, launch, *(stream.process_end for stream in member.streams))
        self._started(member)

    def _started(self, member: Member) -> None:
        self._probes.hangs.on_start(member)
        for stream in member.streams:
            stream.started()
            if member.role.kind is Kind.RANK:
                stream.listeners.append(functools.partial(self._probes.hangs.on_output, member))
        start = "warm" if member.is_warm else "cold"
        self._journal.record(
            j.ProcessStarted(member.identity, kind=member.role.kind.value, attempt=member.attempt, start=start)
        )
        if member.readiness:
            member.readiness.start(member.streams)
        else:
            self._on_ready(member)

    def _not_started(self, member: Member, error: SpawnError | None) -> None:
        """With no error, it was stopped while it waited for the template."""
        for stream in member.streams:
            stream.started()
        member.starting = None
        status = member.tree.status = error.exit_code if error else -signal.SIGTERM
        member.tree.exited_at = time.monotonic()
        if error:
            member.cannot_start = CannotStart(str(error), status)
            self._journal.record(j.ProcessNotStarted(member.identity, reason=str(error)))
        else:
            member.tree.signalled_at, member.tree.stop_signal = member.tree.exited_at, signal.SIGTERM
        self._post(ev.Exited(member.unit, status))
        self._on_empty(member.unit)

    def _cancel_start(self, member: Member) -> bool:
        """Returns whether it was still waiting for the template."""
        if starting := member.starting:
            starting.cancel()
            self._not_started(member, None)
        return starting is not None

    def terminate(self, unit: UnitId, signum: int) -> None:
        member = self.members[unit]
        member.stop_checking()
        if self._cancel_start(member):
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
        if self._cancel_start(member):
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
            member = outer if process.inner_rank is None else outer.inner[process.inner_rank]
            member.reports.script.was_ended = True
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

    def process_statuses(self) -> list[dict[str, Any]]:
        """This node's processes as `status` lists them: from the journal, with what only the supervisor knows."""
        present = [self.members[unit] for unit in self._present if self.members[unit].tree.pid]
        trees = self._processes.processes_in(*(member.tree for member in present))
        slow = straggler({each.unit: list(each.reports.history) for each in present if each.role.kind is Kind.RANK})
        live = {
            member.unit: member.details(tree) | {"straggler": member.unit == slow}
            for member, tree in zip(present, trees, strict=True)
        }
        recorded = self._journal.job.status()["processes"]
        return [each | live.get(UnitId(each["role"], each["index"]), {}) for each in recorded]

    def _on_ready(self, member: Member) -> None:
        member.ready = True
        self._journal.record(j.ProcessReady(member.identity))
        self._post(ev.BecameReady(member.unit))

    def _on_exit(self, unit: UnitId, status: int) -> None:
        member = self.members[unit]
        # It may have sent a message and exited after the drain that came before the reaping.
        self._probes.server.drain()
        for stream in member.streams:
            stream.drain()
        member.stop_checking()
        self._journal.record(j.ProcessExited(member.identity, status=status, step=member.reports.step))
        self._probes.on_exit(member)
        self._post(ev.Exited(unit, status))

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
