"""Finds a rank's real program when its command is a shell that starts that program."""

import os
import re
import signal

from msgspec import Struct

from . import procfs
from .procfs import ProcessInfo

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "ksh93", "mksh", "fish", "csh", "tcsh", "busybox"})


class Unwrapped(Struct, frozen=True):
    shells: list[ProcessInfo]
    #: The real programs. If the rank is not a shell, just the rank.
    programs: list[ProcessInfo]
    #: Processes that read the programs' output, such as `tee`. They exit when their input ends.
    readers: list[ProcessInfo]


def unwrap(pid: int) -> Unwrapped:
    tree = procfs.trees([pid], descend=_is_shell)
    if not any(map(_is_shell, tree)):
        return Unwrapped([], tree, [])
    written = {procfs.link(process.pid, f"fd/{fd}") for process in tree for fd in (1, 2)}
    pipes = {target for target in written if target.startswith("pipe:")}
    # A `while read` loop is a reader too, and so is what it runs.
    reading: set[int] = set()
    for process in tree[1:]:
        if process.parent in reading or procfs.link(process.pid, "fd/0") in pipes:
            reading.add(process.pid)
    if not any(is_python(process) for process in tree if process.pid not in reading):
        # In `cat data | python train.py`, the process that reads the pipe is the real program.
        reading -= {process.pid for process in tree if is_python(process)}
    others = [process for process in tree if process.pid not in reading]
    return Unwrapped(
        shells=list(filter(_is_shell, others)),
        programs=[process for process in others if not _is_shell(process)],
        readers=[process for process in tree if process.pid in reading],
    )


def has_own_trap(shell: ProcessInfo, signum: int) -> bool:
    """Whether the shell's script traps this signal.

    With a trap on EXIT, bash catches every fatal signal, even SIGILL, but only to run that trap and die.
    """
    return procfs.catches(shell.pid, signum) and not procfs.catches(shell.pid, signal.SIGILL)


def _executable(process: ProcessInfo) -> str:
    return os.path.basename(procfs.link(process.pid, "exe")).removesuffix(" (deleted)")


def _is_shell(process: ProcessInfo) -> bool:
    executable = _executable(process)
    # All BusyBox tools share one executable, so use the process name there.
    return process.name in _SHELLS or process.name.endswith(".sh") if executable == "busybox" else executable in _SHELLS


def is_python(process: ProcessInfo) -> bool:
    return re.match("python|pypy", _executable(process)) is not None
