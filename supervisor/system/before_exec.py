"""What a new process of the job does between its fork and its exec.

Each page that a fork touches is copied, which costs more than the fork itself. So the parent prepares a list of calls
to libc, and the fork runs as little Python as it can.

`fork_server.py` runs this without site-packages. Each import also makes its forks dearer: `typing`, `signal`,
`contextlib` and `socket` would together add a third to their cost.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import gc
import itertools
import os
import resource
from ctypes import c_char_p, c_long, c_uint, c_ulong, c_void_p

from .retries import retry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Sequence
    from typing import NoReturn, TypedDict

    _Call = tuple[Callable[..., object], tuple[object, ...]]

    class Program(TypedDict):
        """A `Launch` in plain types."""

        #: Where the program may be, in the order of PATH.
        paths: list[bytes]
        argv: list[bytes]
        #: As NAME=value.
        env: list[bytes]
        cwd: bytes | None
        stdin: int
        inherits: tuple[int, ...]
        cpus: frozenset[int] | None
        #: Signals, each with SIG_DFL or SIG_IGN.
        dispositions: dict[int, int]
        #: The arguments of sigprocmask.
        mask: tuple[int, bytes, None]
        file_limit: tuple[int, int]
        tag: int
        supervisor: int


#: The most that one write puts in a pipe whole.
LONGEST_REPORT = 4096
#: As `subprocess.DEVNULL`.
_DEVNULL = -3
# Linux has not enforced this limit since 2.4.25, but every descendant still inherits it. So it can hold a tag that
# survives any change of session, environment or name.
_RLIMIT_LOCKS = 10  # `inside/warm/after_fork.py` sets it too, and cannot import this.
#: The same on every architecture. It came in Linux 5.9.
_CLOSE_RANGE = c_long(436)
_SIGKILL, _PR_SET_PDEATHSIG = 9, 1
_KILL_ON_PARENT_DEATH = (_PR_SET_PDEATHSIG, *map(c_ulong, (_SIGKILL, 0, 0, 0)))

# These keep the GIL, and errno is not saved.
_libc = ctypes.PyDLL(None)
_setsid, _prctl, _getppid, _fcntl = _libc.setsid, _libc.prctl, _libc.getppid, _libc.fcntl
_syscall, _execve = _libc.syscall, _libc.execve
_F_SETOWN = fcntl.F_SETOWN
#: Without Python's work after a fork, so only for a process that has one thread. Returns -1 if it fails.
bare_fork: Callable[[], int] = _libc.fork


class SpawnError(Exception):
    def __init__(self, message: str, exit_code: int, number: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.errno = number


def prepare(program: Program, stdout: int, stderr: int, kill_pipe: int, report: int) -> Callable[[], NoReturn]:
    """Returns the function for the fork to call. That runs the program, or writes to `report` why it cannot."""
    sources = {1: stdout, 2: stderr} | ({0: program["stdin"]} if program["stdin"] else {})
    inherited = {0, 1, 2, kill_pipe, *program["inherits"]}
    calls = [*_process_calls(program, kill_pipe), *_descriptor_calls(sources, inherited, report)]
    close_others = closer_of_all_but({report, *inherited})
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    last_calls = [_set_limit(resource.RLIMIT_NOFILE, *(min(each, ceiling) for each in program["file_limit"]))]
    if program["cwd"] is not None:
        last_calls.append((os.chdir, (program["cwd"],)))
    argv, env = _strings(program["argv"]), _strings(program["env"])
    last_calls += [(_execve, (path, argv, env)) for path in program["paths"]]
    supervisor, stop_collecting = program["supervisor"], gc.disable

    def become() -> NoReturn:
        try:
            stop_collecting()  # A finalizer could close a number that has been reused.
            group = _setsid()
            _prctl(*_KILL_ON_PARENT_DEATH)
            if _getppid() != supervisor or group < 0:
                os._exit(1)
            _fcntl(kill_pipe, _F_SETOWN, -group)
            for function, arguments in calls:
                function(*arguments)
            # Now and not at the exec, so that a child that waits for a disk keeps no other process's pipe open.
            close_others()
            for function, arguments in last_calls:
                function(*arguments)
            # No exec has worked. This tries them again, and raises the reason.
            variables = dict(entry.split(b"=", 1) for entry in program["env"])
            retry(lambda: os.execvpe(program["argv"][0], program["argv"], variables))
        except Exception as error:
            refusal = explain(error, program["argv"][0], program["cwd"])
            os.write(report, f"{refusal.exit_code} {refusal}".encode(errors="replace")[:LONGEST_REPORT])
        finally:
            os._exit(126)

    return become


def closer_of_all_but(kept: Collection[int]) -> Callable[[], None]:
    edges = itertools.pairwise([*sorted(kept), 2**32])
    gaps = [(_CLOSE_RANGE, c_uint(low + 1), c_uint(high - 1), 0) for low, high in edges if high > low + 1]

    def close() -> None:
        for gap in gaps:
            if _syscall(*gap):
                _close_one_by_one(kept)
                break

    return close


def _process_calls(program: Program, kill_pipe: int) -> Iterator[_Call]:
    yield _fcntl, (kill_pipe, fcntl.F_SETSIG, _SIGKILL)
    yield _fcntl, (kill_pipe, fcntl.F_SETFL, os.O_ASYNC)
    yield _set_limit(_RLIMIT_LOCKS, program["tag"], resource.getrlimit(_RLIMIT_LOCKS)[1])
    if program["cpus"]:
        yield os.sched_setaffinity, (0, program["cpus"])
    for signum, disposition in program["dispositions"].items():
        yield _libc.signal, (signum, c_void_p(disposition))
    yield _libc.sigprocmask, program["mask"]


def _descriptor_calls(sources: dict[int, int], inherited: Collection[int], report: int) -> Iterator[_Call]:
    for number, source in sources.items():
        yield (_open_null, (number,)) if source == _DEVNULL else (_libc.dup2, (source, number))
    for number in inherited:
        yield _fcntl, (number, fcntl.F_SETFD, 0)
    yield _fcntl, (report, fcntl.F_SETFD, fcntl.FD_CLOEXEC)


def _set_limit(which: int, soft: int, hard: int) -> _Call:
    return _libc.setrlimit, (which, (c_ulong * 2)(soft, hard))


def _strings(items: Sequence[bytes]) -> ctypes.Array[c_char_p]:
    """Ends with a null pointer."""
    return (c_char_p * (len(items) + 1))(*items)


def _open_null(number: int) -> None:
    # Closed first, since no other number may be free.
    os.close(number)
    os.dup2(os.open(os.devnull, os.O_RDWR), number)


def _close_one_by_one(kept: Collection[int]) -> None:
    """Some builds of `os.closerange` try every number up to the limit, which can be a billion."""
    # This frees a number for the listing.
    lowest = next(number for number in itertools.count() if number not in kept)
    os.closerange(lowest, lowest + 1)
    for descriptor in os.listdir("/proc/self/fd"):
        if int(descriptor) not in kept:
            _libc.close(int(descriptor))


def explain(error: Exception, command: str | bytes, folder: str | bytes | None) -> SpawnError:
    program, cwd = os.fsdecode(command), os.fsdecode(folder or "")
    if not isinstance(error, OSError):
        return SpawnError(f"cannot run {program}: {error}", 126)
    if folder is not None and error.filename == folder:
        return SpawnError(f"cannot enter the folder {cwd}: {error.strerror}", 126)
    hint = ""
    if error.errno == errno.ENOEXEC:
        hint = "; a script needs a #! line"
    elif error.errno == errno.ENOENT and os.path.exists(os.path.join(cwd, program)):
        hint = "; check its #! line" if "/" in program else f"; it is not on PATH, so write ./{program}"
    exit_code = 127 if error.errno == errno.ENOENT else 126
    return SpawnError(f"cannot run {program}: {error.strerror}{hint}", exit_code, error.errno)
