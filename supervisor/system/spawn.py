"""Starts one process of the job, so that it gets none of our signals and is killed when we die."""

import contextlib
import errno
import fcntl
import gc
import os
import resource
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence

from msgspec import Struct

from . import descendants, linux, shortage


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


class SpawnError(Exception):
    def __init__(self, message: str, exit_code: int, number: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.errno = number


class KillPipe:
    """A pipe whose closing makes the kernel SIGKILL a whole process group.

    We hold the only write end, so it closes however we die, and no process has to survive to send the signal. A
    parent-death signal would reach only the child itself, not its DataLoader workers.
    """

    def __init__(self) -> None:
        self.far_end, self._write_end = os.pipe()

    def arm(self) -> None:
        """Call in the child, once it leads its own group."""
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.far_end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(self.far_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)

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
        code, _, message = os.read(self._report, select.PIPE_BUF).decode(errors="replace").partition(" ")
        return SpawnError(message, int(code)) if code else None

    def close(self) -> None:
        os.close(self._report)


def spawn(launch: Launch, stdout: int, stderr: int, tag: int) -> Child:
    """Start the process in a session of its own. The caller reaps it, and closes the Child and its kill pipe.

    Unlike `subprocess`, this does not wait for the exec, which blocks for as long as the program's file system does.
    """
    parent = os.getpid()
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
        try:
            kill_pipe = KillPipe()
            always.callback(os.close, kill_pipe.far_end)
            on_error.callback(kill_pipe.close)
            report, childs_report = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            always.callback(os.close, childs_report)
            on_error.callback(os.close, report)
            pid = os.fork()
        except OSError as error:
            raise explain(error, launch) from None
        if pid == 0:
            try:
                gc.disable()  # A finalizer could close a number that has been reused.
                _prepare_process(launch, parent, tag, kill_pipe)
                _prepare_descriptors(launch, stdout, stderr, kill_pipe.far_end, childs_report)
                if launch.cwd is not None:
                    os.chdir(launch.cwd)
                shortage.retry(lambda: os.execvpe(launch.argv[0], list(launch.argv), launch.env))
            except Exception as error:
                refusal = explain(error, launch)
                os.write(childs_report, f"{refusal.exit_code} {refusal}".encode(errors="replace")[: select.PIPE_BUF])
            finally:
                os._exit(126)
        on_error.pop_all()
    return Child(pid, kill_pipe, report)


def _prepare_process(launch: Launch, parent: int, tag: int, kill_pipe: KillPipe) -> None:
    os.setsid()
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    kill_pipe.arm()
    descendants.set_own_tag(tag)
    if launch.cpus:
        os.sched_setaffinity(0, launch.cpus)
    # Python ignores these two for itself.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if launch.stop_signal and signal.getsignal(launch.stop_signal) is signal.SIG_IGN:
        signal.signal(launch.stop_signal, signal.SIG_DFL)
    if launch.shielded:
        # Both ignore and block it: installing a handler undoes the first, and some runtimes undo the second.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM] * launch.shielded)


def _prepare_descriptors(launch: Launch, stdout: int, stderr: int, kill_pipe: int, report: int) -> None:
    sources = {1: stdout, 2: stderr} | ({} if launch.shares_stdin else {0: subprocess.DEVNULL})
    sources |= {} if launch.stdin is None else {0: launch.stdin}
    for number, source in sources.items():
        if source == subprocess.DEVNULL:
            # Closed first, since no other number may be free.
            os.close(number)
            source = os.open(os.devnull, os.O_RDWR)
        os.dup2(source, number)
    for number in (0, 1, 2, kill_pipe, *launch.inherits):
        os.set_inheritable(number, True)
    # Now and not at the exec, so that a child that waits for a disk keeps no other process's pipe open.
    linux.close_all_but({0, 1, 2, kill_pipe, report, *launch.inherits})
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(launch.file_limit[0], hard), min(launch.file_limit[1], hard)))


def explain(error: Exception, launch: Launch) -> SpawnError:
    program = launch.argv[0]
    if not isinstance(error, OSError):
        return SpawnError(f"cannot run {program}: {error}", 126)
    if launch.cwd is not None and error.filename == launch.cwd:
        return SpawnError(f"cannot enter the folder {launch.cwd}: {error.strerror}", 126)
    hint = ""
    if error.errno == errno.ENOEXEC:
        hint = "; a script needs a #! line"
    elif error.errno == errno.ENOENT and os.path.exists(os.path.join(launch.cwd or "", program)):
        hint = "; check its #! line" if "/" in program else f"; it is not on PATH, so write ./{program}"
    exit_code = 127 if error.errno == errno.ENOENT else 126
    return SpawnError(f"cannot run {program}: {error.strerror}{hint}", exit_code, error.errno)
