"""Has `system/fork_server.py` fork the processes that start together, if they are many."""

import asyncio
import collections
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...system import fork_server, shortage
from ...system.fork_client import ForkServer
from ...system.spawn import HeldChild, Launch, SpawnError, program_of
from .children import Processes, Tree

if TYPE_CHECKING:
    from ...system.before_exec import Program

#: Below this, the supervisor has forked them itself before the server has started.
_FEWEST = 12
#: One server leaves cores idle while it forks, so this many get a second.
_FEWEST_FOR_TWO = 100
#: The server's own Python may be on a disk that has stalled.
_ANSWER_WAIT = 3.0


class _Request:
    def __init__(self, program: "Program", open_outputs: Callable[[], Sequence[int]]) -> None:
        self.program = program
        self.open_outputs = open_outputs
        self.child: HeldChild | None = None
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def discard(self) -> None:
        if child := self.child:
            self.child = None
            child.discard()

    def answer(self) -> None:
        if not (self.child and self.child.pid):
            self.discard()
        if not self.answered.done():
            self.answered.set_result(None)


class Forks:
    """A server lasts only while processes wait for it. Whatever goes wrong with it, they are forked without it."""

    def __init__(self, processes: Processes, early: ForkServer | None) -> None:
        self._processes = processes
        self._waiting: collections.deque[_Request] = collections.deque()
        self._task: asyncio.Task[None] | None = None
        self._unused = [self._own(early)] if early else []

    async def start(self, tree: Tree, launch: Launch, open_outputs: Callable[[], Sequence[int]]) -> None:
        """As `Processes.start`. `open_outputs` gives stdout and stderr, the same ones at each call.

        If this is cancelled, the program never begins.
        """
        request = _Request(program_of(launch, self._processes.new_tag()), open_outputs)
        if not launch.inherits and launch.stdin is None:
            self._waiting.append(request)
            self._task = self._task or asyncio.ensure_future(self._serve())
            try:
                await request.answered
            except asyncio.CancelledError:
                request.discard()
                raise
        if request.child and request.child.release():
            self._processes.await_start(tree, request.child, request.program["tag"])
        else:
            request.discard()
            self._processes.start(tree, launch, *open_outputs())

    def _own(self, server: ForkServer) -> tuple[ForkServer, Tree]:
        tree = Tree(lambda _: None, lambda: None, whole=True)
        self._processes.await_start(tree, server.child, server.tag)
        return server, tree

    async def _serve(self) -> None:
        servers, self._unused = self._unused, []
        try:
            with contextlib.suppress(OSError, SpawnError):
                for fewest in (_FEWEST, _FEWEST_FOR_TWO)[len(servers) :]:
                    if len(self._waiting) >= fewest:
                        servers.append(self._own(ForkServer(self._processes.new_tag())))
            await asyncio.gather(*(self._use(*each) for each in servers))
        finally:
            self._task = None
            while self._waiting:
                self._waiting.popleft().answer()

    async def _use(self, server: ForkServer, tree: Tree) -> None:
        with contextlib.closing(server), contextlib.suppress(OSError, SpawnError, asyncio.TimeoutError):
            while self._waiting:
                await self._fork_batch(server.line, server.sheet)
        # The last batch takes its forks now. Until then they would be killed with the server.
        await asyncio.sleep(0)
        self._processes.kill(tree)

    async def _fork_batch(self, line: socket.socket, sheet: int) -> None:
        batch: list[_Request] = []
        try:
            children, descriptors = [], []
            while self._waiting and len(batch) < fork_server.LARGEST_BATCH:
                if not (request := self._waiting.popleft()).answered.cancelled():
                    batch.append(request)
                    outputs = request.open_outputs()
                    request.child = child = HeldChild()
                    children.append(child)
                    descriptors += [*outputs, *child.far_ends]
                    if shortage.is_near_limit(max(child.far_ends)):
                        break
            fork_server.write_sheet(sheet, [each.program for each in batch])
            socket.send_fds(line, [b"."], descriptors, socket.MSG_NOSIGNAL)
            for child in children:
                child.close_far_ends()
            answered = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(line, 1), _ANSWER_WAIT)
            pids = fork_server.read_sheet(sheet) if answered else []
            for child, pid in zip(children, pids, strict=False):
                child.pid = pid
            if len(pids) < len(batch) or not answered:
                raise SpawnError("the server cannot fork", 126)
        finally:
            for request in batch:
                request.answer()
