"""Finding out when a process is ready. The core owns the time limit."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from ...plan.errors import PlanError
from ...plan.values import endpoint
from ...system.spawn import Launch, SpawnError
from ..output.stream import Stream
from .children import Processes

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_NETWORK_TIMEOUT = 5.0
_LONGEST_LINE = 16 * 1024


class ReadinessCheck:
    """Create it before the process starts, so that a file from an earlier process does not count."""

    def __init__(
        self, check: str, target: Sequence[str], launch: Launch, processes: Processes, on_ready: Callable[[], None]
    ) -> None:
        self._check = check
        self._target = target
        self._launch = launch
        self._processes = processes
        self._on_ready: Callable[[], None] | None = on_ready
        self._task: asyncio.Task[None] | None = None
        self._started = False
        self._stale_file = self._file_state() if check == "file" else None
        #: What the last try found, for the report if it never succeeds.
        self.obstacle = {
            "log": f"no line of its output matched {' '.join(target)!r}",
            "notify": "it never called rankwarden.ready()",
        }.get(check, f"{' '.join(target)} gave no answer")

    def start(self, streams: Sequence[Stream]) -> None:
        self._started = True
        tries = {"tcp": self._tcp, "http": self._http, "file": self._file, "command": self._command}
        if self._check in tries:
            self._task = asyncio.ensure_future(self._keep_trying(tries[self._check]))
        elif self._check == "log":
            for stream in streams:
                stream.listeners.append(self._line_watcher())

    def notified(self) -> None:
        if self._check == "notify":
            self._succeed()

    def finish(self) -> None:
        """The process has exited or is being stopped. One that never started cannot have made the file."""
        if self._started and self._check == "file" and self._file_state() not in (None, self._stale_file):
            self._succeed()
        self._on_ready = None
        if self._task:
            self._task.cancel()

    def _succeed(self) -> None:
        on_ready, self._on_ready = self._on_ready, None
        if on_ready:
            on_ready()

    async def _keep_trying(self, obstacle_of: Callable[[], Awaitable[str | None]]) -> None:
        pause = _FIRST_PAUSE
        while obstacle := await obstacle_of():
            self.obstacle = obstacle
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        self._succeed()

    async def _tcp(self) -> str | None:
        try:
            host, port = endpoint(self._target[0]) or ("", 0)
            _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _NETWORK_TIMEOUT)
        except (OSError, ValueError, PlanError, asyncio.TimeoutError) as error:
            return f"nothing accepts connections at {self._target[0]} ({str(error) or 'timed out'})"
        writer.close()
        return None

    async def _http(self) -> str | None:
        return await asyncio.to_thread(_http_obstacle, self._target[0])

    async def _file(self) -> str | None:
        if (state := self._file_state()) is None:
            return f"{self._target[0]} does not exist"
        return f"{self._target[0]} has not changed since before the start" if state == self._stale_file else None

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

    def _line_watcher(self) -> Callable[[bytes], None]:
        text, held = self._target[0], b""
        try:
            # As a pattern, "[READY]" would match nearly any line.
            pattern = re.compile(text if re.search(r"[\\^$*+?|]", text) else re.escape(text))
        except (re.error, OverflowError):
            pattern = re.compile(re.escape(text))

        def watch(data: bytes) -> None:
            nonlocal held
            if self._on_ready:
                lines = (held + data).split(b"\n")
                held = lines[-1][-_LONGEST_LINE:]
                decoded = (line.decode(errors="replace").rstrip("\r") for line in lines)
                if any(text in line or pattern.search(line[-_LONGEST_LINE:]) for line in decoded):
                    self._succeed()

        return watch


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
