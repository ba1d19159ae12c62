"""Does blocking writes on their own thread, so that a slow reader or disk cannot block the supervisor."""

import asyncio
import collections
import threading
import time
from collections.abc import Callable

BACKLOG = 4 * 2**20
#: A disk that stalls usually comes back, so more is kept for it than for a reader.
DISK_BACKLOG = 64 * 2**20
#: A destination has stalled if its backlog is full and it accepts nothing for this many seconds.
STALL = 5.0
# Bytes counted for each queued write on top of its data, so that many tiny writes also reach the limit.
_OVERHEAD = 200
_LONGEST_JOINED = 16 * 1024


class Writer:
    """Does writes in order. While it is `congested`, its callers should stop reading their sources.

    That slows the job to the speed of a slow destination, as a plain pipe would. A stalled destination must not
    freeze the job, so it does not count as congested, and `offer` drops the data.
    """

    def __init__(self, on_loss: Callable[[int], None], reader_progress: Callable[[], object] = lambda: None) -> None:
        self.limit = BACKLOG
        #: How much is kept for a destination that has stalled, if that is more than `limit`.
        self.kept_while_stalled = 0
        self._loop = asyncio.get_running_loop()
        self._on_loss = on_loss
        self._reader_progress = reader_progress
        self._queue: collections.deque[tuple[Callable[[bytes], object], bytes]] = collections.deque()
        self._has_work = threading.Condition()
        # Each counter is written by one thread only.
        self._queued = 0
        self._written = 0
        self._being_written = 0
        self._waiters: list[Callable[[], None]] = []
        self._wake_below: int | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._stalled_at: object = None
        self._lost = 0
        self._loop.run_in_executor(None, self._work)

    @property
    def congested(self) -> bool:
        return self._backlog > self.limit and not self._stalled

    def put(self, write: Callable[[bytes], object], data: bytes = b"") -> None:
        """Queue something that must not be dropped."""
        self._queued += len(data) + _OVERHEAD
        with self._has_work:
            self._queue.append((write, data))
            self._has_work.notify()

    def put_soon(self, write: Callable[[bytes], object], data: bytes) -> None:
        """As `put`, but what comes for one `write` within a turn of the loop is joined, and wakes the thread once."""
        with self._has_work:
            if self._queue and self._queue[-1][0] == write and len(self._queue[-1][1]) < _LONGEST_JOINED:
                self._queue[-1] = write, self._queue[-1][1] + data
            else:
                self._queue.append((write, data))
                self._queued += _OVERHEAD
                self._loop.call_soon(self._wake_thread)
            self._queued += len(data)

    def _wake_thread(self) -> None:
        with self._has_work:
            self._has_work.notify()

    def offer(self, write: Callable[[bytes], None], data: bytes) -> None:
        if self._backlog > max(self.limit, self.kept_while_stalled) and self._stalled:
            self._lost += len(data)
        else:
            self._report_loss()
            self.put(write, data)

    def when_clear(self, callback: Callable[[], None]) -> None:
        """Call back once there is room again, or the destination has stalled."""
        self._wait(callback, self.limit // 2)

    def set_limit(self, limit: int) -> None:
        raised, self.limit = limit > self.limit, limit
        if raised:
            self._wake()

    def give_up(self) -> None:
        """Count all that is still unwritten as lost."""
        self.discard(keep_last=0)
        self._lost, self._being_written = self._lost + self._being_written, 0
        self._report_loss()

    async def flush(self) -> bool:
        """Wait until all is written or the destination stalls. Returns whether all was written."""
        self._report_loss()
        while self._backlog and not self._stalled:
            woken = asyncio.Event()
            self._wait(woken.set, 0)
            await woken.wait()
        return not self._backlog

    async def flush_however_long(self) -> None:
        while not await self.flush():
            await asyncio.sleep(STALL / 50)

    def discard(self, keep_last: int) -> None:
        """Drop what is queued, except the newest writes that fit in `keep_last` bytes."""
        with self._has_work:
            kept = sum(len(data) for _, data in self._queue)
            while self._queue and kept > keep_last:
                dropped = len(self._queue.popleft()[1])
                kept -= dropped
                self._queued -= dropped + _OVERHEAD
                self._lost += dropped

    @property
    def _backlog(self) -> int:
        return self._queued - self._written

    @property
    def _stalled(self) -> bool:
        return self._stalled_at is not None and self._stalled_at == self._position()

    def _position(self) -> object:
        return self._written, self._reader_progress()

    def _report_loss(self) -> None:
        if lost := self._lost:
            self._lost = 0
            self._on_loss(lost)

    def _wait(self, callback: Callable[[], None], backlog: int) -> None:
        self._waiters.append(callback)
        self._wake_below = backlog
        if self._backlog <= backlog:
            self._loop.call_soon(self._wake)
        elif self._stall_timer is None:
            self._check_for_stall(None, 0.0)

    def _check_for_stall(self, last_position: object, unchanged_since: float) -> None:
        position, now = self._position(), time.monotonic()
        if position != last_position:
            unchanged_since = now
        if now - unchanged_since >= STALL:
            self._stalled_at = position
            self._wake()
        else:
            self._stall_timer = self._loop.call_later(STALL / 10, self._check_for_stall, position, unchanged_since)

    def _wake(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
        waiters, self._waiters, self._stall_timer = self._waiters, [], None
        for callback in waiters:
            callback()

    def _work(self) -> None:
        while True:
            with self._has_work:
                self._has_work.wait_for(lambda: self._queue)
                write, data = self._queue.popleft()
                self._being_written = len(data)
            try:
                write(data)
            except Exception as error:
                context = {"message": "a write failed", "exception": error}
                self._loop.call_soon_threadsafe(self._loop.call_exception_handler, context)
            self._being_written = 0
            self._written += len(data) + _OVERHEAD
            if (wake_below := self._wake_below) is not None and self._backlog <= wake_below:
                self._wake_below = None
                self._loop.call_soon_threadsafe(self._wake)
