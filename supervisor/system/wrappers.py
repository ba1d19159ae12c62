"""Seeing through a shell that stands between us and a rank's real program."""

import os
import re

from msgspec import Struct

from . import procfs
from .procfs import Sighting

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "ksh93", "mksh", "fish", "csh", "tcsh", "busybox"})


class Unwrapped(Struct, frozen=True):
    shells: list[Sighting]
    #: The work itself. For a rank that is no shell, just the rank.
    programs: list[Sighting]
    #: What reads the programs' output, such as `tee`. It ends by itself at the end of its input.
    readers: list[Sighting]


def unwrap(pid: int) -> Unwrapped:
    family = procfs.trees([pid], descend=_is_shell)
    shells = list(filter(_is_shell, family))
    others = [process for process in family if process not in shells]
    if not shells:
        return Unwrapped([], others, [])
    written = {procfs.link(process.pid, f"fd/{fd}") for process in family for fd in (1, 2)}
    pipes = {target for target in written if target.startswith("pipe:")}
    readers = [process for process in others if procfs.link(process.pid, "fd/0") in pipes]
    if not any(_is_python(process) for process in others if process not in readers):
        # In `cat data | python train.py` the reader is the work.
        readers = [process for process in readers if not _is_python(process)]
    return Unwrapped(shells, [process for process in others if process not in readers], readers)


def _executable(process: Sighting) -> str:
    return os.path.basename(procfs.link(process.pid, "exe")).removesuffix(" (deleted)")


def _is_shell(process: Sighting) -> bool:
    executable = _executable(process)
    # Every BusyBox tool is one file, so there the name has to tell.
    return process.name in _SHELLS or process.name.endswith(".sh") if executable == "busybox" else executable in _SHELLS


def _is_python(process: Sighting) -> bool:
    return re.match("python|pypy", _executable(process)) is not None
