"""The job's control socket: one JSON line in, one JSON line out."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ...runs.direct_line import direct_address
from ...runs.folder import RunFolder
from ...system import shortage
from ...system.peers import peer_of, short_address

Handler = Callable[[Mapping[str, Any]], Awaitable[Mapping[str, object]]]

_LONGEST_REQUEST = 4096
_TIMEOUT, _ACCEPT_PAUSE = 10.0, 0.1
_NOT_A_REQUEST = "a request is one short line of JSON"


class Refusal(Exception):
    """A request that the job will not carry out. The text is for the user."""


def fallback_address(job_id: str) -> str:
    """For a run folder on a file system that cannot hold a socket."""
    return f"\0rankwarden-control-{job_id}"


class ControlServer:
    def __init__(self, folder: RunFolder, job_id: str, handlers: Mapping[str, Handler]) -> None:
        self._folder = folder
        self._job_id = job_id
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._tasks: set[asyncio.Task[None]] = set()

    def listen_directly(self) -> None:
        """At an address that needs no disk."""
        with contextlib.suppress(OSError):
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            listener.bind(direct_address(self._job_id))
            listener.listen(128)
            self._await_clients(listener)

    def listen(self) -> None:
        """It touches the run folder, so call it on a thread."""
        try:
            self._folder.socket.unlink(missing_ok=True)
            os.fchmod(self._socket.fileno(), 0o600)
            with short_address(self._folder.socket) as address:
                self._socket.bind(address)
        except OSError:
            self._socket.bind(fallback_address(self._job_id))
        self._socket.listen(128)
        self._loop.call_soon_threadsafe(self._await_clients, self._socket)

    def remove(self) -> None:
        """Call it on a thread too."""
        with contextlib.suppress(OSError):
            self._folder.socket.unlink()

    def _await_clients(self, listener: socket.socket) -> None:
        self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            # A stop has to get through when no descriptor is free.
            connection = shortage.with_spare_descriptor(listener.accept)[0]
        except OSError:
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_ACCEPT_PAUSE, self._await_clients, listener)
            return
        self._tasks.add(task := asyncio.ensure_future(self._serve(connection)))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        # These errors mean that the client has disconnected, or has sent nothing.
        with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
            connection.setblocking(False)
            try:
                if peer_of(connection).uid not in (os.geteuid(), 0):
                    raise Refusal("this job belongs to another user")
                reply = await self._answer(await asyncio.wait_for(self._request(connection), _TIMEOUT))
            except Refusal as refusal:
                reply = {"error": str(refusal)}
            await asyncio.wait_for(self._loop.sock_sendall(connection, json.dumps(reply).encode() + b"\n"), _TIMEOUT)
        shortage.reserve_descriptors()

    async def _request(self, connection: socket.socket) -> object:
        line = b""
        while b"\n" not in line and (more := await self._loop.sock_recv(connection, _LONGEST_REQUEST)):
            if len(line := line + more) > _LONGEST_REQUEST:
                raise Refusal(_NOT_A_REQUEST)
        try:
            return json.loads(line.partition(b"\n")[0])
        except (ValueError, RecursionError):
            raise Refusal(_NOT_A_REQUEST) from None

    async def _answer(self, request: object) -> Mapping[str, object]:
        if not isinstance(request, dict) or str(request.get("command")) not in self._handlers:
            raise Refusal(f"the commands that this job knows are: {', '.join(self._handlers)}")
        if request.get("job", self._job_id) != self._job_id:
            raise Refusal("that job has ended, and another one now uses its folder")
        return await self._handlers[request["command"]](request)
