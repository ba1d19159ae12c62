"""Takes a member from the core's `Spawn` until it is ready, or has failed to start."""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import signal
import time
from collections.abc import Callable

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.evidence import CannotStart
from ...core.records.identity import UnitId
from ...plan.model import Kind, Role
from ...system import shortage
from ...system.shell_scripts import is_shell_script
from ...system.spawn import Launch, SpawnError
from ...system.threads import Batch, BoundedWait
from ..journal import Journal
from ..output.routing import Router
from ..probe.hangs import HangWatch
from ..processes.children import Processes
from ..processes.forks import Forks
from ..processes.member import Member
from ..processes.readiness import ReadinessCheck
from ..processes.retrying import retrying
from ..warm.eligibility import Cold, PythonCommand
from ..warm.starter import Starter
from .launching import Launcher, fitted_to_wrappers
from .wrapper_hints import WrapperHints

#: A rank needs its error file's folder only if it fails, so it does not wait long for the disk that holds it.
_FOLDER_WAIT = 1.0
#: So that the first ranks of a large job start while the folders of the rest are being made.
_PREPARED_AT_ONCE = 128


class UnitStarter:
    def __init__(
        self,
        processes: Processes,
        forks: Forks,
        journal: Journal,
        router: Router,
        starter: Starter,
        hangs: HangWatch,
        launcher: Launcher,
        hints: WrapperHints,
        post: Callable[[ev.Event], None],
    ) -> None:
        self._processes = processes
        self._forks = forks
        self._journal = journal
        self._router = router
        self._starter = starter
        self._hangs = hangs
        self._launcher = launcher
        self._hints = hints
        self._post = post
        self._lookups, self._folders = Batch(), BoundedWait(_FOLDER_WAIT)
        self._preparing = asyncio.Semaphore(_PREPARED_AT_ONCE)
        self._warm_ups: list[asyncio.Task[None]] = []
        self._shortage_told_at = -shortage.RETRY_LIMIT

    def warm_up(self, role: Role) -> None:
        launch = self._launcher.launch_of(UnitId(role.name, 0), 0, "")

        async def start_template() -> None:
            # After a shortage, the role's first process starts it.
            with contextlib.suppress(OSError):
                command = await asyncio.to_thread(self._starter.command_of, launch)
                self._starter.warm_up(command, role, launch, self._launcher.varying(role))

        self._warm_ups.append(asyncio.ensure_future(start_template()))

    def start(self, member: Member) -> None:
        """It ends in `BecameReady`, in the tree's `on_exit` and `on_empty`, or in `Exited` and `on_empty`."""
        launcher, unit, attempt = self._launcher, member.unit, member.attempt
        member.tree.on_start = functools.partial(self._on_start, member)
        member.tree.on_no_start = functools.partial(self._on_no_start, member)
        local_rank = launcher.layout.local_rank(unit)
        if launcher.layout.in_world(member.role):
            member.error_file = self._router.error_file(unit, attempt, local_rank)
        member.launch = launch = launcher.launch_of(unit, attempt, member.error_file)
        member.varying = launcher.varying(member.role)
        expand = launcher.expander(unit, attempt)
        if ready := member.role.ready:
            on_ready = functools.partial(self._on_ready, member)
            target = list(map(expand, ready.target))
            member.readiness = ReadinessCheck(ready.check, target, launch, self._processes, on_ready)
        script = member.role.script and expand(member.role.script)
        member.starting = asyncio.ensure_future(self._start(member, launch, script, local_rank))

    def cancel(self, member: Member) -> bool:
        """Returns whether it had not started yet."""
        if starting := member.starting:
            starting.cancel()
            self._on_no_start(member, None)
            return True
        return self._processes.cancel_start(member.tree)

    async def _start(self, member: Member, launch: Launch, script: str | None, local_rank: int) -> None:
        try:
            async with self._preparing:
                if member.error_file:
                    await self._folders.run(functools.partial(self._router.make_room_for, member.error_file))
                look_up = functools.partial(self._look_up, member, launch, script)
                launch, command = await retrying(functools.partial(self._lookups.run, look_up), self._on_shortage)
            await retrying(
                functools.partial(self._try_to_start, member, launch, command, local_rank), self._on_shortage
            )
        except SpawnError as error:
            self._on_no_start(member, error)
        except Exception as error:
            # Otherwise no event would ever come for this unit, and the job would wait for ever.
            reason = error.strerror if isinstance(error, OSError) else repr(error)
            self._on_no_start(member, SpawnError(f"cannot start {launch.argv[0]}: {reason}", 126))

    def _look_up(self, member: Member, launch: Launch, script: str | None) -> tuple[Launch, PythonCommand | Cold]:
        """On a thread: all that the start needs from the user's file systems."""
        if script is not None and not script.startswith("-") and os.path.isdir(launch.cwd or "."):
            _require_script(path := os.path.join(launch.cwd or "", script))
            member.shell_script = script if is_shell_script(path) else None
        if member.readiness:
            member.readiness.note_old_file()
        return fitted_to_wrappers(launch), self._starter.command_of(launch)

    async def _try_to_start(
        self, member: Member, launch: Launch, command: PythonCommand | Cold, local_rank: int
    ) -> None:
        open_outputs = functools.partial(self._open_outputs, member, local_rank)
        if template := self._starter.assign_template(command, member, launch):
            open_outputs()
            member.is_warm = await self._starter.start_warm(template, member, launch)
            launch = template.watched(launch)
        if not member.is_warm:
            await self._forks.start(member.tree, launch, open_outputs)
        member.starting = None
        for stream in member.streams:
            stream.close_process_end()
        if member.is_warm:
            self._on_start(member)

    def _open_outputs(self, member: Member, local_rank: int) -> list[int]:
        for descriptor in (1, 2)[len(member.streams) :]:
            stream = self._router.open(member.role, member.unit, member.attempt, member.rank, local_rank, descriptor)
            member.streams.append(stream)
        return [stream.process_end for stream in member.streams]

    def _on_shortage(self, error: Exception) -> None:
        if time.monotonic() > self._shortage_told_at + shortage.RETRY_LIMIT:
            self._shortage_told_at = time.monotonic()
            reason = os.strerror(getattr(error, "errno", 0))
            self._journal.record(j.StartDelayed(reason=reason, limit=shortage.RETRY_LIMIT))

    def _on_start(self, member: Member) -> None:
        self._hangs.on_start(member)
        self._hints.on_start(member)
        for stream in member.streams:
            stream.start_reading()
            if member.role.kind is Kind.RANK:
                stream.listeners.append(functools.partial(self._hangs.on_output, member))
        start = "warm" if member.is_warm else "cold"
        self._journal.record(
            j.ProcessStarted(member.identity, kind=member.role.kind.value, attempt=member.attempt, start=start)
        )
        if member.readiness:
            member.readiness.start(member.streams)
        else:
            self._on_ready(member)

    def _on_ready(self, member: Member) -> None:
        member.ready = True
        self._journal.record(j.ProcessReady(member.identity))
        self._post(ev.BecameReady(member.unit))

    def _on_no_start(self, member: Member, error: SpawnError | None) -> None:
        """With no error, it was stopped first."""
        member.starting, tree = None, member.tree
        status = tree.status = error.exit_code if error else -signal.SIGTERM
        tree.exited_at = time.monotonic()
        if error:
            member.cannot_start = CannotStart(str(error), status)
            self._journal.record(j.ProcessNotStarted(member.identity, reason=str(error)))
        else:
            tree.signalled_at, tree.stop_signal = tree.exited_at, signal.SIGTERM
        self._post(ev.Exited(member.unit, status))
        tree.on_empty()


def _require_script(path: str) -> None:
    """Python would only exit 2, which looks like a crash that is worth retrying."""
    if not os.path.exists(path):
        raise SpawnError(f"cannot run {path}: No such file or directory{_advice_on(path)}", 127)
    if not os.access(path, os.R_OK, effective_ids=True):
        raise SpawnError(f"cannot run {path}: Permission denied", 126)


def _advice_on(script: str) -> str:
    """For a program's name where the script belongs."""
    if re.fullmatch(r"python[0-9.]*|torchrun", script):
        return ". Leave it out: `rankwarden run` takes the script itself"
    if "/" not in script and shutil.which(script):
        return ". To run a program for each rank, add --no-python; if it calls torchrun, use `rankwarden exec`"
    return ""
