"""Finding out when a process is ready. The core owns the time limit."""

import asyncio
import importlib
import os
import socket
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from ...plan.errors import PlanError
from ...plan.model import Role
from ...plan.values import endpoint
from ...system.spawn import Launch, SpawnError
from ..output.stream import Stream
from .children import Processes
from .line_matcher import LineMatcher

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_NETWORK_TIMEOUT = 5.0
_LIBRARIES = {"log": "regex", "http": "http.client"}


def import_libraries(roles: Sequence[Role]) -> None:
    """Before the job begins, since an import needs a free descriptor. A job that has no use for them starts sooner."""
    for check in {role.ready.check for role in roles if role.ready} & _LIBRARIES.keys():
        importlib.import_module(_LIBRARIES[check])


class ReadinessCheck:
    def __init__(
        self, check: str, target: Sequence[str], launch: Launch, processes: Processes, on_ready: Callable[[], None]
    ) -> None:
        self._check = check
        self._target = target
        self._launch = launch
        self._processes = processes
        self._on_ready: Callable[[], None] | None = on_ready
        self._task: asyncio.Task[None] | None = None
        self._old_file: tuple[int, int] | None = None
        self._matcher = LineMatcher(target[0], self._succeed) if check == "log" else None
        self._obstacle = {
            "log": f"no line of its output matched {' '.join(target)!r}",
            "notify": "it never called rankwarden.ready()",
        }.get(check, f"{' '.join(target)} gave no answer")

    @property
    def obstacle(self) -> str:
        """What the last try found, for the report if it never succeeds."""
        is_slow = self._matcher is not None and self._matcher.has_skipped
        return self._obstacle + "; the pattern was too slow for some lines" * is_slow

    def note_old_file(self) -> None:
        """Call it on a thread before the process starts, so that a file from an earlier process does not count."""
        if self._check == "file":
            self._old_file = self._file_state()

    def start(self, streams: Sequence[Stream]) -> None:
        tries = {"tcp": self._tcp, "http": self._http, "file": self._file, "command": self._command}
        if self._matcher:
            for stream in streams:
                stream.listeners.append(self._matcher.listener())
        elif self._check in tries and self._on_ready:
            self._task = asyncio.ensure_future(self._keep_trying(tries[self._check]))

    def notified(self) -> None:
        if self._check == "notify":
            self._succeed()

    @property
    def needs_last_look(self) -> bool:
        """A process that has exited may have become ready just before."""
        return self._on_ready is not None and self._check in ("file", "log")

    async def last_look(self) -> None:
        if self._matcher:
            await self._matcher.catch_up()
        elif not await self._file():
            self._succeed()

    def close(self) -> None:
        self._on_ready = None
        if self._matcher:
            self._matcher.close()
        if self._task:
            self._task.cancel()

    def _succeed(self) -> None:
        if on_ready := self._on_ready:
            self.close()
            on_ready()

    async def _keep_trying(self, obstacle_of: Callable[[], Awaitable[str | None]]) -> None:
        pause = _FIRST_PAUSE
        while obstacle := await obstacle_of():
            self._obstacle = obstacle
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        self._succeed()

    async def _tcp(self) -> str | None:
        return await asyncio.to_thread(_tcp_obstacle, self._target[0])

    async def _http(self) -> str | None:
        return await asyncio.to_thread(_http_obstacle, self._target[0])

    async def _file(self) -> str | None:
        if (state := await asyncio.to_thread(self._file_state)) is None:
            return f"{self._target[0]} does not exist"
        return f"{self._target[0]} has not changed since before the start" if state == self._old_file else None

    def _file_state(self) -> tuple[int, int] | None:
        try:
            status = os.stat(os.path.join(self._launch.cwd or "", self._target[0]))
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns

    async def _command(self) -> str | None:
        launch = replace(self._launch, argv=self._target, shares_stdin=False, shielded=False)
        try:
            status = await self._processes.run(launch)
        except SpawnError as error:
            return str(error)
        return f"{self._target[0]} ended with status {status}" if status else None


def _tcp_obstacle(address: str) -> str | None:
    try:
        socket.create_connection(endpoint(address) or ("", 0), _NETWORK_TIMEOUT).close()
    except (OSError, ValueError, PlanError) as error:
        return f"nothing accepts connections at {address} ({error})"
    return None


def _http_obstacle(url: str) -> str | None:
    # Not urllib: it would go through the user's proxy, and follow redirects to other hosts.
    import http.client
    import urllib.parse

    try:
        parts = urllib.parse.urlsplit(url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = connect(parts.netloc, timeout=_NETWORK_TIMEOUT)
        try:
            connection.request("GET", parts._replace(scheme="", netloc="", fragment="").geturl() or "/")
            status = connection.getresponse().status
        finally:
            connection.close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"{url} gave no answer ({error})"
    return f"{url} answered {status}" if status >= 400 else None
