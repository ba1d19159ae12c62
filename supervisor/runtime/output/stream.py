"""Reads one process's stdout or stderr, and passes it to the console, the logs and any listeners."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence

from ...runs.labels import Source
from ...system import terminal
from ..errors import guarded
from .lines import LineChannel, LineConsole
from .logfile import LogFile
from .rows import width
from .screen import Screen, ScreenChannel
from .writer import Writer

_CHUNK = 256 * 1024
_TAIL = 32 * 1024
# Bounds the last drain, in case the descriptor was passed to a process outside the job.
_MAX_FINAL_READS = 64


class Stream:
    """Owns both ends of the pipe or pseudo-terminal."""

    def __init__(
        self,
        logs: Sequence[LogFile],
        disk: Writer,
        console: LineConsole | Screen | None,
        label: bytes,
        source: Source | None = None,
    ) -> None:
        #: Each is called with every chunk, as it was written.
        self.listeners: list[Callable[[bytes], None]] = []
        #: The last output.
        self.tail = b""
        #: Reading has stopped until a slow destination catches up, so the process may block.
        self.paused = False
        self._loop = asyncio.get_running_loop()
        self._logs = logs
        self._writers = [disk, console.target.writer] if console else [disk]
        self._label_width = width(label)
        self._screen = console if isinstance(console, Screen) else None
        self._descriptor: int | None
        self._descriptor, self.process_end = self._open()
        self._channel: LineChannel | ScreenChannel | None = console.attach(label, source) if console else None
        os.set_blocking(self._descriptor, False)
        self.follow_screen_size()

    def _open(self) -> tuple[int, int]:
        if self._screen:
            with contextlib.suppress(OSError):
                return terminal.open_pty()
            self._screen = None
        return os.pipe()

    def close_process_end(self) -> None:
        """Call it once the process has its own copy. The stream then ends when the last copy is closed."""
        if self.process_end >= 0:
            os.close(self.process_end)
        self.process_end = -1

    def follow_screen_size(self) -> None:
        if self._screen and self._descriptor is not None:
            columns, lines = self._screen.size
            terminal.resize(self._descriptor, max(20, columns - self._label_width), lines)

    def drain(self) -> None:
        """Read what has been written so far, even if the destinations are congested."""
        for _ in range(_MAX_FINAL_READS):
            if not self._read():
                break

    def close(self) -> None:
        self.close_process_end()
        self.drain()
        self._end()

    def start_reading(self) -> None:
        self.paused = False
        if self._descriptor is not None:
            self._loop.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        for writer in self._writers:
            if writer.congested and self._descriptor is not None:
                self.paused = True
                self._loop.remove_reader(self._descriptor)
                writer.when_clear(self.start_reading)
                return
        self._read()

    def _read(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # A pseudo-terminal ends with EIO.
        if not data:
            self._end()
            return False
        self.tail = data[-_TAIL:] if len(data) >= _TAIL else (self.tail + data)[-_TAIL:]
        logged = data
        if self._channel:
            with guarded():
                logged = self._channel.feed(data)
        self._log(logged)
        self._tell_listeners(data)
        return True

    def _tell_listeners(self, data: bytes) -> None:
        for listener in self.listeners:
            with guarded():
                listener(data)

    def _log(self, data: bytes) -> None:
        for log in self._logs:
            log.offer(data)

    def _end(self) -> None:
        if self._descriptor is None:
            return
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
        self._descriptor = None
        if self._channel:
            with guarded():
                self._log(self._channel.close())
        self._tell_listeners(b"")
        for log in self._logs:
            log.close()
