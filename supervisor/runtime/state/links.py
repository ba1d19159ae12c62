"""Connections between the job's nodes, for kept state. Both ends prove that they know the attempt's key."""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

T = TypeVar("T")

_NONCE, _PROOF = 16, 32
_LONGEST_MESSAGE = 4096
_HANDSHAKE_LIMIT = 5.0
#: Callers that have proved nothing yet cannot use up the descriptors that a restart needs.
_MOST_UNPROVEN = 64
_ACCEPT_PAUSE = 0.1
#: Whatever goes wrong with one connection.
LINK_ERRORS = (OSError, EOFError, asyncio.TimeoutError, msgspec.DecodeError)


class Link:
    """Short messages on the loop. A thread takes a copy of the socket for a slot's bytes."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        #: Signs the slots that are sent on this connection.
        self.key = b""
        self._loop = asyncio.get_running_loop()

    async def send(self, message: object) -> None:
        data = msgspec.json.encode(message)
        await self._loop.sock_sendall(self.socket, len(data).to_bytes(2, "little") + data)

    async def receive(self, kind: type[T]) -> T:
        if (size := int.from_bytes(await self._read(2), "little")) > _LONGEST_MESSAGE:
            raise EOFError("a message is too long")
        return msgspec.json.decode(await self._read(size), type=kind)

    async def prove(self, key: bytes, is_caller: bool) -> None:
        await self._loop.sock_sendall(self.socket, ours := os.urandom(_NONCE))
        theirs = await self._read(_NONCE)
        nonces = ours + theirs if is_caller else theirs + ours
        caller, callee, self.key = (hmac.digest(key, role + nonces, "sha256") for role in (b"1", b"2", b"3"))
        # The callee shows nothing to a stranger.
        if is_caller:
            await self._loop.sock_sendall(self.socket, caller)
        if not hmac.compare_digest(await self._read(_PROOF), callee if is_caller else caller):
            raise EOFError("the other end is not a node of this attempt")
        if not is_caller:
            await self._loop.sock_sendall(self.socket, callee)

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(self.socket, size - len(data))):
                raise EOFError("the connection was closed")
            data += more
        return data

    def close(self) -> None:
        """It also wakes a thread that is using a copy of the socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


async def connect(host: str, port: int, key: bytes) -> Link:
    # Not by the loop: uvloop looks names up on libuv's threads, and libuv aborts if it cannot make them.
    link = Link(await asyncio.to_thread(socket.create_connection, (host, port), _HANDSHAKE_LIMIT))
    try:
        await asyncio.wait_for(link.prove(key, is_caller=True), _HANDSHAKE_LIMIT)
    except BaseException:
        link.close()
        raise
    return link


class Listener:
    """For one attempt. It takes no caller before `serve`."""

    def __init__(self) -> None:
        if socket.has_dualstack_ipv6():
            self._socket = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
        else:
            self._socket = socket.create_server(("", 0), backlog=1024)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._unproven: dict[asyncio.Task[None], None] = {}

    async def serve(self, key: bytes, handle: Callable[[Link], Awaitable[None]]) -> None:
        tasks: set[asyncio.Task[None]] = set()
        try:
            while True:
                try:
                    link = Link((await asyncio.get_running_loop().sock_accept(self._socket))[0])
                except OSError:
                    await asyncio.sleep(_ACCEPT_PAUSE)
                    continue
                if len(self._unproven) >= _MOST_UNPROVEN:
                    del self._unproven[oldest := next(iter(self._unproven))]
                    oldest.cancel()
                tasks.add(task := asyncio.ensure_future(self._take(link, key, handle)))
                self._unproven[task] = None
                task.add_done_callback(tasks.discard)
                task.add_done_callback(lambda done, link=link: self._end(done, link))  # type: ignore[misc]
        finally:
            for task in tasks:
                task.cancel()

    async def _take(self, link: Link, key: bytes, handle: Callable[[Link], Awaitable[None]]) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            await asyncio.wait_for(link.prove(key, is_caller=False), _HANDSHAKE_LIMIT)
            self._unproven.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            await handle(link)

    def _end(self, task: asyncio.Task[None], link: Link) -> None:
        self._unproven.pop(task, None)
        link.close()

    def close(self) -> None:
        self._socket.close()
