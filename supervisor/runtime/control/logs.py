"""Reading a job's log files, across their rotations."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ...core.events import UnitId
from ...report.record import Entry, JournalReader
from ..output.lines import LONGEST_LINE, labelled
from .directory import ControlError, KnownJob

_FOLLOW_INTERVAL = 0.1


def read_logs(job: KnownJob, role: str | None, rank: int | None, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """The output of each chosen process in turn, labelled unless only one can be meant."""
    roles = {each["name"].lower(): each for each in job.header.roles}
    if role is not None and role.lower() not in roles:
        raise ControlError(f"the job has no role {role!r}; its roles are: {', '.join(roles)}")
    chosen = (
        [roles[role.lower()]] if role else [each for each in roles.values() if rank is None or each["kind"] == "rank"]
    )
    names = {each["name"] for each in chosen}
    with_labels = sum(each["count"] for each in chosen) > 1 and (rank is None or len(chosen) > 1)

    def wanted(entry: Entry) -> bool:
        started = entry["event"] == "process_started" and entry["role"] in names
        return started and rank in (None, entry["rank"]) and attempt in (None, entry["attempt"])

    journal = JournalReader(job.folder.journal)
    tails: dict[Path, _Tail] = {}
    while True:
        more_may_come = follow and job.is_running() and KnownJob(job.folder).header.id == job.header.id
        for entry in filter(wanted, journal.read()):
            folder = job.folder.logs_of(UnitId(entry["role"], entry["index"]), entry["attempt"])
            label = f"[{entry['role']}:{entry['rank']}] ".encode() * with_labels
            for path in (folder / "stdout.log", folder / "stderr.log"):
                tails.setdefault(path, _Tail(path, label))
        for tail in tails.values():
            yield from tail.read(to_the_end=not more_may_come)
        if not more_may_come:
            break
        time.sleep(_FOLLOW_INTERVAL)
    if not tails and (rank, attempt) != (None, None):
        raise ControlError("no process of this job matches")


class _Tail:
    def __init__(self, path: Path, label: bytes) -> None:
        self._path = path
        self._label = label
        self._inode: int | None = None
        self._offset = 0
        self._held = b""

    def read(self, to_the_end: bool) -> Iterator[bytes]:
        for chunk in self._new_bytes():
            text = self._held + chunk
            end = text.rfind(b"\n") + 1 or len(text) * (len(text) > LONGEST_LINE)
            self._held = text[end:]
            yield labelled(self._label, text[:end])
        if to_the_end and self._held:
            yield labelled(self._label, self._held + b"\n")

    def _new_bytes(self) -> Iterator[bytes]:
        with contextlib.ExitStack() as stack:
            # Newest first, back to the file that we were reading. Open files cannot be rotated from under us.
            files = {}
            for age in range(1001):
                try:
                    file = stack.enter_context(open(f"{self._path}.{age}" if age else self._path, "rb"))
                except FileNotFoundError:
                    break
                files[os.fstat(file.fileno()).st_ino] = file
                if self._inode in files:
                    break
            for inode, file in reversed(files.items()):
                if inode != self._inode or os.fstat(file.fileno()).st_size < self._offset:
                    self._inode, self._offset = inode, 0
                file.seek(self._offset)
                while chunk := file.read(2**20):
                    self._offset += len(chunk)
                    yield chunk
