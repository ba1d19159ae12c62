"""Looks for a user's text or pattern in a process's output. A pattern can take any time, so it runs on a thread."""

import asyncio
import collections
import re
from collections.abc import Callable
from typing import Any

_LONGEST_LINE = 16 * 1024
#: Seconds of CPU time for one line.
_MATCH_LIMIT = 1.0
#: Bytes that may wait for a slow pattern. The oldest are skipped.
_MOST_WAITING = 16 * 2**20


class LineMatcher:
    def __init__(self, text: str, on_match: Callable[[], None]) -> None:
        #: Some output was not searched to its end, because the pattern was too slow.
        self.has_skipped = False
        self._text = text
        self._on_match = on_match
        # As a pattern, "[READY]" would match nearly any line.
        self._is_pattern = re.search(r"[\\^$*+?|]", text) is not None
        self._pattern: Any = None
        self._waiting: collections.deque[str] = collections.deque()
        self._waiting_size = 0
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    def listener(self) -> Callable[[bytes], None]:
        """For one stream."""
        held = b""

        def take(data: bytes) -> None:
            nonlocal held
            if data and not self._is_closed:
                lines = held + data
                held = lines.rpartition(b"\n")[2][-_LONGEST_LINE:]
                self._take(lines.decode(errors="replace"))

        return take

    async def catch_up(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def close(self) -> None:
        self._is_closed = True
        self._waiting.clear()

    def _take(self, lines: str) -> None:
        if self._text in lines:
            self._on_match()
        elif self._is_pattern:
            self._waiting.append(lines)
            self._waiting_size += len(lines)
            while self._waiting_size > _MOST_WAITING:
                self._waiting_size -= len(self._waiting.popleft())
                self.has_skipped = True
            self._task = self._task or asyncio.ensure_future(self._search_waiting())

    async def _search_waiting(self) -> None:
        while self._waiting:
            self._waiting_size -= len(lines := self._waiting.popleft())
            if await asyncio.to_thread(self._search, lines):
                self._on_match()
        self._task = None

    def _search(self, lines: str) -> bool:
        # Unlike `re`, it has a time limit and releases the GIL.
        import regex

        if self._pattern is None:
            try:
                re.compile(self._text)
                self._pattern = regex.compile(self._text)
            except (re.error, regex.error, OverflowError, RecursionError):
                self._pattern = regex.compile(regex.escape(self._text))
        for line in lines.split("\n"):
            if self._is_closed:
                break
            try:
                if self._pattern.search(line.rstrip("\r")[-_LONGEST_LINE:], timeout=_MATCH_LIMIT, concurrent=True):
                    return True
            except TimeoutError:
                self.has_skipped = True
        return False
