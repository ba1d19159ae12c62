"""Starts one process of the job, so that it gets none of our signals and is killed when we die."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence

from msgspec import Struct

from . import descendants, linux


class Launch(Struct, frozen=True, kw_only=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None = None
    #: False gives it /dev/null.
    shares_stdin: bool = True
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
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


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


def spawn(launch: Launch, stdout: int, stderr: int, tag: int) -> tuple[int, KillPipe]:
    """Start the process in a session of its own. The caller reaps it, and closes the kill pipe."""
    parent = os.getpid()
    try:
        kill_pipe = KillPipe()
    except OSError as error:
        raise explain(error, launch) from None

    def prepare_child() -> None:
        linux.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        kill_pipe.arm()
        descendants.set_own_tag(tag)
        resource.setrlimit(resource.RLIMIT_NOFILE, launch.file_limit)
        if launch.cpus:
            os.sched_setaffinity(0, launch.cpus)
        if launch.stop_signal and signal.getsignal(launch.stop_signal) is signal.SIG_IGN:
            signal.signal(launch.stop_signal, signal.SIG_DFL)
        if launch.shielded:
            # Both ignore and block it: installing a handler undoes the first, and some runtimes undo the second.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM] * launch.shielded)

    try:
        child = subprocess.Popen(
            launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            stdin=None if launch.shares_stdin else subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[kill_pipe.far_end, *launch.inherits],
            start_new_session=True,
            preexec_fn=prepare_child,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        kill_pipe.close()
        raise explain(error, launch) from None
    finally:
        os.close(kill_pipe.far_end)
    # Stops Popen from reaping the child, which only `Reaper` may do.
    child.returncode = 0
    return child.pid, kill_pipe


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
    return SpawnError(f"cannot run {program}: {error.strerror}{hint}", 127 if error.errno == errno.ENOENT else 126)
