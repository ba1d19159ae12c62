"""A console that is a terminal. Finished lines scroll up, and each unfinished line has its own row below them."""

import asyncio
import re

from ...system import terminal
from .console_writer import ConsoleWriter
from .rows import CURSOR_UP, Rows, width

_REDRAW_DELAY = 0.03
# With wrapping off a row takes one line however long it is, so we know how many lines to erase.
_WRAP_OFF, _WRAP_ON = b"\x1b[?7l", b"\x1b[?7h"
# A read can end inside an escape sequence or a UTF-8 character. That part is held back, or our next write would corrupt
# it.
_CUT_OFF = re.compile(rb"(\x1b(\[[0-9]{0,3})?|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
# Where the label is drawn again: after a carriage return and any erase-line sequences that follow it.
_LINE_START = re.compile(rb"\r(?:\x1b\[2K)*(?!\n)")
_LONGEST_DRAWN = 8192


class Screen:
    def __init__(self, target: ConsoleWriter) -> None:
        self.target = target
        self.size = terminal.size_of(target.descriptor)
        self._live: dict[ScreenChannel, None] = {}
        self._lines_drawn = 0
        self._at_cursor: ScreenChannel | None = None
        self._timer: asyncio.TimerHandle | None = None

    def say(self, text: bytes) -> None:
        self.target.put(self._redrawn(text))

    def attach(self, label: bytes) -> "ScreenChannel":
        return ScreenChannel(self, label)

    def show(self, channel: "ScreenChannel", data: bytes) -> bytes:
        """Draw a channel's output, and return the lines that it has finished."""
        rows = channel.rows
        in_place = self._at_cursor is channel and len(rows.rows) == 1 and not CURSOR_UP.search(data)
        end_of_row, newline, rest = data.partition(b"\n")
        finished = b""
        # If possible, append to the row without redrawing it, which keeps any input that the terminal echoed there.
        if in_place and not newline:
            self.target.offer(_WRAP_OFF + channel.relabelled(data) + _WRAP_ON)
            return self.scroll(channel, rows.feed(data), changed=False)
        if in_place and self._lines_drawn == 1 and channel.fits(rows.rows[0] + end_of_row):
            self.target.offer(channel.relabelled(end_of_row + newline))
            finished, data = rows.feed(end_of_row + newline), rest
            self._lines_drawn, self._at_cursor = 0, None
        return finished + self.scroll(channel, rows.feed(data))

    def scroll(self, channel: "ScreenChannel", finished: bytes, changed: bool = True) -> bytes:
        """Put finished lines above the live rows, and bring those up to date."""
        if not channel.is_bar:
            # The latest prompt goes last, where the cursor is. Bars keep their places.
            self._live.pop(channel, None)
        if any(channel.rows.rows):
            self._live[channel] = None
        else:
            self._live.pop(channel, None)
        if finished:
            lines = finished.removesuffix(b"\n").split(b"\n")
            self.target.offer(self._redrawn(b"".join(channel.drawn(line + b"\n") for line in lines)))
        elif changed:
            if self._at_cursor is channel:
                self._at_cursor = None
            self._timer = self._timer or asyncio.get_running_loop().call_later(_REDRAW_DELAY, self._redraw)
        return finished

    def _redraw(self) -> None:
        self.target.offer(self._redrawn(b""))

    def _redrawn(self, finished: bytes) -> bytes:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        erase = b""
        if self._lines_drawn:
            erase = b"\r" + b"\x1b[A" * (self._lines_drawn - 1) + b"\x1b[J"
        channels = sorted(self._live, key=lambda channel: not channel.is_bar)
        rows = [channel.drawn(row[-_LONGEST_DRAWN:]) for channel in channels for row in channel.rows.rows]
        rows = rows[-max(1, self.size.lines - 1) :]
        self._lines_drawn, self._at_cursor = len(rows), channels[-1] if channels else None
        return erase + finished + (_WRAP_OFF + b"\r\n".join(rows) + _WRAP_ON if rows else b"")


class ScreenChannel:
    """Connects one stream to the screen. Its log gets the final text of each row, not every progress bar update."""

    def __init__(self, screen: Screen, label: bytes) -> None:
        self.rows = Rows()
        self._screen = screen
        self._label = label
        self._cut_off = b""

    @property
    def is_bar(self) -> bool:
        return any(row.startswith(b"\r") for row in self.rows.rows)

    def feed(self, data: bytes) -> bytes:
        data, self._cut_off = self._cut_off + data, b""
        if cut := _CUT_OFF.search(data, max(0, len(data) - 5)):
            data, self._cut_off = data[: cut.start()], cut[0]
        return self._screen.show(self, data)

    def close(self) -> bytes:
        finished, self._cut_off = self.rows.feed(self._cut_off), b""
        return self._screen.scroll(self, finished + self.rows.finish())

    def fits(self, row: bytes) -> bool:
        return width(self._label) + width(row) < self._screen.size.columns

    def drawn(self, row: bytes) -> bytes:
        return self._label + self.relabelled(row)

    def relabelled(self, text: bytes) -> bytes:
        return _LINE_START.sub(lambda start: start[0] + self._label, text) if self._label else text
