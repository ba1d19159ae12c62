"""Closing the record of a job whose supervisor could not."""

import contextlib
import json
import os
import select
import time
import traceback

import msgspec

from ...core.records.outcome import Cause, Culprit, Verdict, shell_code
from ...plan.values import signal_name
from ...report.record import JobRecord, read_journal
from ...report.summary import summary
from ...system.linux import host_name
from ..startup.run import Run


def record_internal_error(run: Run, error: BaseException | None) -> None:
    _append(run, internal_error(error) | {"event": "internal_error", "level": "error"})


def internal_error(error: BaseException | None) -> dict[str, object]:
    return {"error": repr(error), "traceback": "".join(traceback.format_exception(error)) if error else ""}


def report_lost_supervisor(run: Run, status: int) -> int:
    """Write the result and the last screen. Returns the job's exit code."""
    record = JobRecord.of(read_journal(run.folder.journal))
    record.run_dir = str(run.folder.path)
    if record.outcome is None:
        entry = _append(run, _failure(run, record, status))
        record.apply(entry)
        # An error in the summary must not cost the result.
        with contextlib.suppress(Exception):
            text = json.dumps(entry) if run.plan.settings.log_format == "json" else summary(record)
            if select.select([], [2], [], 1.0)[1]:
                os.write(2, f"{text}\n".encode(errors="replace")[: select.PIPE_BUF])
    with contextlib.suppress(OSError):
        run.folder.write_result(record.result())
    return record.exit_code or 0


def _failure(run: Run, record: JobRecord, status: int) -> dict[str, object]:
    how = f"was killed by {signal_name(-status)}" if status < 0 else f"failed (see {run.folder.journal})"
    culprit = Culprit(
        host=host_name(),
        pid=record.supervisor_pid,
        cause=Cause.UNKNOWN,
        message=f"rankwarden's supervisor {how}, so the job was killed",
        exit_code=shell_code(status) or 1,
    )
    return {
        "event": "job_finished",
        "level": "error",
        "outcome": "failed",
        "exit_code": culprit.exit_code,
        "verdict": msgspec.to_builtins(Verdict(culprit)),
    }


def _append(run: Run, fields: dict[str, object]) -> dict[str, object]:
    entry = fields | {"time": time.time()}
    with contextlib.suppress(OSError):
        descriptor = os.open(run.folder.journal, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        with open(descriptor, "r+b") as journal:
            size = os.fstat(descriptor).st_size
            torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            journal.write(b"\n" * torn + json.dumps(entry).encode() + b"\n")
    return entry
