"""The process that serves the ranks' store. It starts at the first connection, and lasts as long as the job."""

import asyncio
import contextlib
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping

from msgspec.structs import replace

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.identity import UnitId
from ...inside.channel import PROBE_VARIABLE
from ...inside.patching import OUR_FOLDER
from ...system.spawn import Launch, SpawnError
from ..journal import Journal
from ..processes.children import Processes, Tree
from ..processes.member import Member
from ..processes.retrying import retrying
from ..warm.starter import Starter
from .store_port import StorePort, is_python

_SCRIPT = os.path.join(OUR_FOLDER, "store", "server.py")
#: What a TCPStore client sends first.
_GREETING = b"\x00" + (0x3C85F7CE).to_bytes(4, sys.byteorder)
_GREETING_WAIT = 5.0

#: Starts the server's process, given its end of our socket. Returns False if this way is not open.
Way = Callable[[Tree, int], Awaitable[bool]]


class StoreServer:
    def __init__(
        self,
        port: StorePort,
        members: Mapping[UnitId, Member],
        processes: Processes,
        starter: Starter,
        journal: Journal,
        post: Callable[[ev.Event], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._port = port
        self._members = members
        self._processes = processes
        self._starter = starter
        self._journal = journal
        self._post = post
        self._watched: int | None = None
        self._task: asyncio.Task[None] | None = None
        #: To the server's process, while there is one.
        self._socket: socket.socket | None = None

    def end_attempt(self) -> None:
        self._stop_watching()
        self._port.end_attempt()

    def begin_attempt(self) -> None:
        if self._port.listener is None:
            self.close()
        elif self._task:
            self._send_listener()
        else:
            self._watch()

    def give_way(self) -> None:
        """The script has failed, and may have wanted to listen at MASTER_PORT itself."""
        if self._port.is_wanted:
            self._port.leave_to_rank_0()
            self._journal.record(j.StoreLeftToRank(reason="the script has found a port in use"))

    def close(self) -> None:
        self._stop_watching()
        if self._task:
            self._task.cancel()
        self._task = self._socket = None

    def _watch(self) -> None:
        def on_connection() -> None:
            self._stop_watching()
            self._task = asyncio.ensure_future(self._run())

        if self._port.listener:
            self._watched = self._port.listener.fileno()
            self._loop.add_reader(self._watched, on_connection)

    def _stop_watching(self) -> None:
        if self._watched is not None:
            self._loop.remove_reader(self._watched)
        self._watched = None

    def _send_listener(self) -> None:
        if self._socket and (listener := self._port.listener):
            # If it has died, `_serve` is about to find that out.
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._socket, [b"%d" % self._port.number], [listener.fileno()], socket.MSG_NOSIGNAL)

    async def _run(self) -> None:
        # Twice, since a signal that is sent to the whole job can end a process that is still starting.
        for way in [*self._ways()] * 2:
            with contextlib.suppress(SpawnError, OSError):
                if await retrying(functools.partial(self._serve, way)):
                    self._journal.record(j.StoreLost())
                    self._task = None
                    self._watch()
                    return
        self._port.leave_to_rank_0()
        await self._restart_for_a_rank_that_waits()

    def _ways(self) -> Iterator[Way]:
        """The ranks' own torch comes first: an older server lacks some of their requests."""
        launches = {member: member.launch for member in self._members.values() if member.launch and member.error_file}
        pythons = {launch.argv[0]: launch for launch in launches.values() if is_python(launch.argv[0])}
        if warm := next((member for member in launches if member.is_warm), None):
            yield functools.partial(self._starter.fork_store_server, warm)
        for python, launch in pythons.items():
            yield functools.partial(self._spawn, python, launch)
        for launch in list(launches.values())[:1]:
            yield functools.partial(self._spawn, sys.executable, replace(launch, env=os.environ, cwd=None))

    async def _spawn(self, python: str, like: Launch, tree: Tree, descriptor: int) -> bool:
        launch = Launch(
            argv=[python, _SCRIPT, str(descriptor)],
            env={name: value for name, value in like.env.items() if name != PROBE_VARIABLE},
            cwd=like.cwd,
            shares_stdin=False,
            inherits=(descriptor,),
            shielded=True,
            file_limit=like.file_limit,
        )
        self._processes.start(tree, launch, subprocess.DEVNULL, subprocess.DEVNULL)
        return True

    async def _serve(self, way: Way) -> bool:
        """Returns when the process has ended: True if it ever served."""
        tree, has_served = Tree(lambda _: None, lambda: None, whole=True), False
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, contextlib.suppress(ConnectionError):
            with theirs:
                if not await way(tree, theirs.fileno()):
                    return False
            try:
                ours.setblocking(False)
                self._socket = ours
                self._send_listener()
                while await self._loop.sock_recv(ours, 16):
                    has_served = True
            finally:
                self._socket = None if self._socket is ours else self._socket
                self._processes.kill(tree)
        return has_served

    async def _restart_for_a_rank_that_waits(self) -> None:
        """No Python that we know has torch. A connection from anything but torch must not disturb the job."""
        while self._port.listener:
            with contextlib.suppress(OSError, asyncio.TimeoutError), self._port.listener.dup() as listener:
                listener.setblocking(False)
                with (await self._loop.sock_accept(listener))[0] as client:
                    if await asyncio.wait_for(self._loop.sock_recv(client, 5), _GREETING_WAIT) == _GREETING:
                        self._journal.record(j.StoreLeftToRank(reason="no Python that the launcher can run has torch"))
                        self._post(ev.RestartRequested())
                        return
            await asyncio.sleep(0.05)
