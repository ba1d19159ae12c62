"""The rows that one process is still drawing on: progress bars, prompts, unfinished lines."""

import re

from ...runs.labels import LONGEST_LINE

CURSOR_UP = re.compile(rb"\x1b\[([0-9]{0,3})A")
_ROW_CHANGE = re.compile(rb"(\n|\x1b\[[0-9]{0,3}A)")
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_CURSOR_RIGHT = re.compile(rb"\x1b\[[0-9]*C")
_MAX_ROWS = 100
_MAX_FRAMES = 8


class Rows:
    """Keeps each row as the bytes that drew it, so that redrawing needs no terminal emulation."""

    def __init__(self) -> None:
        self.rows = [b""]
        self._cursor = 0

    def feed(self, data: bytes) -> bytes:
        """Draw `data`, and return the lines that are now finished."""
        finished: list[bytes] = []
        for piece in _ROW_CHANGE.split(data):
            if piece == b"\n" and self._cursor < len(self.rows) - 1:
                self._cursor += 1
                self._draw(b"\r")
            elif piece == b"\n":
                finished += self._take_all()
            elif up := CURSOR_UP.fullmatch(piece):
                self._move_up(int(up[1] or 1))
            elif piece:
                self._draw(piece)
        if len(self.rows[self._cursor]) > LONGEST_LINE:
            finished += self._take_all()
        return b"".join(line + b"\n" for line in finished)

    def finish(self) -> bytes:
        """What is left at the end, with no final newline."""
        return b"\n".join(row for row in self._take_all() if width(row))

    def _take_all(self) -> list[bytes]:
        rows, self.rows, self._cursor = self.rows, [b""], 0
        return rows

    def _draw(self, text: bytes) -> None:
        row = self.rows[self._cursor] + text
        self.rows[self._cursor] = _without_hidden_frames(row) if b"\r" in text else row

    def _move_up(self, steps: int) -> None:
        # Earlier rows have scrolled away among other processes' lines, so add empty rows to move up into.
        missing = min(max(0, steps - self._cursor), _MAX_ROWS - len(self.rows))
        self.rows[:0] = [b""] * missing
        self._cursor = max(0, self._cursor + missing - steps)


def width(text: bytes) -> int:
    """About how many columns the text covers."""
    return max(len(frame.decode(errors="replace")) for frame in _ESCAPE.sub(b"", text).split(b"\r"))


def _without_hidden_frames(row: bytes) -> bytes:
    """Drop what later text has overwritten after a carriage return."""
    *earlier, last = row.split(b"\r")
    kept, covered = [last], 0
    for frame in reversed(earlier):
        if b"\x1b[2K" in kept[-1] or len(kept) == _MAX_FRAMES:
            break
        if not _CURSOR_RIGHT.search(kept[-1]):
            covered = max(covered, width(kept[-1]))
        if width(frame) > covered:
            kept.append(frame)
    return (b"\r" if len(kept) <= len(earlier) else b"") + b"\r".join(reversed(kept))
