"""The user's jobs, running and past, and which one a word on the command line means."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ..core.records.journal import NodesAgreed
from ..plan.errors import UserError
from ..report.journal_reader import read_journal
from ..report.record import JobRecord
from ..system.linux import host_name
from .folder import RunFolder, fallback_jobs_folder, is_own_folder, jobs_folder


class ControlError(UserError):
    """A command about a job cannot be carried out."""


class KnownJob:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        #: The job's state after its first record, which is enough to choose a job by.
        self.header = JobRecord.of(itertools.islice(read_journal(folder.journal), 1))

    def is_running(self) -> bool:
        if (in_use := self.folder.is_in_use()) is not None:
            return in_use
        # With no locks on this file system, go by the socket and the supervisor's process.
        elsewhere = self.header.host != host_name()
        return self.folder.socket.exists() and (elsewhere or os.path.exists(f"/proc/{self.header.supervisor_pid}"))


def known_jobs() -> list[KnownJob]:
    """Oldest first."""
    roots = filter(is_own_folder, (jobs_folder(), fallback_jobs_folder()))
    found = filter(None, (_registered(entry) for root in roots for entry in root.iterdir()))
    return sorted(found, key=lambda job: job.header.started)


def _registered(entry: Path) -> KnownJob | None:
    def places() -> Iterator[Path]:
        yield entry.resolve()
        with contextlib.suppress(OSError):
            yield from (entry.resolve() / "previous").iterdir()

    return next((job for place in places() if (job := KnownJob(RunFolder(place))).header.id == entry.name), None)


def find(word: str | None, to_control: bool = False) -> KnownJob:
    """The job with that name, id or folder. With none, the running job, or for reading only, the latest."""
    candidates = known_jobs() if word is None else _meant_by(word)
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


def _meant_by(word: str) -> list[KnownJob]:
    jobs = [] if "/" in word else known_jobs()
    meant = [job for job in jobs if word in (job.header.id, job.header.name)]
    folder = RunFolder(Path(os.path.abspath(word)))
    try:
        folder.journal.open("rb").close()
    except PermissionError:
        if not meant:
            raise ControlError(f"{word} belongs to another user") from None
    except OSError:
        pass
    else:
        there = KnownJob(folder)
        nodes = [KnownJob(RunFolder(path)) for path in folder.path.glob("node-*") if there.header.cluster]
        # Only a node on this host can be reached, and the first one may have been lost.
        usable = [each for each in (there, *nodes) if each.header.host == host_name() and each.is_running()]
        there = usable[0] if usable else there
        meant = [*(job for job in meant if job.header.id != there.header.id), there]
    return meant


def nodes_of(job: KnownJob) -> list[KnownJob]:
    """This job, and the other nodes of its run whose folders can be read from here."""

    def run_of(node: KnownJob) -> object:
        return next((each.job for each in read_journal(node.folder.journal) if isinstance(each, NodesAgreed)), None)

    if not job.header.cluster or (run := run_of(job)) is None:
        return [job]
    root = job.folder.path.parent if job.folder.path.name.startswith("node-") else job.folder.path
    near = (KnownJob(RunFolder(path)) for path in (root, *root.glob("node-*")))
    alike = {each.header.id: each for each in (job, *near, *known_jobs()) if each.header.cluster == job.header.cluster}
    return [each for each in alike.values() if run_of(each) == run]
