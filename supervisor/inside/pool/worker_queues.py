"""A worker's ends of its queues, in the shapes that torch's worker loop expects.

Nothing here is shared between workers and nothing takes a lock across processes, so a worker can
die at any moment and harm no other.
"""

from __future__ import annotations

import mmap
import os
import queue
import threading
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from ..compat.torch.dataloader import error_as_batch
from ..stacks import anonymous_file

_DONE, _TASK = 0, 1
IDLE = -1


class SharedStatus:
    """Two numbers in shared memory: whether the loader is done, and which batch the worker is fetching."""

    def __init__(self, descriptor: int | None = None) -> None:
        fresh = descriptor is None
        self._descriptor = anonymous_file() if descriptor is None else descriptor
        if fresh:
            os.ftruncate(self._descriptor, 16)
        self._cells = memoryview(mmap.mmap(self._descriptor, 16)).cast("q")
        if fresh:
            self.task = IDLE

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_status, (reduction.DupFd(self._descriptor),)

    def close(self) -> None:
        os.close(self._descriptor)

    @property
    def task(self) -> int:
        return self._cells[_TASK]

    @task.setter
    def task(self, number: int) -> None:
        self._cells[_TASK] = number

    def set(self) -> None:
        self._cells[_DONE] = 1

    def is_set(self) -> bool:
        return bool(self._cells[_DONE])


def _rebuild_status(duplicate: Any) -> SharedStatus:
    return SharedStatus(duplicate.detach())


class TaskReader:
    def __init__(self, connection: Connection, status: SharedStatus) -> None:
        self._connection = connection
        self._status = status

    def get(self, timeout: float) -> Any:
        self._status.task = IDLE
        if not self._connection.poll(timeout):
            raise queue.Empty
        try:
            task = self._connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)  # The rank has gone.
        if type(task) is tuple:
            self._status.task = task[0]
        return task


class ResultSender:
    """A thread sends, so that the worker can fetch the next batch meanwhile."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._results: queue.SimpleQueue[tuple[object, object]] | None = None

    def put(self, result: tuple[object, object]) -> None:
        if self._results is None:
            self._results = queue.SimpleQueue()
            threading.Thread(target=self._send, args=[self._results], name="QueueFeederThread", daemon=True).start()
        self._results.put(result)

    def cancel_join_thread(self) -> None:
        """Part of the queue interface. The thread is never joined."""

    def close(self) -> None:
        """Part of the queue interface. The connection closes when the process ends."""

    def _send(self, results: queue.SimpleQueue[tuple[object, object]]) -> None:
        while True:
            number, batch = results.get()
            try:
                data = reduction.ForkingPickler.dumps((number, batch))
            except Exception:
                failure = error_as_batch("while a DataLoader worker sent its batch")
                data = reduction.ForkingPickler.dumps((number, failure))
            del batch
            try:
                self._connection.send_bytes(data)
            except OSError:
                return
