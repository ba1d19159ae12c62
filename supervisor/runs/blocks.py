"""Finds tracebacks and warnings in a process's output, and says when two are alike."""

import hashlib
import re
from collections.abc import Sequence

from .labels import Source

#: torch's C++ code writes 1 March as W301, and its Python code as W0301.
MAY_START_A_BLOCK = re.compile(rb"Traceback \(most|Warning|WARN|W[0-9]{3,4} [0-9]")

#: Only this much of a line is searched, which bounds the time that a pattern can take.
_HEAD = 400
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_TORCH_PREFIX = re.compile(rb"\A\[rank[0-9]+\]: ?")
_TRACEBACK = re.compile(rb"( *\+ Exception Group )?Traceback \(most recent call last\):")
_CHAINED = (b"During handling of the above exception", b"The above exception was the direct cause")
_PYTHON_WARNING = re.compile(rb"([^/ ]{1,100}:[0-9]+): (\w*Warning): ")
_SOURCE_LINE = re.compile(rb"  \S")
_LOGGED_WARNING = re.compile(rb"\[?W[0-9]{3,4} [0-9]|Warning\b|.{0,100}?\bWARN(ING)?\b")
#: A logger's time, and the pid that torch puts after it. They differ between ranks that say the same.
_LOGGED_TIME = re.compile(
    rb"\A\[?W[0-9]{3,4} [0-9]{2}:[0-9]{2}:[0-9.]+( +[0-9]+ )?"
    rb"|\A(.{0,30}?)[0-9]{2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?(?=.{0,100}WARN)"
)
#: The most lines that a message is taken to have after its first.
_MESSAGE_LINES = 30
_EXCERPT = 40


class Block:
    """Lines of one stream that are folded together or not at all."""

    #: It is known that more lines belong to it.
    is_cut_short = False
    _noun = "warning"

    def __init__(self, source: Source, first: bytes, title: bytes, known_lines: int = 0) -> None:
        self.source = source
        self._lines = [first]
        self._title = title
        self._known_lines = known_lines

    def take(self, line: bytes) -> bool:
        """Adds the stream's next line, if it belongs here."""
        if belongs := self._belongs(line):
            self._lines.append(line)
        return belongs

    def key(self) -> object:
        text = _LOGGED_TIME.sub(rb"\2", self.text_for_several(), count=1)
        return self.source.role, self.source.attempt, hashlib.blake2b(text, digest_size=16).digest()

    def text(self) -> bytes:
        return b"".join(line + b"\n" for line in self._lines)

    def text_for_several(self) -> bytes:
        return b"".join(_TORCH_PREFIX.sub(b"", line) + b"\n" for line in self._lines)

    def reference(self, rank: int) -> bytes:
        title = "".join(filter(str.isprintable, self._title.decode(errors="replace")))
        return f"(the same {self._noun} as rank {rank} above: {title})\n".encode()

    def _belongs(self, line: bytes) -> bool:
        text = _plain(line)
        return len(self._lines) <= self._known_lines or (text[:1].isspace() and not _TRACEBACK.match(text))


class _Traceback(Block):
    """Nothing marks the end of an exception's message, so the lines that follow at once are taken as part of it."""

    _noun = "traceback"

    def __init__(self, source: Source, first: bytes) -> None:
        is_group = not _plain(first).startswith(b"Traceback")
        super().__init__(source, first, b"ExceptionGroup" if is_group else b"unfinished")
        self.is_cut_short = not is_group
        self._has_prefix = bool(_TORCH_PREFIX.match(first))
        self._message_lines = 0
        self._is_chained = False

    def _belongs(self, line: bytes) -> bool:
        text = _plain(line)
        if text and self._has_prefix != bool(_TORCH_PREFIX.match(line)):
            return False
        if not text or text[:1].isspace():
            return True
        if self.is_cut_short:
            self.is_cut_short, self._title, self._message_lines = False, text.partition(b":")[0][:_EXCERPT], 0
            return True
        if _TRACEBACK.match(text):
            self.is_cut_short, self._is_chained = self._is_chained, False
            return self.is_cut_short
        self._is_chained = text.startswith(_CHAINED)
        self._message_lines += 1
        return self._has_prefix or (self._message_lines <= _MESSAGE_LINES and not _starts_a_warning(text))


def block_at(lines: Sequence[bytes], number: int, source: Source) -> Block | None:
    """The block that starts at that line, of some that were written together."""
    line = lines[number]
    if not MAY_START_A_BLOCK.search(line, 0, _HEAD):
        return None
    text = _plain(line)
    if _TRACEBACK.match(text):
        return _Traceback(source, line)
    if warning := _PYTHON_WARNING.search(text):
        following = lines[number + 1 : number + 2 + _MESSAGE_LINES]
        return Block(source, line, warning[2] + b" at " + warning[1], _through_source(following))
    if _LOGGED_WARNING.match(text):
        message = text.rpartition(b"] ")[2] if text.lstrip(b"[")[1:2].isdigit() else text
        message = _LOGGED_TIME.sub(b"", message, count=1).strip()
        return Block(source, line, message[:_EXCERPT] + b"..." * (len(message) > _EXCERPT))
    return None


def _through_source(lines: Sequence[bytes]) -> int:
    """Python ends a warning with its line of code, however many lines its message has."""
    for count, text in enumerate(map(_plain, lines), 1):
        if _TRACEBACK.match(text) or _starts_a_warning(text):
            break
        if _SOURCE_LINE.match(text):
            return count
    return 0


def _starts_a_warning(text: bytes) -> bool:
    return bool(MAY_START_A_BLOCK.search(text) and (_PYTHON_WARNING.search(text) or _LOGGED_WARNING.match(text)))


def _plain(line: bytes) -> bytes:
    return _COLOUR.sub(b"", _TORCH_PREFIX.sub(b"", line[:_HEAD])).rstrip(b"\r")
