"""Our stdout and stderr. They share one console if they are the same file or terminal."""

import os
from collections.abc import Callable

from ...core.records import journal as j
from ...core.records.journal_format import Record
from ...system import terminal
from .console_writer import ConsoleWriter
from .lines import LineConsole
from .screen import Screen
from .writer import BACKLOG, Writer

# Enough for the final summary and the lines before it.
_KEPT_ON_DISCARD = 32 * 1024


class Consoles:
    def __init__(self, record: Callable[[Record], None]) -> None:
        self._record = record
        self.stderr = self._open(2, "stderr")
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        self.stdout = self.stderr if same else self._open(1, "stdout")
        self._distinct = [self.stderr] if same else [self.stdout, self.stderr]

    def _open(self, descriptor: int, name: str) -> LineConsole | Screen:
        writer = ConsoleWriter(
            descriptor,
            on_loss=lambda lost: self._record(j.ConsoleStalled(stream=name, lost_bytes=lost)),
            on_close=lambda error: self._record(j.ConsoleClosed(stream=name, reason=error.strerror)),
        )
        capable = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        return Screen(writer) if capable else LineConsole(writer)

    def say(self, text: str) -> None:
        self.stderr.say(text.encode(errors="replace") + b"\n")

    def update_sizes(self) -> None:
        for console in self._distinct:
            if isinstance(console, Screen):
                console.size = terminal.size_of(console.target.descriptor)

    def raise_backlog_limit(self) -> None:
        """Buffer more during a stop, so that a rank does not spend its grace blocked on a slow console."""
        for console in self._distinct:
            console.target.writer.set_limit(4 * BACKLOG)

    def reset_backlog_limit(self) -> None:
        for console in self._distinct:
            console.target.writer.set_limit(BACKLOG)

    @property
    def file_writers(self) -> list[Writer]:
        """Of the consoles that are files on a disk."""
        return [console.target.writer for console in self._distinct if console.target.is_file]

    async def flush(self) -> None:
        for console in self._distinct:
            if isinstance(console, Screen):
                console.show_held_lines()
            if not await console.target.writer.flush():
                console.target.writer.give_up()

    def discard_backlog(self) -> None:
        for console in self._distinct:
            console.target.writer.discard(keep_last=_KEPT_ON_DISCARD)
