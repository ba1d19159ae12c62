"""The job's members: carries out the core's actions on units, and reports what happens to them."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..core import events as ev
from ..core.blame import CannotStart
from ..core.events import UnitId
from ..plan.model import Kind
from ..system.procfs import Sighting
from ..system.spawn import SpawnError
from .callers import Caller, Switchboard
from .journal import Journal
from .launching import Launcher
from .member import Member, named
from .output.routing import Router
from .processes import Processes, Tree
from .readiness import ReadinessCheck
from .run import Run
from .seating import Seating

#: Helpers such as multiprocessing's resource tracker follow their rank within this, unremarked.
_WORTH_A_MENTION = 1.0
_MOST_NAMED = 20


class Crew:
    def __init__(
        self,
        run: Run,
        seating: Seating,
        journal: Journal,
        processes: Processes,
        post: Callable[[ev.Event], None],
    ) -> None:
        #: The latest life of each unit, kept after its end as evidence.
        self.members: dict[UnitId, Member] = {}
        self._switchboard = Switchboard(processes, self._on_message)
        self.launcher = Launcher(run, seating, self._switchboard.address)
        self._plan = run.plan
        self._seating = seating
        self._journal = journal
        self._processes = processes
        self._post = post
        self.router = Router(run.plan, run.folder, run.torchrun_folder, journal.consoles, journal.disk)
        self._present: set[UnitId] = set()

    def begin_attempt(self, attempt: int) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        self.members = {unit: member for unit, member in self.members.items() if unit in self._present}
        self.router.begin_attempt(attempt)
        return self.launcher.begin_attempt()

    def spawn(self, unit: UnitId, attempt: int) -> None:
        role = self._plan.role(unit.role)
        tree = Tree(
            on_exit=functools.partial(self._on_exit, unit),
            on_empty=functools.partial(self._on_empty, unit),
            whole=role.kind is not Kind.RANK,
        )
        tree.on_leftovers = functools.partial(self._on_leftovers, unit)
        member = self.members[unit] = Member(unit, role, attempt, self._seating.rank(unit), tree)
        self._present.add(unit)
        try:
            self._start(member)
        except SpawnError as error:
            member.cannot_start = CannotStart(str(error), error.exit_code)
            tree.status, tree.exited_at = error.exit_code, time.monotonic()
            self._journal.record("process_not_started", **member.identity, reason=str(error))
            self._post(ev.Exited(unit, error.exit_code))
            self._on_empty(unit)
        else:
            self._journal.record("process_started", **member.identity, kind=role.kind, attempt=attempt)
            if member.readiness:
                member.readiness.start(member.streams)
            else:
                self._on_ready(member)

    def _start(self, member: Member) -> None:
        unit, attempt, local_rank = member.unit, member.attempt, self._seating.local_rank(member.unit)
        if self._seating.in_world(member.role):
            member.error_file = self.router.error_file(unit, attempt, local_rank)
        launch = self.launcher.launch_of(unit, attempt, member.error_file)
        if ready := member.role.ready:
            target = list(map(self.launcher.expander(unit, attempt), ready.target))
            on_ready = functools.partial(self._on_ready, member)
            member.readiness = ReadinessCheck(ready.check, target, launch, self._processes, on_ready)
        try:
            for descriptor in (1, 2):
                member.streams.append(self.router.open(member.role, unit, attempt, member.rank, local_rank, descriptor))
            self._processes.start(member.tree, launch, *(stream.process_end for stream in member.streams))
        except OSError as error:
            raise SpawnError(f"cannot start {launch.argv[0]}: {error.strerror}", 126) from None
        finally:
            for stream in member.streams:
                stream.started()

    def terminate(self, unit: UnitId, signum: int) -> None:
        member = self.members[unit]
        was_running = member.tree.status is None
        member.stop_checking()
        self._processes.terminate(member.tree, signum)
        if was_running:
            self._journal.record("process_signalled", **member.identity, signal=signum)

    def linger(self, unit: UnitId) -> None:
        asyncio.get_running_loop().call_later(_WORTH_A_MENTION, self._mention_lingering, self.members[unit])

    def kill(self, unit: UnitId) -> None:
        member = self.members[unit]
        member.stop_checking()
        if member.tree.status is None:
            self._journal.record("process_killed", **member.identity)
        elif left := self._processes.members(member.tree)[0]:
            # A shell may have died at once, leaving the rank's real program to be cut short.
            if any(process.identity in member.tree.programs for process in left):
                self._journal.record("process_killed", **member.identity)
            else:
                self._journal.record("leftovers_killed", **member.identity, processes=named(left[:_MOST_NAMED]))
        self._processes.kill(member.tree)

    def abandon(self, unit: UnitId) -> None:
        member = self.members[unit]
        stuck = self._processes.members(member.tree)[0]
        self._journal.record("process_stuck", **member.identity, processes=named(stuck[:_MOST_NAMED]))
        self._processes.abandon(member.tree)
        self._close(member)

    def forward(self, signum: int, only_if_caught: bool) -> int:
        """Pass a signal to the ranks. Returns how many got it."""
        ranks = [member for member in self.members.values() if member.role.kind is Kind.RANK]
        return sum(self._processes.forward(member.tree, signum, only_if_caught) for member in ranks)

    def follow_screen_size(self) -> None:
        self._journal.consoles.measure()
        for member in self.members.values():
            for stream in member.streams:
                stream.follow_screen_size()

    def live_details(self) -> dict[tuple[str, int], dict[str, object]]:
        """For `status`: what only the running supervisor knows about each member."""
        present = [self.members[unit] for unit in self._present]
        families = self._processes.members(*(member.tree for member in present))
        return {member.unit: member.details(family) for member, family in zip(present, families, strict=True)}

    def _on_ready(self, member: Member) -> None:
        member.ready = True
        self._journal.record("process_ready", **member.identity)
        self._post(ev.BecameReady(member.unit))

    def _on_message(self, caller: Caller, message: Mapping[str, Any]) -> None:
        member = next((member for member in self.members.values() if member.tree is caller.tree), None)
        if message.get("type") == "ready":
            if member and member.readiness:
                member.readiness.notified()
            caller.send(type="noted")

    def _on_exit(self, unit: UnitId, status: int) -> None:
        member = self.members[unit]
        for stream in member.streams:
            stream.drain()
        member.stop_checking()
        self._journal.record("process_exited", **member.identity, status=status)
        self._post(ev.Exited(unit, status))

    def _on_empty(self, unit: UnitId) -> None:
        self._close(self.members[unit])
        self._post(ev.Emptied(unit))

    def _close(self, member: Member) -> None:
        self._present.discard(member.unit)
        for stream in member.streams:
            stream.close()

    def _on_leftovers(self, unit: UnitId, leftovers: list[Sighting]) -> None:
        member = self.members[unit]
        if member.tree.status is not None:
            self._journal.record("leftovers_signalled", **member.identity, processes=named(leftovers[:_MOST_NAMED]))

    def _mention_lingering(self, member: Member) -> None:
        if member.tree.stop_signal is None and (left := self._processes.members(member.tree)[0]):
            processes = named(left[:_MOST_NAMED])
            self._journal.record("leftovers_lingering", **member.identity, processes=processes, grace=member.role.grace)
