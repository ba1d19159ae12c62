"""The user's list of jobs. Each entry is named by a job's id, and is its run folder or a link to it."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .folder import fallback_jobs_folder, file_name, is_own_folder, jobs_folder


class Entry(NamedTuple):
    path: Path
    folder: Path
    #: For a link, when the job was launched.
    changed: float

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.id.rpartition("-")[0]


def stem_of(name: str) -> str:
    """The part of a job's id that comes from its name."""
    return file_name(name)[:40]


def may_be_called(job_id: str, word: str | None) -> bool:
    return word in (None, job_id) or job_id.rpartition("-")[0] == stem_of(word or "")


def places() -> list[Path]:
    """Where the list is kept. A job is in the first that can take it."""
    return [jobs_folder(), fallback_jobs_folder()]


def entries_in(place: Path) -> list[Entry]:
    """It follows no link, since that could wait for a disk that has stalled."""
    entries = []
    with contextlib.suppress(OSError):
        for path in place.iterdir() if is_own_folder(place) else ():
            with contextlib.suppress(OSError):
                folder = place / os.readlink(path) if path.is_symlink() else path
                entries.append(Entry(path, folder, path.lstat().st_mtime))
    return entries


def by_folder(entries: Iterable[Entry]) -> dict[Path, list[Entry]]:
    """Oldest first."""
    found: dict[Path, list[Entry]] = {}
    for entry in sorted(entries, key=lambda each: each.changed):
        found.setdefault(entry.folder, []).append(entry)
    return found
