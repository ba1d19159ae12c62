"""Reading a job's log files, across their rotations."""

import time
from collections.abc import Iterator
from pathlib import Path

from ..core.records.identity import UnitId
from ..core.records.journal import ProcessStarted
from ..report.journal_reader import JournalReader
from .known_jobs import ControlError, KnownJob
from .labels import LONGEST_LINE, labelled
from .rotated import RotatedLog

_FOLLOW_INTERVAL = 0.1
#: The poll interval while output is coming, so that it is read before rotation deletes it.
_BUSY_INTERVAL = 0.01
_NAMES = ("stdout.log", "stderr.log")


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

    def wanted(start: ProcessStarted) -> bool:
        process = start.process
        return process["role"] in names and rank in (None, process["rank"]) and attempt in (None, start.attempt)

    journal = JournalReader(job.folder.journal)
    tails: dict[tuple[UnitId, int], list[_Tail]] = {}
    latest: dict[UnitId, int] = {}
    while True:
        more_may_come = follow and job.is_running() and KnownJob(job.folder).header.id == job.header.id
        for start in filter(wanted, (each for each in journal.read() if isinstance(each, ProcessStarted))):
            unit = UnitId(start.process["role"], start.process["index"])
            latest[unit] = start.attempt
            folder = job.folder.logs_of(unit, latest[unit])
            label = f"[{unit.role}:{start.process['rank']}] ".encode() * with_labels
            tails.setdefault((unit, latest[unit]), [_Tail(folder / name, label) for name in _NAMES])
        is_idle = True
        for unit, its_attempt in list(tails):
            # One thread writes the logs and the journal in order, so an earlier attempt's log is complete.
            is_over = its_attempt != latest[unit] or not more_may_come
            for tail in tails.pop((unit, its_attempt)) if is_over else tails[unit, its_attempt]:
                for text in tail.read(to_the_end=is_over):
                    is_idle = False
                    yield text
        if not more_may_come:
            break
        time.sleep(_FOLLOW_INTERVAL if is_idle else _BUSY_INTERVAL)
    if not latest and (rank, attempt) != (None, None):
        raise ControlError("no process of this job matches")


class _Tail:
    def __init__(self, path: Path, label: bytes) -> None:
        self._log = RotatedLog(path)
        self._label = label
        self._held = b""

    def read(self, to_the_end: bool) -> Iterator[bytes]:
        for chunk in self._log.read():
            text = self._held + chunk
            end = text.rfind(b"\n") + 1 or len(text) * (len(text) > LONGEST_LINE)
            self._held = text[end:]
            yield labelled(self._label, text[:end])
        if to_the_end:
            self._log.close()
        if to_the_end and self._held:
            yield labelled(self._label, self._held + b"\n")
