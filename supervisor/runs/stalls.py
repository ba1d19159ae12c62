"""Using folders without being caught by a disk that has stalled.

Forks do the work. No signal may end a wait for such a disk, so a thread would keep this process from exiting.
"""

import contextlib
import os
import pickle
import select
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

from ..plan.errors import UserError

T = TypeVar("T")

#: Seconds after which a folder counts as being on a stalled disk, and after which a command gives up on it.
PATIENCE, LONGEST_WAIT = 3.0, 10.0
#: After this many seconds without any answer, new forks take the folders that wait behind a slow one.
_SLOW = 0.3
_HIGHEST_INHERITED = 1024


class Stalled(UserError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} does not answer, so its disk may have stalled")


def in_time(folder: Path, use: Callable[[], T], patience: float = LONGEST_WAIT) -> T:
    """Calls `use`, which touches that folder. Raises Stalled if it has not returned in time."""
    survey = Survey(lambda _: use(), [folder], patience)
    if survey.silent:
        raise Stalled(folder)
    return survey.answers[0]


class Survey(Generic[T]):
    """Looks at each folder, until all have answered or none has for `patience` seconds."""

    def __init__(self, look: Callable[[Path], T], folders: Iterable[Path], patience: float) -> None:
        self.silent = set(folders)
        self.answers: list[T] = []
        self._look = look
        #: By the pipe that it answers through.
        self._forks: dict[int, _Fork] = {}
        self._poll = select.poll()
        try:
            self._start(sorted(self.silent))
            self._wait(patience)
        finally:
            for fork in self._forks.values():
                fork.end(may_be_stuck=bool(self.silent))

    def _start(self, folders: list[Path]) -> None:
        try:
            fork = _Fork(self._look, folders) if folders else None
        except OSError:  # There are no processes or descriptors to spare.
            for folder in folders:
                self._take(folder, self._look(folder))
            return
        if fork:
            self._forks[fork.pipe] = fork
            self._poll.register(fork.pipe)

    def _wait(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self.silent and time.monotonic() < deadline:
            ready = self._poll.poll(_SLOW * 1000)
            for pipe, _ in ready:
                if answer := self._forks[pipe].receive():
                    self._take(*answer)
                    deadline = time.monotonic() + patience
                else:
                    self._poll.unregister(pipe)
            for fork in () if ready else list(self._forks.values()):
                behind = fork.give_up_the_rest()
                self._start(behind[::2])
                self._start(behind[1::2])

    def _take(self, folder: Path, answer: T | Exception) -> None:
        if isinstance(answer, Exception):
            raise answer
        if folder in self.silent:
            self.silent.remove(folder)
            self.answers.append(answer)


class _Fork:
    def __init__(self, look: Callable[[Path], object], folders: list[Path]) -> None:
        self._unanswered = list(folders)
        self.pipe, its_end = os.pipe()
        # Unbuffered, so that poll sees every answer that has not been taken.
        self._answers = open(self.pipe, "rb", buffering=0)  # noqa: SIM115
        with open(its_end, "wb"):
            self._pid = os.fork()
            if self._pid == 0:
                _answer_and_exit(look, folders, its_end)

    def receive(self) -> Any:
        """A folder with its answer, or None once the fork has exited."""
        del self._unanswered[:1]
        size = int.from_bytes(self._read(4), "big")
        return pickle.loads(self._read(size)) if size else None

    def give_up_the_rest(self) -> list[Path]:
        rest, self._unanswered = self._unanswered[1:], []
        return rest

    def end(self, may_be_stuck: bool) -> None:
        self._answers.close()
        # Either error means that SIGCHLD is ignored, and the fork has gone.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, os.WNOHANG * may_be_stuck)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._answers.read(size - len(data))):
            data += more
        return data


def _answer_and_exit(look: Callable[[Path], object], folders: list[Path], pipe: int) -> NoReturn:
    try:
        # If this process is left waiting, it must not hold a lock of ours, or keep a reader of our output waiting.
        os.closerange(0, pipe)
        os.closerange(pipe + 1, _HIGHEST_INHERITED)
        with open(pipe, "wb") as answers:
            for folder in folders:
                try:
                    answer = pickle.dumps((folder, look(folder)))
                except Exception as error:
                    answer = pickle.dumps((folder, error))
                answers.write(len(answer).to_bytes(4, "big") + answer)
                answers.flush()
    finally:
        os._exit(0)
