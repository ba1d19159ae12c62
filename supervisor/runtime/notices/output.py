"""The command's output. It is read slowly and only its end is kept, so that a flood costs the job nothing."""

import asyncio
import contextlib
import os

_KEPT, _CHUNK, _PAUSE = 16 * 1024, 64 * 1024, 0.005


class OutputTail:
    """Owns both ends of a pipe."""

    def __init__(self) -> None:
        self.data = b""
        self._loop = asyncio.get_running_loop()
        self._descriptor, self.process_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._timer = self._loop.call_soon(self._await_more)

    @property
    def last_line(self) -> str:
        return self.data.decode(errors="replace").strip().rpartition("\n")[2][:200]

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._descriptor)
        self._read()
        os.close(self._descriptor)
        os.close(self.process_end)

    def _await_more(self) -> None:
        self._loop.add_reader(self._descriptor, self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._read()
        self._timer = self._loop.call_later(_PAUSE, self._await_more)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.data = (self.data + os.read(self._descriptor, _CHUNK))[-_KEPT:]
