"""The user's jobs, running and past, and which one a word on the command line means."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ..core.records.journal import NodesAgreed
from ..plan.errors import UserError
from ..report.journal_reader import read_journal
from ..report.record import JobRecord
from ..system.linux import host_name
from .direct_line import description_of, running_ids
from .folder import RunFolder
from .job_list import Entry, by_folder, entries_in, may_be_called, places
from .stalls import LONGEST_WAIT, PATIENCE, Stalled, Survey, in_time

T = TypeVar("T")


class ControlError(UserError):
    """A command about a job cannot be carried out."""


class KnownJob:
    def __init__(self, folder: RunFolder, header: JobRecord | None = None) -> None:
        self.folder = folder
        #: The job's state after its first record, which is enough to choose a job by.
        self.header = header or JobRecord.of(itertools.islice(read_journal(folder.journal), 1))
        #: False if the disk is full or has stalled, or that record is still to come.
        self.is_from_journal = header is None and bool(self.header.id)
        self._has_answered = header is None
        if not self.header.id and (result := folder.read_result()):
            self.header.id, self.header.name, self.header.started = result["id"], result["name"], result["started"]

    def is_running(self) -> bool:
        return (not self.is_from_journal and self.header.id in running_ids()) or self.read(self._holds_its_folder)

    def read(self, reading: Callable[[], T]) -> T:
        """Something from its folder. Unless that has just answered, the wait is limited."""
        return reading() if self._has_answered else in_time(self.folder.path, reading)

    def was_replaced(self) -> bool:
        """Whether a later run has taken the folder."""
        present = KnownJob(self.folder)
        return present.header.id != self.header.id and (self.is_from_journal or present.is_from_journal)

    def moved_aside(self) -> "KnownJob | None":
        """This job under `previous/`, where a later run in its folder has put it."""
        return next((each for each in _earlier_runs(self.folder.path) if each.header.id == self.header.id), None)

    def _holds_its_folder(self) -> bool:
        if (in_use := self.folder.is_in_use()) is not None:
            return in_use
        # With no locks on this file system, go by the socket and the supervisor's process.
        elsewhere = self.header.host != host_name()
        return self.folder.socket.exists() and (elsewhere or os.path.exists(f"/proc/{self.header.supervisor_pid}"))


def _by_direct_line(ids: Iterable[str]) -> list[KnownJob]:
    jobs = []
    for description in filter(None, map(description_of, ids)):
        header = JobRecord()
        vars(header).update(description)
        jobs.append(KnownJob(RunFolder(Path(header.run_dir)), header))
    return jobs


class Listing:
    """The user's jobs. With a word, only the folders of jobs that may have that name or id are opened."""

    def __init__(self, word: str | None = None, patience: float = PATIENCE) -> None:
        self._word = word
        lists = Survey(entries_in, places(), patience)
        self._entries = by_folder(itertools.chain(*lists.answers))
        folders = Survey(self._jobs_in, filter(self._sought_in, self._entries), patience)
        found = {job.header.id: job for job in itertools.chain(*folders.answers)}
        unread = running_ids() - {job.header.id for job in found.values() if job.is_from_journal}
        found |= {job.header.id: job for job in _by_direct_line(each for each in unread if may_be_called(each, word))}
        meant = (job for job in found.values() if word in (None, job.header.id, job.header.name))
        #: Oldest first.
        self.jobs = sorted(meant, key=lambda job: job.header.started)
        #: The folders that have not answered. Each may hold a job that has ended, or that runs on another host.
        self.stalled = sorted(lists.silent | folders.silent)

    def warn_of_stalls(self) -> None:
        for folder in self.stalled:
            print(f"rankwarden: warning: {folder} does not answer, so jobs may be missing", file=sys.stderr)

    def _sought_in(self, folder: Path) -> set[str]:
        return {entry.id for entry in self._entries[folder] if may_be_called(entry.id, self._word)}

    def _jobs_in(self, folder: Path) -> list[KnownJob]:
        sought, found = self._sought_in(folder), []
        present = KnownJob(RunFolder(Path(os.path.realpath(folder))))
        # A file may come from a cache, but a lock shows that the server answers.
        present.folder.is_in_use()
        if not present.header.id:
            _name_after(self._entries[folder][-1], present)
        for job in itertools.chain([present], _earlier_runs(present.folder.path)):
            if job.header.id in sought:
                sought.remove(job.header.id)
                found.append(job)
            if not sought:
                break
        return found


def _name_after(entry: Entry, job: KnownJob) -> None:
    """For a job whose journal has no first line. A folder that has been deleted stays nameless."""
    if os.path.exists(job.folder.journal) or job.folder.is_in_use():
        job.header.id, job.header.name, job.header.started = entry.id, entry.stem, entry.changed


def _earlier_runs(folder: Path) -> Iterator[KnownJob]:
    """Newest first, since the list forgets the oldest."""
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder / "previous"), key=lambda name: (len(name), name), reverse=True)
        yield from (KnownJob(RunFolder(folder / "previous" / name)) for name in names)


def find(word: str | None, to_control: bool = False) -> KnownJob:
    """The job with that name, id or folder. With none, the running job, or for reading only, the latest."""
    candidates = _listed(word, to_control) if "/" not in (word or "") else []
    if word is not None and (there := _job_at(Path(os.path.abspath(word)), is_needed=not candidates)):
        candidates = [*(job for job in candidates if job.header.id != there.header.id), there]
    running = [job for job in candidates if job.is_running()]
    # The nodes of one job count as one, and the one on this host is the one to talk to.
    running.sort(key=lambda job: bool(job.header.cluster) and job.header.host == host_name())
    if to_control and len({job.header.cluster or job.header.id for job in running}) > 1:
        raise ControlError(f"more than one job could be meant; name one of: {', '.join(j.header.id for j in running)}")
    if running or (candidates and not (to_control and word is None)):
        return (running or candidates)[-1]
    if word is None:
        raise ControlError("no job is running" if to_control else "there are no jobs yet")
    raise ControlError(f"no job has the name, id or run folder {word!r}; `rankwarden ls` lists them")


def _listed(word: str | None, to_control: bool) -> list[KnownJob]:
    def is_in_doubt(listing: Listing) -> bool:
        return bool(listing.stalled) and not any(job.header.id == word or job.is_running() for job in listing.jobs)

    if is_in_doubt(listing := Listing(word)):
        # The disk may only be slow.
        listing = Listing(word, LONGEST_WAIT - PATIENCE)
    if is_in_doubt(listing) and (to_control or not listing.jobs):
        raise Stalled(listing.stalled[0])
    listing.warn_of_stalls()
    return listing.jobs


def _job_at(path: Path, is_needed: bool) -> KnownJob | None:
    """The job whose run folder that is. Unless it `is_needed`, a folder that cannot be read is no error."""

    def by_direct_line() -> KnownJob | None:
        return next((job for job in _by_direct_line(running_ids()) if job.folder.path == path), None)

    try:
        there = in_time(path, lambda: _read_folder(path), PATIENCE)
    except PermissionError:
        if is_needed:
            raise ControlError(f"{path} belongs to another user") from None
        return None
    except Stalled:
        if (there := by_direct_line()) or not is_needed:
            return there
        there = in_time(path, lambda: _read_folder(path), LONGEST_WAIT - PATIENCE)
    return (by_direct_line() or there) if there and not there.header.id else there


def _read_folder(path: Path) -> KnownJob | None:
    folder = RunFolder(path)
    is_in_use = folder.is_in_use()
    try:
        folder.journal.open("rb").close()
    except PermissionError:
        raise
    except OSError:
        # A disk with no inodes left may hold no journal.
        if not (is_in_use or folder.read_result()):
            return None
    there = KnownJob(folder)
    nodes = [KnownJob(RunFolder(each)) for each in path.glob("node-*") if there.header.cluster]
    # Only a node on this host can be reached, and the first one may have been lost.
    return next((each for each in (there, *nodes) if each.header.host == host_name() and each.is_running()), there)


def nodes_of(job: KnownJob) -> list[KnownJob]:
    """This job, and the other nodes of its run whose folders can be read from here."""

    def run_of(node: KnownJob) -> object:
        return next((each.job for each in read_journal(node.folder.journal) if isinstance(each, NodesAgreed)), None)

    if not job.header.cluster or (run := run_of(job)) is None:
        return [job]
    root = job.folder.path.parent if job.folder.path.name.startswith("node-") else job.folder.path
    near = (KnownJob(RunFolder(path)) for path in (root, *root.glob("node-*")))
    alike = {
        each.header.id: each for each in (job, *near, *Listing().jobs) if each.header.cluster == job.header.cluster
    }
    return [each for each in alike.values() if run_of(each) == run]
