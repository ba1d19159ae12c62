"""Reading a job's log files, across their rotations."""

import contextlib
import os
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from ..core.records.identity import UnitId
from ..core.records.journal import AttemptStarted, ProcessStarted
from ..core.records.journal_format import Record
from ..plan.model import Kind
from ..report.journal_reader import JournalReader
from ..report.journal_search import offset_before
from ..report.latest_state import latest_state
from .folder import RunFolder, file_name
from .known_jobs import ControlError, KnownJob
from .labels import LONGEST_LINE, labelled
from .rotated import RotatedLog

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
#: Between those two, the pause grows with the number of logs, so that following a large job costs no more.
_PAUSE_FOR_EACH_LOG = 0.002
#: The poll interval of a log while output is coming, so that it is read before rotation deletes it.
_BUSY_INTERVAL = 0.01
_NAMES = ("stdout.log", "stderr.log")


def read_logs(job: KnownJob, role: str | None, rank: int | None, attempt: int | None, follow: bool) -> Iterator[bytes]:
    """The output of each chosen process in turn, labelled unless only one can be meant."""
    roles = {each["name"].lower(): each for each in job.header.roles}
    if role is not None and roles and role.lower() not in roles:
        raise ControlError(f"the job has no role {role!r}; its roles are: {', '.join(roles)}")

    def is_chosen(name: str, kind: str) -> bool:
        return name.lower() == role.lower() if role else rank is None or kind == Kind.RANK.value

    def wanted(start: ProcessStarted) -> bool:
        name, its_rank = start.process["role"], start.process["rank"]
        return is_chosen(name, start.kind) and rank in (None, its_rank) and attempt in (None, start.attempt)

    chosen = [each for each in roles.values() if is_chosen(each["name"], each["kind"])]
    # The roles are unknown if a full disk lost the journal's first line.
    with_labels = not roles or (sum(each["count"] for each in chosen) > 1 and (rank is None or len(chosen) > 1))
    # The latest is found first, so that the logs of all before it are there to be listed.
    attempts = {latest_state(job.folder.journal, in_detail=False).attempts - 1}
    attempts |= {attempt} if attempt is not None else _attempts_with_logs(job.folder, [each["name"] for each in chosen])
    if follow and attempt is None and any(each["kind"] == Kind.SINK.value for each in chosen):
        # A sink that was started long ago may not have written anything yet.
        attempts |= {each["attempt"] or 0 for each in latest_state(job.folder.journal).processes.values()}

    journal = JournalReader(job.folder.journal)
    records = _skipping_to(attempts, journal, job.folder.journal) if roles else journal.read()
    tails: dict[tuple[UnitId, int], list[_Tail]] = {}
    latest: dict[UnitId, int] = {}
    while True:
        more_may_come = follow and job.is_running() and not job.was_replaced()
        for start in filter(wanted, (each for each in records if isinstance(each, ProcessStarted))):
            unit = UnitId(start.process["role"], start.process["index"])
            latest[unit] = start.attempt
            if (unit, start.attempt) not in tails:
                folder = job.folder.logs_of(unit, start.attempt)
                label = f"[{unit.role}:{start.process['rank']}] ".encode() * with_labels
                tails[unit, start.attempt] = [_Tail(folder / name, label) for name in _NAMES]
        busy = []
        for unit, its_attempt in list(tails):
            # One thread writes the logs and the journal in order, so an earlier attempt's log is complete.
            if its_attempt != latest[unit] or not more_may_come:
                for tail in tails.pop((unit, its_attempt)):
                    yield from tail.read(to_the_end=True)
            else:
                busy += yield from _read_each(tails[unit, its_attempt])
        if not more_may_come:
            break
        pause = _PAUSE_FOR_EACH_LOG * len(_NAMES) * len(tails)
        yield from _follow(busy, min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        records = journal.read()
    if not latest and (rank, attempt) != (None, None):
        raise ControlError("no process of this job matches")


def _attempts_with_logs(folder: RunFolder, roles: Iterable[str]) -> set[int]:
    names: list[str] = []
    for role in roles:
        with contextlib.suppress(OSError):
            names += os.listdir(folder.logs / file_name(role))
    return {int(number) for name in names if (number := name.removeprefix("attempt_")).isdecimal()}


def _skipping_to(attempts: set[int], journal: JournalReader, path: Path) -> Iterator[Record]:
    """The records of those attempts and of any that follow. It jumps over most others, whose logs are pruned."""
    # A sink may be started between two attempts.
    for goal in sorted({each - 1 for each in attempts} | attempts):
        if goal - 1 not in attempts and goal not in attempts:
            journal.skip_to(offset_before(path, goal))
        for record in journal.read():
            yield record
            if isinstance(record, AttemptStarted) and record.attempt > goal:
                break
    yield from journal.read()


def _follow(busy: list["_Tail"], seconds: float) -> Iterator[bytes]:
    """Passes that time, and reads these logs for as long as they keep growing."""
    deadline = time.monotonic() + seconds
    while busy and time.monotonic() < deadline:
        time.sleep(_BUSY_INTERVAL)
        busy = yield from _read_each(busy)
    time.sleep(max(0, deadline - time.monotonic()))


def _read_each(tails: list["_Tail"]) -> Generator[bytes, None, list["_Tail"]]:
    """Returns those that had something new."""
    busy = {}
    for tail in tails:
        for text in tail.read(to_the_end=False):
            busy[tail] = True
            yield text
    return list(busy)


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
