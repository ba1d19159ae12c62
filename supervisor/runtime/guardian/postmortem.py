"""Writing the journal's last line and the result, for a job whose supervisor has died."""

import contextlib
import json
import os
import select
import time

from ...core.records import journal as j
from ...core.records.journal_format import Record, event_of, fields_of
from ...core.records.outcome import Cause, Culprit, Outcome, Verdict, shell_code
from ...plan.values import signal_name
from ...report.journal_reader import parse, read_journal
from ...report.record import JobRecord
from ...report.summary import short_summary, summary
from ...system import shortage
from ...system.linux import host_name
from ..errors import internal_error
from ..startup.run import Run


def record_internal_error(run: Run, error: BaseException | None) -> None:
    _append(run, internal_error(error))


def report_lost_supervisor(run: Run, status: int) -> int:
    """Write the result and the last screen. Returns the job's exit code."""
    record = JobRecord.of(read_journal(run.folder.journal))
    # A full disk may have lost the journal's first line.
    record.id, record.name, record.run_dir = run.job_id, run.plan.name, str(run.folder.path)
    ending = None
    if record.outcome is None:
        entry = _append(run, _failure(run, record, status))
        record.apply(ending := parse(entry))
        # An error in the summary must not prevent the result from being written.
        with contextlib.suppress(Exception):
            run.host.keep_summary(short_summary(record))
            text = json.dumps(entry) if run.plan.settings.log_format == "json" else summary(record)
            if select.select([], [2], [], 1.0)[1]:
                os.write(2, f"{text}\n".encode(errors="replace")[: select.PIPE_BUF])
    with contextlib.suppress(OSError):
        shortage.retry(lambda: run.folder.write_result(record.result()))
    # On several nodes, the others tell of it, or go on.
    if (hook := run.plan.settings.on_event) and ending and not run.plan.rendezvous:
        with contextlib.suppress(Exception):
            from ..notices.from_guardian import tell_of_lost_supervisor

            tell_of_lost_supervisor(hook, run, record, ending)
    return record.exit_code or 0


def _failure(run: Run, record: JobRecord, status: int) -> j.JobFinished:
    how = f"was killed by {signal_name(-status)}" if status < 0 else f"failed (see {run.folder.journal})"
    culprit = Culprit(
        host=host_name(),
        pid=record.supervisor_pid,
        cause=Cause.UNKNOWN,
        message=f"rankwarden's supervisor {how}, so the job was killed",
        exit_code=shell_code(status) or 1,
    )
    return j.JobFinished(Outcome.FAILED.value, culprit.exit_code, Verdict(culprit))


def _append(run: Run, record: Record) -> dict[str, object]:
    entry = {"event": event_of(type(record)), **fields_of(record), "level": "error", "time": time.time()}
    with contextlib.suppress(OSError):
        descriptor = shortage.retry(lambda: os.open(run.folder.journal, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600))
        with open(descriptor, "r+b") as journal:
            size = os.fstat(descriptor).st_size
            torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            journal.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")
    return entry
