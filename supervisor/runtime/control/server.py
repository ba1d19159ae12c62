"""The job's control socket: one JSON line in, one JSON line out."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ...runs.folder import RunFolder
from ...system.peers import peer_of, short_address

Handler = Callable[[Mapping[str, Any]], Awaitable[Mapping[str, object]]]

_LONGEST_REQUEST = 4096
_TIMEOUT = 10.0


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
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        # From Python 3.13 on, starting the server looks the address up again.
        self._address = contextlib.ExitStack()
        try:
            folder.socket.unlink(missing_ok=True)
            os.fchmod(self._socket.fileno(), 0o600)
            self._socket.bind(self._address.enter_context(short_address(folder.socket)))
        except OSError:
            self._socket.bind(fallback_address(job_id))
        self._socket.listen(128)

    async def start(self) -> None:
        # uvloop closes a server that is garbage-collected.
        self._server = await asyncio.start_unix_server(self._serve, sock=self._socket, limit=_LONGEST_REQUEST)
        self._address.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._folder.socket.unlink()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                if peer_of(writer.get_extra_info("socket")).uid not in (os.geteuid(), 0):
                    raise Refusal("this job belongs to another user")
                reply = await self._answer(await self._request(reader))
            except Refusal as refusal:
                reply = {"error": str(refusal)}
            writer.write(json.dumps(reply).encode() + b"\n")
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), _TIMEOUT)
        except (OSError, RuntimeError, asyncio.TimeoutError):
            pass  # The client has disconnected, or has sent nothing.
        finally:
            writer.transport.abort()

    async def _request(self, reader: asyncio.StreamReader) -> object:
        try:
            return json.loads(await asyncio.wait_for(reader.readline(), _TIMEOUT))
        except (ValueError, RecursionError):
            raise Refusal("a request is one short line of JSON") from None

    async def _answer(self, request: object) -> Mapping[str, object]:
        if not isinstance(request, dict) or str(request.get("command")) not in self._handlers:
            raise Refusal(f"the commands that this job knows are: {', '.join(self._handlers)}")
        if request.get("job", self._job_id) != self._job_id:
            raise Refusal("that job has ended, and another one now uses its folder")
        return await self._handlers[request["command"]](request)
