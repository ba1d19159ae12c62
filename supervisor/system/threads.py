"""Threads for calls that may block, such as any call on a network file system."""

import asyncio
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")

_RETRY_PAUSE = 0.05


class Threads(Executor):
    """The loop's executor. A call that never returns delays no other, and a thread that cannot start is tried again.

    The standard executor has a fixed number of threads, and raises if it cannot start one.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        #: Idle threads less waiting calls.
        self._idle = 0
        self._retry: asyncio.TimerHandle | None = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._count_idle(-1)
        self._calls.put(functools.partial(self._call, future, functools.partial(fn, *args, **kwargs)))
        self._add_threads()
        return future

    def _count_idle(self, change: int) -> None:
        with self._lock:
            self._idle += change

    def _add_threads(self) -> None:
        if self._retry:
            self._retry.cancel()
        while self._idle < 0:
            try:
                threading.Thread(target=self._work, daemon=True).start()
            except RuntimeError:
                self._retry = self._loop.call_later(_RETRY_PAUSE, self._add_threads)
                return
            self._count_idle(1)

    def _work(self) -> None:
        while True:
            self._calls.get()()

    def _call(self, future: Future[T], call: Callable[[], T]) -> None:
        is_wanted = future.set_running_or_notify_cancel()
        answer = _answer(future, call) if is_wanted else lambda: None
        # Before the answer, so that a call that follows from it finds this thread idle.
        self._count_idle(1)
        answer()


class Batch:
    """Makes the calls of one turn of the loop on one thread, and gives all their answers in one turn."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: list[tuple[asyncio.Future[Any], Callable[[], Any]]] = []

    def run(self, call: Callable[[], T]) -> asyncio.Future[T]:
        if not self._calls:
            self._loop.call_soon(self._begin)
        self._calls.append((self._loop.create_future(), call))
        return self._calls[-1][0]

    def _begin(self) -> None:
        calls, self._calls = self._calls, []

        def give(answers: asyncio.Future[list[Callable[[], None]]]) -> None:
            for (future, _), answer in zip(calls, answers.result(), strict=True):
                if not future.cancelled():
                    answer()

        self._loop.run_in_executor(None, lambda: [_answer(*each) for each in calls]).add_done_callback(give)


class BoundedWait:
    """For calls that the job can go on without. While one is overdue, the next ones are not waited for."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._batch = Batch()
        self._overdue: set[asyncio.Future[None]] = set()

    async def run(self, call: Callable[[], None]) -> None:
        running = self._batch.run(call)
        if not self._overdue:
            await asyncio.wait([running], timeout=self._seconds)
            if not running.done():
                self._overdue.add(running)
                running.add_done_callback(self._overdue.discard)


def _answer(future: Future[T] | asyncio.Future[T], call: Callable[[], T]) -> Callable[[], None]:
    """Makes the call, and returns the function that passes its result or its error to the future."""
    try:
        return functools.partial(future.set_result, call())
    except Exception as error:
        return functools.partial(future.set_exception, error)
