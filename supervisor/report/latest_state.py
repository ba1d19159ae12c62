"""A job's status from the two ends of its journal, so that an old job costs no more than a young one."""

import itertools
import json
from pathlib import Path

from ..core.records import journal as j
from ..core.records.journal_format import ProcessRecord, Record
from ..plan.model import Kind
from .journal_reader import read_journal
from .journal_search import mark_of, newest_first
from .open_warnings import RELEVANT
from .record import JOB_STATES, JobRecord

#: This many last records are always read.
_LAST_RECORDS = 30
_HEAD_RECORDS = 1000
_STATE_RECORDS: tuple[type[Record], ...] = (*JOB_STATES, j.JobFinished)


def latest_state(journal: Path, in_detail: bool = True, with_failure: bool = True) -> JobRecord:
    """Its `status()` equals that of the whole journal. Without detail, warnings and processes may be stale.

    The last failure may be far back, so a caller that does not need it can leave it out.
    """
    records = read_journal(journal)
    header = next(records, None)
    if not isinstance(header, j.JobStarted):
        return JobRecord.of(read_journal(journal))
    head = itertools.takewhile(_is_before_the_group, itertools.islice(records, _HEAD_RECORDS * in_detail))
    sinks = [each for each in head if isinstance(each, j.ProcessStarted)]
    missing, found = _Missing(header, sinks, in_detail), []
    if not with_failure:
        del missing.marks[j.AttemptFailed]
    for record in newest_first(journal, missing.marks.values):
        missing.strike_off(record)
        found.append(record)
    return JobRecord.of([header, *sinks, *reversed(found)])


def _is_before_the_group(record: Record) -> bool:
    return not isinstance(record, j.ProcessStarted) or record.kind == Kind.SINK.value


class _Missing:
    """What the status depends on, and has not been seen yet on the way back from the journal's end."""

    def __init__(self, header: j.JobStarted, sinks: list[j.ProcessStarted], in_detail: bool) -> None:
        self._in_detail = in_detail
        self._seen = 0
        self._first_sinks = {(each.process["role"], each.process["index"], each.process["pid"]) for each in sinks}
        self._units = {role["name"]: set(range(role["count"])) for role in header.roles} if in_detail else {}
        kinds: list[type[Record]] = [j.AttemptStarted, j.AttemptFailed]
        kinds += [j.NodesAgreed] * bool(header.cluster)
        #: By what it is needed for: a text that the lines about it hold.
        self.marks: dict[object, bytes] = {
            "any": b"",
            **{kind: mark_of(kind) for kind in kinds},
            **{("state", kind): mark_of(kind) for kind in _STATE_RECORDS},
            **{("warning", kind): mark_of(kind) for kind in RELEVANT if in_detail},
            **{("role", name): json.dumps(name).encode() for name in self._units},
        }

    def strike_off(self, record: Record) -> None:
        self._seen += 1
        if self._seen == _LAST_RECORDS:
            del self.marks["any"]
        self.marks.pop(type(record), None)
        if isinstance(record, j.NodesAgreed) and not self._in_detail:
            self.marks.pop(j.AttemptStarted, None)
        if _settles_the_state(record):
            for kind in _STATE_RECORDS:
                self.marks.pop(("state", kind), None)
        if isinstance(record, j.AttemptStarted | j.JobFinished):
            for kind in RELEVANT:
                self.marks.pop(("warning", kind), None)
        if isinstance(record, ProcessRecord) and self._is_oldest_needed(record):
            role = record.process["role"]
            self._units.get(role, set()).discard(record.process["index"])
            if not self._units.get(role):
                self.marks.pop(("role", role), None)

    def _is_oldest_needed(self, record: ProcessRecord) -> bool:
        """A sink may last for the whole job. If the first one has exited, its start is known already."""
        name = record.process
        is_first_sink = (name["role"], name["index"], name["pid"]) in self._first_sinks
        return isinstance(record, j.ProcessStarted | j.ProcessNotStarted) or (
            is_first_sink and isinstance(record, j.ProcessExited)
        )


def _settles_the_state(record: Record) -> bool:
    if isinstance(record, j.NodesAgreed):
        return record.node is None
    # What StageStopping does depends on the state before it.
    return isinstance(record, j.JobFinished) or (type(record) in JOB_STATES and type(record) is not j.StageStopping)
