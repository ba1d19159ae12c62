"""A console that is not a terminal. It shows whole lines, so that processes do not mix within a line."""

import asyncio
import os

from ...runs.labels import LONGEST_LINE, labelled
from .console_writer import ConsoleWriter

_TIMEOUT = 0.1
PROMPT_ENDS = (b": ", b"? ", b"> ", b") ", b"] ")


class LineConsole:
    def __init__(self, target: ConsoleWriter) -> None:
        self.target = target
        self.channels = 0
        self.interactive = os.isatty(0) and not target.is_file
        #: The channel whose unfinished line was written last, if any.
        self.open_line: object = None

    def say(self, text: bytes) -> None:
        self.target.put(b"\n" + text if self.open_line else text)
        self.open_line = None

    def attach(self, label: bytes, source: object) -> "LineChannel":
        self.channels += 1
        return LineChannel(self, label)


class LineChannel:
    """Connects one stream to the console. `feed` and `close` return the bytes for the stream's log."""

    def __init__(self, console: LineConsole, label: bytes) -> None:
        self._console = console
        self._label = label
        self._held = bytearray()
        self._timer: asyncio.TimerHandle | None = None
        self._mid_line = False

    def feed(self, data: bytes) -> bytes:
        if end := data.rfind(b"\n") + 1:
            self._show(bytes(self._held) + data[:end] if self._held else data[:end])
            self._held.clear()
        self._held += data[end:]
        if len(self._held) > LONGEST_LINE:
            self._release()
        elif self._held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TIMEOUT, self._release_if_due)
        return data

    def close(self) -> bytes:
        if self._timer:
            self._timer.cancel()
        self._release()
        self._console.channels -= 1
        return b""

    def _release_if_due(self) -> None:
        """Show an unfinished line if it is a progress bar or a prompt, or no other stream could interrupt it."""
        self._timer = None
        held = self._held
        prompt = held.endswith(b"(Pdb) ") or (self._console.interactive and held.endswith(PROMPT_ENDS))
        if prompt or b"\r" in held[:-1] or self._console.channels == 1:
            self._release()

    def _release(self) -> None:
        if self._held:
            self._show(bytes(self._held))
            self._held.clear()

    def _show(self, text: bytes) -> None:
        console = self._console
        if console.open_line is self:
            text = labelled(self._label, text)[len(self._label) :]
        else:
            if self._mid_line and not (text := text.removeprefix(b"\n")):
                # The output that interrupted our line has already written this newline.
                self._mid_line = False
                return
            text = (b"\n" if console.open_line else b"") + labelled(self._label, text)
        self._mid_line = not text.endswith(b"\n")
        console.open_line = self if self._mid_line else None
        console.target.offer(text)
