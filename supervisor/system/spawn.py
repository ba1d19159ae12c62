"""Starts one process of the job, so that it gets none of our signals and is killed when we die."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from .before_exec import LONGEST_REPORT, explain, prepare
from .before_exec import SpawnError as SpawnError
from .linux import signal_set

if TYPE_CHECKING:
    from .before_exec import Program

_NO_SIGNAL, _ONLY_SIGTERM = signal_set([]).raw, signal_set([signal.SIGTERM]).raw


class Launch(Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None = None
    #: False gives it /dev/null.
    shares_stdin: bool = True
    #: A descriptor to give it in place of either.
    stdin: int | None = None
    #: Descriptors to pass on.
    inherits: tuple[int, ...] = ()
    cpus: frozenset[int] | None = None
    #: Start it with SIGTERM ignored and blocked.
    shielded: bool = False
    #: Reset to its default action if we ignore it, as we do SIGHUP under nohup.
    stop_signal: int | None = None
    #: The limit on open files as the user set it, before we raised our own.
    file_limit: tuple[int, int]


class KillPipe:
    """A pipe whose closing makes the kernel SIGKILL a whole process group.

    We hold the only write end, so it closes however we die, and no process has to survive to send the signal. A
    parent-death signal would reach only the child itself, not its DataLoader workers.
    """

    def __init__(self) -> None:
        self.far_end, self._write_end = os.pipe()

    def close(self) -> None:
        os.close(self._write_end)


class Child:
    """A process that may not have begun its program yet. It is readable once it has, or has failed to."""

    def __init__(self, pid: int, kill_pipe: KillPipe, report: int) -> None:
        self.pid = pid
        self.kill_pipe = kill_pipe
        self._report = report

    def fileno(self) -> int:
        return self._report

    def refusal(self) -> SpawnError | None:
        """Why it could not begin, or None if it has begun or was killed. Raises BlockingIOError before that."""
        try:
            code, _, message = os.read(self._report, LONGEST_REPORT).decode(errors="replace").partition(" ")
        except ConnectionResetError:
            return None  # It was killed before it had read the word to begin.
        return SpawnError(message, int(code)) if code else None

    def close(self) -> None:
        os.close(self._report)


class HeldChild(Child):
    """A process that `fork_server.py` is to fork, and that waits for `release`. Its pid is 0 until it is known."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            super().__init__(0, KillPipe(), ours.detach())
            self.far_ends = [self.kill_pipe.far_end, theirs.detach()]

    def close_far_ends(self) -> None:
        while self.far_ends:
            os.close(self.far_ends.pop())

    def release(self) -> bool:
        """False if it has died, or has not become our child, as where a sandbox allows no subreaper."""
        try:
            has_died = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return not has_died and bool(os.write(self._report, b"."))
        except OSError:
            return False

    def discard(self) -> None:
        """It exits without beginning its program."""
        self.close_far_ends()
        self.close()
        self.kill_pipe.close()


def spawn(launch: Launch, stdout: int, stderr: int, tag: int) -> Child:
    """Start the process in a session of its own. The caller reaps it, and closes the Child and its kill pipe.

    Unlike `subprocess`, this does not wait for the exec, which blocks for as long as the program's file system does.
    """
    program = program_of(launch, tag)
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
        try:
            kill_pipe = KillPipe()
            always.callback(os.close, kill_pipe.far_end)
            on_error.callback(kill_pipe.close)
            report, childs_report = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            always.callback(os.close, childs_report)
            on_error.callback(os.close, report)
            become = prepare(program, stdout, stderr, kill_pipe.far_end, childs_report)
            pid = os.fork()
        except OSError as error:
            raise explain(error, launch.argv[0], launch.cwd) from None
        if pid == 0:
            become()
        on_error.pop_all()
    return Child(pid, kill_pipe, report)


def program_of(launch: Launch, tag: int) -> "Program":
    """Raises SpawnError for a command or an environment that no program can be given."""
    try:
        if "=" in "".join(launch.env):
            raise ValueError("illegal environment variable name")
        argv, env = _encoded(launch.argv), _encoded(list(map("=".join, launch.env.items())))
        cwd = None if launch.cwd is None else os.fsencode(launch.cwd)
    except ValueError as error:
        raise explain(error, launch.argv[0], launch.cwd) from None
    # Python ignores the first two for itself.
    defaults = filter(None, (signal.SIGPIPE, signal.SIGXFSZ, launch.stop_signal))
    dispositions = dict.fromkeys(map(int, defaults), int(signal.SIG_DFL))
    if launch.shielded:
        # Both ignore and block it: installing a handler undoes the first, and some runtimes undo the second.
        dispositions[int(signal.SIGTERM)] = int(signal.SIG_IGN)
    return {
        "paths": _paths_of(launch.argv[0], launch.env.get("PATH", os.defpath)),
        "argv": argv,
        "env": env,
        "cwd": cwd,
        "stdin": launch.stdin if launch.stdin is not None else 0 if launch.shares_stdin else subprocess.DEVNULL,
        "inherits": launch.inherits,
        "cpus": launch.cpus,
        "dispositions": dispositions,
        "mask": (int(signal.SIG_SETMASK), _ONLY_SIGTERM if launch.shielded else _NO_SIGNAL, None),
        "file_limit": launch.file_limit,
        "tag": tag,
        "supervisor": os.getpid(),
    }


def _encoded(texts: Sequence[str]) -> list[bytes]:
    encoded = os.fsencode("\0".join(texts)).split(b"\0") if texts else []
    if len(encoded) != len(texts):
        raise ValueError("embedded null byte")
    return encoded


@functools.lru_cache(16)
def _paths_of(program: str, search_path: str) -> list[bytes]:
    folders = [""] if "/" in program else search_path.split(os.pathsep)
    return [os.fsencode(os.path.join(folder, program)) for folder in folders]
