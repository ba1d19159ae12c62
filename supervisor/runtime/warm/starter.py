"""Starts a process warm where that is safe, and cold where it is not."""

import asyncio
import contextlib
import os
import socket
import subprocess
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from ...core.records import journal as j
from ...inside.channel import PROBE_VARIABLE, WORKER_COMMAND
from ...plan.model import OnFailure, Role
from ...plan.settings import Settings
from ...system import procfs
from ...system.shortage import is_shortage
from ...system.spawn import KillPipe, Launch, SpawnError, spawn
from ..journal import Journal
from ..output.routing import Router
from ..output.writer import Writer
from ..processes.children import Processes, Tree
from ..processes.member import Member
from ..processes.retrying import retrying
from .cache import ImportCache
from .eligibility import Cold, PythonCommand, python_command
from .template import Request, Template

_LARGEST_REPORT = 8 * 2**20


class Starter:
    def __init__(self, settings: Settings, processes: Processes, router: Router, journal: Journal) -> None:
        self._settings = settings
        self._processes = processes
        self._router = router
        self._journal = journal
        self._templates: dict[object, Template] = {}
        #: What each member was forked from, or if it started cold, the template that is told of its imports.
        self._template_of: weakref.WeakKeyDictionary[Member, Template] = weakref.WeakKeyDictionary()
        self._reported_reasons: set[tuple[str, bool]] = set()
        self._cold_attempt: int | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        #: Not the run folder's writer: the cache is in the home folder, which can stall by itself.
        self.cache_writer = Writer(on_loss=lambda _: None)

    def command_of(self, launch: Launch) -> PythonCommand | Cold:
        """It reads files, so call it on a thread."""
        if self._settings.start == "cold" or not self._settings.probe:
            return Cold("--no-probe loads nothing into the job's processes", quiet=True)
        try:
            return python_command(launch)
        except Cold as cold:
            return cold

    def warm_up(self, command: PythonCommand | Cold, role: Role, launch: Launch, varying: Collection[str]) -> None:
        with contextlib.suppress(SpawnError):
            if template := self._template_for(command, role, launch, varying):
                template.try_to_start()

    def assign_template(self, command: PythonCommand | Cold, member: Member, launch: Launch) -> Template | None:
        """None if the process is to start cold at once."""
        if template := self._template_for(command, member.role, launch, member.varying):
            self._template_of[member] = template
        return template

    def _template_for(
        self, command: PythonCommand | Cold, role: Role, launch: Launch, varying: Collection[str]
    ) -> Template | None:
        if self._settings.start == "cold" or self._is_closed:
            return None
        if isinstance(command, Cold):
            cold = command
        elif (template := self._template(command, role, launch, varying, self._settings.preload)).cold:
            cold = template.cold
        else:
            return template
        self._fall_back(cold, may_insist=not cold.quiet)
        return None

    async def start_warm(self, template: Template, member: Member, launch: Launch) -> bool:
        """False if it has to start cold after all. A shortage is raised, for the caller to try again."""
        tag = self._processes.new_tag()
        try:
            if member.attempt == self._cold_attempt:
                raise Cold("the attempt has started again", quiet=True)
            fork = await template.fork(launch, member.attempt, tag, [stream.process_end for stream in member.streams])
            if not fork.release():
                raise Cold("the template died")
        except Cold as cold:
            self._fall_back(cold, may_insist=template.cold is not None and not cold.quiet)
            return False
        except Exception as error:
            if is_shortage(error):
                raise
            self._fall_back(Cold(f"the template cannot be used: {error!r}"), may_insist=True)
            return False
        self._processes.adopt(member.tree, fork.pid, tag, fork.kill_pipe)
        return True

    def expect_restart(self, members: Iterable[Member]) -> None:
        counts = Counter((self._template_of.get(each), each.attempt) for each in members if each.role.in_group)
        for (template, attempt), count in counts.items():
            if template and attempt != self._cold_attempt:
                template.fork_ahead(count, attempt)

    def on_step(self, member: Member) -> None:
        if template := self._template_of.get(member):
            template.send_reports()

    def take_report(self, member: Member, process: object, descriptor: int) -> None:
        """A process has imported a heavy library."""
        if (template := self._template_of.get(member)) is None:
            return
        if template.idle and not member.is_warm:
            self._fall_back(Cold(str(template.idle)), may_insist=False)
        template.take_report(process, os.pread(descriptor, min(os.fstat(descriptor).st_size, _LARGEST_REPORT), 0))

    def on_mismatch(self, member: Member, library: str, reason: str) -> None:
        if member.attempt != self._cold_attempt:
            self._journal.record(j.WarmStartDiffers(member.identity, what=reason, library=library))
        member.warm_start_differed, self._cold_attempt = True, member.attempt

    def start_worker(
        self, member: Member, requester: int, python: str, status_socket: socket.socket, worker_fd: int
    ) -> None:
        """A DataLoader worker for a process of this member. Its pid, and later its status, go to `status_socket`."""
        task = asyncio.ensure_future(self._run_worker(member, requester, python, status_socket, worker_fd))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def fork_store_server(self, member: Member, tree: Tree, descriptor: int) -> bool:
        """From the member's template, whose torch it then shares. False if that cannot be done now."""
        template, tag = self._template_of.get(member), self._processes.new_tag()
        if template is None or member.launch is None or not template.can_fork_at_once:
            return False
        launch = replace(member.launch, argv=["rankwarden-store"], cpus=None)
        with contextlib.suppress(Cold), open(os.devnull, "wb") as nowhere:
            descriptors = [nowhere.fileno(), nowhere.fileno(), descriptor]
            fork = await template.fork(launch, member.attempt, tag, descriptors, becomes="store_server")
            if fork.release():
                self._processes.adopt(tree, fork.pid, tag, fork.kill_pipe)
                return True
        return False

    def close(self) -> None:
        self._is_closed = True
        for template in self._templates.values():
            template.close(Cold("the job is over", quiet=True))

    async def _run_worker(
        self, member: Member, requester: int, python: str, status_socket: socket.socket, worker_fd: int
    ) -> None:
        with status_socket, contextlib.suppress(OSError, SpawnError):
            try:
                pid, kill_pipe = await retrying(lambda: self._launch_worker(member, requester, python, worker_fd))
            finally:
                os.close(worker_fd)
            exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._processes.when_reaped(pid, exited.set_result)
            try:
                # It has the member's tag, so it is stopped with the member's other leftovers.
                if seen := procfs.info_of(pid):
                    member.tree.loader_workers.add(seen.identity)
                    member.pool_workers[pid] = requester, seen
                with contextlib.suppress(OSError):
                    status_socket.send(b"%d" % pid, socket.MSG_NOSIGNAL)
                status = await exited
            finally:
                kill_pipe.close()
                member.pool_workers.pop(pid, None)
            if seen:
                member.tree.loader_workers.discard(seen.identity)
            status_socket.send(b"%d" % status, socket.MSG_NOSIGNAL)

    async def _launch_worker(self, member: Member, requester: int, python: str, worker_fd: int) -> tuple[int, KillPipe]:
        assert member.launch
        env = {**member.launch.env, PROBE_VARIABLE: f"{member.role.kind.value}:0"}
        launch = replace(member.launch, env=env, shares_stdin=False, shielded=True, stop_signal=None, cpus=None)
        template = self._template_of.get(member)
        if template is None or template.cold:
            command = PythonCommand((python, "-u", "-c", "pass"))
            preload = [*self._settings.preload, "torch"]
            template = self._template(command, member.role, replace(launch, argv=command.head), member.varying, preload)
        with contextlib.suppress(Cold), open(os.devnull, "wb") as nowhere:
            if member.attempt == self._cold_attempt:
                raise Cold("the attempt has started again")
            title = replace(launch, argv=[python, "-u", "-c", "pass", "rankwarden-loader-worker", member.role.name])
            fork = await template.fork(
                title,
                member.attempt,
                member.tree.tag,
                [nowhere.fileno(), nowhere.fileno(), worker_fd],
                becomes="pool_worker",
            )
            if requester not in member.reports.clients:
                fork.discard()
            elif fork.release():
                return fork.pid, fork.kill_pipe
        if requester not in member.reports.clients:
            raise SpawnError("the process that asked for it has gone", 1)
        cold = replace(launch, argv=[python, "-u", "-c", WORKER_COMMAND.format(worker_fd)], inherits=(worker_fd,))
        child = spawn(cold, subprocess.DEVNULL, subprocess.DEVNULL, member.tree.tag)
        # If it cannot begin, the requester learns that from its status.
        child.close()
        return child.pid, child.kill_pipe

    def _template(
        self, command: PythonCommand, role: Role, launch: Launch, varying: Collection[str], preload: Sequence[str]
    ) -> Template:
        shared = sorted(item for item in launch.env.items() if item[0] not in varying)
        key = (command, role.name, launch.cwd, tuple(shared))
        if key not in self._templates:
            request = Request(
                command=command,
                varying=varying,
                preload=preload,
                insist=self._settings.start == "warm",
                # A mismatch needs the attempt to start again, which it does only for a failure of the group.
                may_hide=role.in_group and role.on_failure in (OnFailure.RESTART_GROUP, OnFailure.STOP_JOB),
            )
            cache = ImportCache(launch, varying, preload, self.cache_writer)
            self._templates[key] = Template(request, launch, cache, self._processes, self._router, self._journal)
        return self._templates[key]

    def _fall_back(self, cold: Cold, may_insist: bool) -> None:
        if self._settings.start == "warm" and may_insist:
            raise SpawnError(f"cannot start warm: {cold}", 126)
        if (str(cold), cold.quiet) not in self._reported_reasons:
            self._reported_reasons.add((str(cold), cold.quiet))
            self._journal.record(j.StartingCold(reason=str(cold), quiet=cold.quiet))
