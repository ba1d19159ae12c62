"""The multiprocessing context that a DataLoader is given under `--loader-start pool`.

torch asks it for queues, an event and processes. These keep track of each worker's pending
batches, so that a dead worker can be replaced without torch noticing.
"""

from __future__ import annotations

import contextlib
import inspect
import queue
import signal
import sys
import threading
import time
from collections import Counter, deque
from multiprocessing import connection, context, reduction
from typing import Any

from .. import channel
from ..compat.torch import dataloader
from ..compat.torch.dataloader import DONE_EVENT, RESULT_QUEUE, TASK_QUEUE
from .process import PoolProcess
from .worker_queues import IDLE, ResultSender, SharedStatus, TaskReader

_MOST_DEATHS = 3
#: Seconds to wait, after a connection breaks, for the supervisor to report the worker's death.
_DEATH_REPORT_LIMIT = 5.0


class PoolContext(context.SpawnContext):
    """One for each iterator."""

    def __init__(self) -> None:
        self._results: ResultQueue | None = None
        self._done = DoneEvent()

    def Queue(self, maxsize: int = 0) -> Any:
        # torch makes the queue for results first, and then one of tasks for each worker.
        if self._results is None:
            self._results = ResultQueue()
            return self._results
        return Worker(self._results, self._done)

    def Event(self) -> Any:
        return self._done

    def Process(self, target: Any, args: tuple[Any, ...]) -> Worker:  # type: ignore[override]
        arguments = dict(zip(inspect.signature(target).parameters, args))
        worker: Worker = arguments[TASK_QUEUE]
        worker.assign(target, arguments)
        return worker


class DoneEvent:
    def __init__(self) -> None:
        self.statuses: list[SharedStatus] = []
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        for status in self.statuses:
            status.set()

    def is_set(self) -> bool:
        return self._is_set


class ResultQueue:
    """Read by the script's thread, or by torch's thread that pins memory."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.ready: deque[Any] = deque()
        self._wakeup_reader, self._wakeup_writer = connection.Pipe(duplex=False)

    def put(self, result: Any) -> None:
        self.ready.append(result)
        if len(self.ready) == 1:
            self._wakeup_writer.send_bytes(b"")

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not self.ready:
            sources = {worker.results: worker for worker in self.workers if worker.results}
            deaths = {worker.sentinel: worker for worker in sources.values()}
            woken = connection.wait([self._wakeup_reader, *sources, *deaths], deadline - time.monotonic())
            if not woken:
                raise queue.Empty
            if self._wakeup_reader in woken:
                self._wakeup_reader.recv_bytes()
            # Read one worker only, the one with the oldest task: torch may not want the others' batches yet.
            if answering := [each for source, each in sources.items() if source in woken]:
                min(answering, key=Worker.oldest_pending).collect()
            else:
                for worker in (each for sentinel, each in deaths.items() if sentinel in woken):
                    worker.on_death()
        return self.ready.popleft()

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        """Its pipes close with the iterator."""


class Worker:
    """To torch, both a worker's task queue and its process. The real process behind it may be replaced."""

    daemon = True

    def __init__(self, results: ResultQueue, done: DoneEvent) -> None:
        self.results: connection.Connection | None = None
        self._all_results = results
        self._done = done
        self._lock = threading.RLock()
        self._pending: deque[Any] = deque()
        self._deaths: Counter[int] = Counter()
        self._told_to_stop = False
        self._failure: str | None = None

    def assign(self, target: Any, arguments: dict[str, Any]) -> None:
        self._target = target
        ours = (TASK_QUEUE, RESULT_QUEUE, DONE_EVENT)
        self._arguments = {name: None if name in ours else value for name, value in arguments.items()}

    # As a process

    def start(self) -> None:
        self._launch()
        self._all_results.workers.append(self)

    @property
    def pid(self) -> int | None:
        return self._process.pid

    @property
    def sentinel(self) -> int:
        assert self.pid
        return self._process.sentinel

    @property
    def exitcode(self) -> int | None:
        return self._process.exitcode

    def is_alive(self) -> bool:
        """True even after a death, which torch sees as an error in a batch, or not at all."""
        return not (self._told_to_stop or self._done.is_set()) or self._process.is_alive()

    def join(self, timeout: float | None = None) -> None:
        self._process.join(timeout)

    def terminate(self) -> None:
        self._told_to_stop = True
        self._process.terminate()

    def kill(self) -> None:
        self._told_to_stop = True
        self._process.kill()

    # As a queue

    def put(self, task: Any) -> None:
        with self._lock:
            if task is None:
                self._told_to_stop = True
            else:
                self._pending.append(task)
            if self._failure:
                self._fail_pending(self._failure)
            else:
                self._send(task)

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        self._tasks.close()

    # For ResultQueue

    def oldest_pending(self) -> int:
        with self._lock:
            return _batch_number(self._pending[0]) if self._pending else sys.maxsize

    def collect(self) -> None:
        assert self.results
        try:
            # A tensor's memory is fetched from the worker as the batch is unpickled.
            result = reduction.ForkingPickler.loads(self.results.recv_bytes())
        except Exception as error:
            self._process.join(
                _DEATH_REPORT_LIMIT if isinstance(error, (OSError, EOFError, RuntimeError, AssertionError)) else 0.2
            )
            if self._process.is_alive():
                raise
            self.on_death()
            return
        with self._lock:
            # Past the end of an iterable dataset, a worker skips tasks without answering.
            answered = result[0] if isinstance(result[0], int) else IDLE
            while self._pending and _batch_number(self._pending.popleft()) != answered:
                pass
            self._deaths.pop(IDLE, None)
            self._deaths.pop(answered, None)
        self._all_results.ready.append(result)

    def on_death(self) -> None:
        with self._lock:
            pid, code, task = self.pid, self._process.exitcode or 0, self._status.task
            self.results = None
            if self._told_to_stop or self._done.is_set():
                return
            how = (
                f"was killed by {signal.Signals(-code).name}"
                if -code in set(signal.Signals)
                else f"exited with code {code}"
            )
            death = f"DataLoader worker (pid {pid}) {how}"
            self._deaths[task] += 1
            if reason := self._why_not_replaceable(task, code):
                self._failure = f"{death}, and {reason}"
                self._fail_pending(self._failure)
                return
            if self._deaths[task] >= _MOST_DEATHS:
                fatal_task = next(each for each in reversed(self._pending) if _batch_number(each) == task)
                self._pending.remove(fatal_task)
                self._fail(
                    fatal_task,
                    f"{death}, as were {_MOST_DEATHS - 1} before it, while fetching indices {fatal_task[1]!r:.500}",
                )
            self._launch()
            channel.send("healed", index=self._arguments[dataloader.WORKER_ID], pid=pid, how=how)
            for pending in self._pending:
                self._send(pending)

    def _why_not_replaceable(self, task: int, code: int) -> str | None:
        if self._arguments[dataloader.DATASET_KIND] != dataloader.MAP_STYLE:
            return "its place in an iterable dataset cannot be recovered"
        if unknown := dataloader.unknown_parameters(self._arguments):
            return f"this torch gives its workers {', '.join(unknown)}, which a new worker may not be able to take over"
        if task == IDLE and (code > 0 or self._deaths[IDLE] >= _MOST_DEATHS):
            return "it had not begun to fetch"
        return None

    def _launch(self) -> None:
        worker_tasks, self._tasks = connection.Pipe(duplex=False)
        results, worker_results = connection.Pipe(duplex=False)
        status = SharedStatus()
        queues = {
            TASK_QUEUE: TaskReader(worker_tasks, status),
            RESULT_QUEUE: ResultSender(worker_results),
            DONE_EVENT: status,
        }
        self._process = PoolProcess(
            target=self._target, args=tuple({**self._arguments, **queues}.values()), daemon=True
        )
        try:
            self._process.start()
        except Exception as error:
            raise self._explain(error) from error
        finally:
            for end in (worker_tasks, worker_results, status):
                end.close()
        self._done.statuses[:] = [
            *(each for each in self._done.statuses if each is not getattr(self, "_status", None)),
            status,
        ]
        self.results, self._status = results, status

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, OSError) or "bootstrapping phase" in str(error):
            return RuntimeError(f"cannot start a DataLoader worker: {error}")
        functions = {
            "collate_fn": self._arguments[dataloader.COLLATE_FUNCTION],
            "worker_init_fn": self._arguments[dataloader.INIT_FUNCTION],
        }
        dataset = dataloader.dataset_of(self._arguments)
        role, culprit = next((each for each in functions.items() if not _can_be_pickled(each[1])), ("dataset", dataset))
        name = getattr(culprit, "__qualname__", None) or type(culprit).__qualname__
        return RuntimeError(f"--loader-start pool cannot pickle the DataLoader's {role}, {name}: {error}")

    def _send(self, task: Any) -> None:
        # If the worker has died, the task stays pending, and `ResultQueue` will notice the death.
        with contextlib.suppress(OSError):
            self._tasks.send(task)

    def _fail_pending(self, message: str) -> None:
        while self._pending:
            self._fail(self._pending.popleft(), message)

    def _fail(self, task: Any, message: str) -> None:
        if _batch_number(task) == IDLE:
            self._all_results.put((task, None))
            return
        self._all_results.put((task[0], dataloader.error_as_batch("in a loader pool", RuntimeError(message))))


def _batch_number(task: Any) -> int:
    """A batch's number. The other kind of task begins a new epoch of persistent workers."""
    return int(task[0]) if type(task) is tuple else IDLE


def _can_be_pickled(value: object) -> bool:
    try:
        reduction.ForkingPickler.dumps(value)
    except Exception:
        return False
    return True
