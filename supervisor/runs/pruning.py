"""Clearing old runs out of the default state folder, and old attempts out of a run."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..core.records.identity import UnitId
from ..core.records.journal import JobStarted
from ..report.journal_reader import read_journal
from .folder import RunFolder, is_our_log

KEPT_RUNS = 100
KEPT_DAYS = 30


def prune(jobs: Path) -> None:
    """Remove finished runs beyond the newest KEPT_RUNS, and any run that ended more than KEPT_DAYS ago."""
    finished: list[tuple[float, Path]] = []
    oldest_kept = time.time() - KEPT_DAYS * 86400
    with contextlib.suppress(OSError):
        for entry in jobs.iterdir():
            folder = RunFolder(entry)
            if (ended := _changed(folder.result)) is not None:
                finished.append((ended, entry))
            elif (_changed(folder.journal) or _changed(entry, follow=False) or 0) < oldest_kept:
                _remove(entry)
        runs: set[object] = set()
        for ended, entry in sorted(finished, reverse=True):
            # The nodes of one job may share this folder, and count as one run.
            runs.add(_cluster_of(entry, ended) if len(finished) > KEPT_RUNS else None)
            if len(runs) > KEPT_RUNS or ended < oldest_kept:
                _remove(entry)


def _cluster_of(entry: Path, ended: float) -> object:
    first = next(read_journal(RunFolder(entry).journal), None)
    return (first.cluster, ended // 600) if isinstance(first, JobStarted) and first.cluster else entry


def _changed(path: Path, follow: bool = True) -> float | None:
    try:
        return os.stat(path, follow_symlinks=follow).st_mtime
    except OSError:
        return None


def _remove(entry: Path) -> None:
    """Removes only our own files. The job may have saved others there, and a linked folder is the user's."""
    folder = RunFolder(entry)
    if folder.is_in_use():
        return
    with contextlib.suppress(OSError):
        if entry.is_symlink():
            entry.unlink()
        elif folder.lock.exists():
            _remove_logs(folder.logs, folder.logs)
            for path in (folder.journal, folder.socket, folder.draft, folder.result, folder.lock):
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
