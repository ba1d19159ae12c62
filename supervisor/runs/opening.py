"""Giving a new job its id, its folder and its entry in the list of jobs, also when a disk is full or has stalled."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..plan.errors import PlanError
from .folder import RunFolder, is_own_folder
from .job_list import places, stem_of
from .stalls import LONGEST_WAIT, Survey


class OpenRun(NamedTuple):
    job_id: str
    folder: RunFolder
    warnings: list[str]


def open_run(name: str, run_dir: str | None) -> OpenRun:
    job_id, disks = f"{stem_of(name)}-{os.urandom(4).hex()}", _Places()
    folder = _default_folder(job_id, disks) if run_dir is None else _named_folder(run_dir)
    if folder.path not in [place.absolute() / job_id for place in places()] and not _link(job_id, folder, disks):
        disks.problems.append("the list of jobs cannot be written")
    return OpenRun(job_id, folder, [f"{problem}; this run is kept in {folder.path}" for problem in disks.problems[:1]])


class _Places:
    """Waits only once for a place that has stalled."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self._stalled: set[Path] = set()

    def usable(self) -> Iterator[Path]:
        for place in (each.absolute() for each in places()):
            if place in self._stalled:
                continue
            if not _takes_writes(place):
                self._stalled.add(place)
                self.problems.append(f"{place} does not answer")
                continue
            with contextlib.suppress(OSError):
                place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_own_folder(place) and os.access(place, os.W_OK):
                yield place


def _takes_writes(folder: Path, patience: float = LONGEST_WAIT) -> bool:
    """Whether a write near that folder returns in time, even if with an error."""

    def write(_: Path) -> None:
        # This waits for the disk as any write does, and leaves no file behind.
        with contextlib.suppress(OSError):
            os.utime(next(path for path in (folder, *folder.parents) if path.exists()))

    return not Survey(write, [folder], patience).silent


def _named_folder(run_dir: str) -> RunFolder:
    folder = RunFolder(Path(os.path.abspath(os.path.expanduser(run_dir))))
    if not _takes_writes(folder.path):
        # No other folder will do, since the job may keep its own files there.
        print(f"rankwarden: warning: {folder.path} does not answer; waiting for its disk", file=sys.stderr)
        _takes_writes(folder.path, patience=math.inf)
    try:
        folder.take()
    except OSError as error:
        raise PlanError(f"cannot use {folder.path} as the run folder: {error.strerror}") from None
    with contextlib.suppress(OSError):
        folder.reserve()
    return folder


def _default_folder(job_id: str, disks: _Places) -> RunFolder:
    """The first place with room. If none has any, the job runs all the same."""
    for needs_room in (True, False):
        for path in _default_paths(job_id, disks):
            folder = RunFolder(path)
            try:
                folder.take()
                if needs_room:
                    folder.reserve()
            except OSError as error:
                disks.problems.append(f"{path.parent}: {error.strerror}")
                folder.abandon()
            else:
                return folder
    raise PlanError(f"found no folder to keep this run in ({disks.problems[0]}); name one with --run-dir")


def _default_paths(job_id: str, disks: _Places) -> Iterator[Path]:
    yield from (place / job_id for place in disks.usable())
    try:
        temporary = tempfile.mkdtemp(prefix=f"{job_id}-")
    except OSError:
        disks.problems.append("no temporary folder can be written")
    else:
        yield Path(temporary).absolute()


def _link(job_id: str, folder: RunFolder, disks: _Places) -> bool:
    for place in disks.usable():
        with contextlib.suppress(OSError):
            (place / job_id).symlink_to(folder.path)
            return True
    return False
