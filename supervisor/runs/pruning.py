"""Clearing old runs out of the default state folder, and old attempts out of a run."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..core.records.identity import UnitId
from ..core.records.journal import JobStarted
from ..report.journal_reader import read_journal
from .folder import RunFolder, is_our_log
from .job_list import Entry, by_folder, entries_in, places

KEPT_RUNS = 100
KEPT_DAYS = 30


def prune_everywhere() -> None:
    for place in places():
        prune(place)


def prune(jobs: Path) -> None:
    """Remove finished runs beyond the newest KEPT_RUNS, and any run that ended more than KEPT_DAYS ago."""
    finished: list[tuple[float, Path]] = []
    replaced: set[Path] = set()
    oldest_kept = time.time() - KEPT_DAYS * 86400
    for path, entries in by_folder(entries_in(jobs)).items():
        folder = RunFolder(path)
        earlier = _replaced(folder, entries)
        finished += [(ended, entry) for entry, ended in earlier.items()]
        replaced |= earlier.keys()
        for entry in (each for each in entries if each.path not in earlier):
            if (ended := _changed(folder.result)) is not None:
                finished.append((ended, entry.path))
            elif (_changed(folder.journal) or entry.changed) < oldest_kept:
                _remove(entry.path)
    runs: set[object] = set()
    for ended, path in sorted(finished, reverse=True):
        # The nodes of one job may share this folder, and count as one run.
        runs.add(_cluster_of(path, ended) if len(finished) > KEPT_RUNS and path not in replaced else path)
        if len(runs) > KEPT_RUNS or ended < oldest_kept:
            _remove(path, may_be_running=path not in replaced)


def _replaced(folder: RunFolder, entries: list[Entry]) -> dict[Path, float]:
    """The links of the runs that used this folder before its present one, each with the time of the next launch."""
    header = _header(folder) if len(entries) > 1 else None
    present = header.id if header else None
    return {each.path: later.changed for each, later in itertools.pairwise(entries) if each.id != present}


def _cluster_of(entry: Path, ended: float) -> object:
    header = _header(RunFolder(entry))
    return (header.cluster, ended // 600) if header and header.cluster else entry


def _header(folder: RunFolder) -> JobStarted | None:
    first = next(read_journal(folder.journal), None)
    return first if isinstance(first, JobStarted) else None


def _changed(path: Path) -> float | None:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def _remove(entry: Path, may_be_running: bool = True) -> None:
    """Removes only our own files. The job may have saved others there, and a linked folder is the user's."""
    folder = RunFolder(entry)
    if may_be_running and folder.is_in_use():
        return
    with contextlib.suppress(OSError):
        if entry.is_symlink():
            entry.unlink()
        elif folder.lock.exists():
            _remove_logs(folder.logs, folder.logs)
            health = folder.health, folder.health_draft
            for path in (*health, folder.journal, folder.socket, folder.draft, folder.result, folder.lock):
                path.unlink(missing_ok=True)
            entry.rmdir()


def remove_attempt(folder: RunFolder, roles: Iterable[str], attempt: int) -> None:
    for role in roles:
        _remove_logs(folder.logs, folder.logs_of(UnitId(role, 0), attempt).parent)
    _remove_logs(folder.logs, folder.logs / f"attempt_{attempt}")


def _remove_logs(root: Path, part: Path) -> None:
    for parent, _, names in () if root.is_symlink() or part.is_symlink() else os.walk(part, topdown=False):
        with contextlib.suppress(OSError):
            for path in (Path(parent, name) for name in names):
                if is_our_log(path.relative_to(root)):
                    path.unlink()
            os.rmdir(parent)
