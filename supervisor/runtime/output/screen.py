"""A console that is a terminal. Finished lines scroll up, and each unfinished line has its own row below them."""

import asyncio
import re

from ...runs.folding import Folding, Lines
from ...runs.labels import Source, drawn, relabelled
from ...system import terminal
from .console_writer import ConsoleWriter
from .lines import PROMPT_ENDS
from .rows import CURSOR_UP, Rows, width

_REDRAW_DELAY = 0.03
# With wrapping off a row takes one line however long it is, so we know how many lines to erase.
_WRAP_OFF, _WRAP_ON = b"\x1b[?7l", b"\x1b[?7h"
# A read can end inside an escape sequence or a UTF-8 character. That part is held back, or our next write would corrupt
# it.
_CUT_OFF = re.compile(rb"(\x1b(\[[0-9]{0,3})?|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_LONGEST_DRAWN = 8192


class Screen:
    def __init__(self, target: ConsoleWriter) -> None:
        self.target = target
        self.size = terminal.size_of(target.descriptor)
        self._live: dict[ScreenChannel, None] = {}
        self._lines_drawn = 0
        self._at_cursor: ScreenChannel | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._folding = Folding()
        self._folding_timer: asyncio.TimerHandle | None = None
        #: One of our own messages is among the held lines, so they must not be dropped.
        self._holds_a_message = False

    def say(self, text: bytes) -> None:
        self._holds_a_message = True
        self._print(self._folding.add(Lines(b"", text), None, self._loop.time()))

    def attach(self, label: bytes, source: Source | None) -> "ScreenChannel":
        return ScreenChannel(self, label, source)

    def show_held_lines(self) -> None:
        self._print(self._folding.flush(self._loop.time()))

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
        is_alone = self._lines_drawn == 1 and self._folding.due is None
        if in_place and is_alone and channel.fits(rows.rows[0] + end_of_row):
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
        shown = []
        if finished:
            lines = Lines(channel.label, finished.removesuffix(b"\n") + b"\n")
            self._print(shown := self._folding.add(lines, channel.source, self._loop.time()))
        if changed and not shown:
            if self._at_cursor is channel:
                self._at_cursor = None
            self._timer = self._timer or self._loop.call_later(_REDRAW_DELAY, self._redraw)
        return finished

    def _print(self, shown: list[Lines]) -> None:
        if shown:
            write = self.target.put if self._holds_a_message else self.target.offer
            self._holds_a_message = False
            write(self._redrawn(b"".join(drawn(each.label, each.text) for each in shown)))
        if self._folding_timer:
            self._folding_timer.cancel()
        due = self._folding.due
        self._folding_timer = None if due is None else self._loop.call_at(due, self._on_folding_due, due)

    def _on_folding_due(self, due: float) -> None:
        self._print(self._folding.tick(max(due, self._loop.time())))

    def _redraw(self) -> None:
        # What a prompt asks about comes before it, and a later redraw would erase what has been typed.
        at_a_prompt = any(not each.is_bar and each.rows.rows[-1].endswith(PROMPT_ENDS) for each in self._live)
        if at_a_prompt and not self._folding.awaits_a_line:
            self.show_held_lines()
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

    def __init__(self, screen: Screen, label: bytes, source: Source | None) -> None:
        self.rows = Rows()
        self.label = label
        #: None if no other process could print the same.
        self.source = source
        self._screen = screen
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
        return width(self.label) + width(row) < self._screen.size.columns

    def drawn(self, row: bytes) -> bytes:
        return self.label + self.relabelled(row)

    def relabelled(self, text: bytes) -> bytes:
        return relabelled(self.label, text)
