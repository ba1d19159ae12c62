"""Waiting for a job that some other command has started."""

import contextlib
import time
from typing import Any

from ..report.latest_state import latest_state
from .direct_line import running_ids
from .known_jobs import ControlError, KnownJob
from .stalls import PATIENCE, Stalled, in_time

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def wait_for_result(job: KnownJob, timeout: float) -> dict[str, Any] | None:
    """The job's result, once all its processes are gone. None if that takes longer than `timeout` seconds."""
    deadline, pause = time.monotonic() + timeout, _SHORTEST_PAUSE
    while True:
        # This needs no disk, so the folder of a job on this host is left alone while it runs.
        if job.header.id not in running_ids():
            with contextlib.suppress(Stalled):
                if result := in_time(job.folder.path, lambda: _result_if_ended(job), PATIENCE):
                    return result
        if (left := deadline - time.monotonic()) <= 0:
            return None
        time.sleep(min(pause, left))
        pause = min(pause * 1.2, _LONGEST_PAUSE)


def recorded_result(job: KnownJob) -> dict[str, Any] | None:
    """Of a job that has ended: from `result.json`, or else from the journal. None if it left neither."""
    if (result := _result_in_its_folder(job)) is None and (moved := job.moved_aside()):
        return _result_in_its_folder(moved)
    return result


def _result_in_its_folder(job: KnownJob) -> dict[str, Any] | None:
    if (result := job.folder.read_result()) and job.header.id in ("", result["id"]):
        return result
    record = latest_state(job.folder.journal)
    return record.result() if record.outcome and record.id == job.header.id else None


def _result_if_ended(job: KnownJob) -> dict[str, Any] | None:
    if job.is_running() and not job.was_replaced():
        return None
    if result := recorded_result(job):
        return result
    name = job.header.id or job.folder.path
    if not job.folder.path.exists():
        raise ControlError(f"{name} has no result, because its folder has been deleted")
    raise ControlError(f"{name} crashed, and left no result: its supervisor was killed, or its machine went down")
