"""A job that this process has started."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from ..core.records.outcome import Cause, Culprit, Verdict, shell_code
from ..plan.errors import PlanError
from ..plan.values import duration
from ..report.record import bare_result
from ..runs.folder import RunFolder
from ..runs.known_jobs import KnownJob
from ..runs.waiting import recorded_result
from ..runtime.control import client
from ..runtime.control.usage import Meter
from ..system.linux import host_name
from . import attendant
from .call import Call
from .call_folder import Report, read_reports
from .connection import Connection
from .errors import LaunchError, LostValue
from .options import Duration, plain, refusal
from .results import Result, Status

_running: set["Job"] = set()


class Job:
    """What `rankwarden.start` returns. As a context manager it stops the job on the way out."""

    def __init__(self, request: IO[bytes], pickled: IO[bytes], environ: Mapping[str, str], call: Call | None) -> None:
        self._call = call
        self._launched = time.time()
        self._meter = Meter()
        self._lock = threading.Lock()
        self._recorded: dict[str, Any] | None = None
        self._reports: list[tuple[Report, bytes]] = []
        self._last_status: dict[str, Any] | None = None
        self._result: Result | None = None
        self._connection = connection = Connection(self._take_what_is_left)
        _running.add(self)
        try:
            connection.open(request, pickled, environ)
            connection.has_answered.wait()
        except BaseException:
            # A guardian that is still preparing takes no signal but this one, and may wait long for a disk.
            connection.send(attendant.STOP if "started" in connection.heard else attendant.KILL)
            self._end()
            raise
        finally:
            if "started" not in connection.heard:
                _running.discard(self)
        if "refused" in connection.heard:
            raise refusal(connection.heard["refused"])
        if "started" not in connection.heard:
            status = shell_code(connection.heard["ended"])
            raise LaunchError(f"rankwarden exited with status {status} before it had started the job")

    @property
    def id(self) -> str:
        """For commands such as `rankwarden logs`."""
        return str(self._connection.heard["started"]["id"])

    @property
    def run_dir(self) -> Path:
        return Path(self._connection.heard["started"]["run_dir"])

    def status(self) -> Status:
        """What `rankwarden status --json` would print now."""
        if self._last_status:
            return Status(self._last_status)
        seen = client.status_of(self._known_job())
        with self._lock:
            self._meter.add_usage(seen)
        return Status(seen)

    def stop(self) -> Result:
        """Stop the job in order, and return its result once it is gone. An interrupt meanwhile kills the ranks."""
        self._require_owner()
        self._end()
        return self.wait()

    def wait(self, timeout: Duration | None = None) -> Result:
        """Return the result once the job is gone. After a TimeoutError or an interrupt, the job goes on."""
        self._require_owner()
        if not self._connection.is_over.wait(seconds := _seconds_of(timeout)):
            raise TimeoutError(f"{self.id} is still running after {seconds:g} s")
        with self._lock:
            if self._result is None:
                self._result = Result(self._recorded or self._unrecorded_result(), self._values(), self.run_dir)
                self._reports = []
            return self._result

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def __repr__(self) -> str:
        return f"<rankwarden.Job {self.id}: {'ended' if self._connection.is_over.is_set() else 'running'}>"

    def _require_owner(self) -> None:
        if not self._connection.is_ours:
            raise RuntimeError(f"only the process that started {self.id} can wait for it, and this is a fork")

    def _end(self) -> None:
        connection = self._connection
        if not connection.is_ours:
            return
        try:
            connection.send(attendant.STOP)
            connection.is_over.wait()
        except BaseException:
            connection.send(attendant.KILL)
            connection.is_over.wait()
            raise

    def _known_job(self) -> KnownJob:
        job = KnownJob(RunFolder(self.run_dir))
        if job.header.id != self.id:
            # The journal's first line is still to come, or the disk is full.
            job.is_from_journal, header = False, job.header
            header.id, header.name = self.id, self._connection.heard["started"]["name"]
            header.host, header.started = host_name(), self._launched
        return job

    def _take_what_is_left(self) -> None:
        """At once, since the run folder may be reused or pruned before anyone waits."""
        _running.discard(self)
        job, folder = self._known_job(), self._connection.heard["started"]["call_folder"]
        with contextlib.suppress(OSError):
            self._recorded = recorded_result(job)
        with contextlib.suppress(OSError):
            self._reports = read_reports(folder, self._last_attempt()) if folder else []
        with contextlib.suppress(OSError):
            self._last_status = client.status_of(job)

    def _last_attempt(self) -> int | None:
        return self._recorded["attempts"] - 1 if self._recorded else None

    def _unrecorded_result(self) -> dict[str, Any]:
        """For a job that lost its folder, or both guardian and supervisor. Only the exit status is known."""
        code = shell_code(self._connection.heard["ended"])
        culprit = Culprit(cause=Cause.UNKNOWN, message=f"the job left no result in {self.run_dir}", exit_code=code)
        verdict = msgspec.json.decode(msgspec.json.encode(Verdict(culprit))) if code else None
        about = {key: self._connection.heard["started"][key] for key in ("id", "name")}
        times = {"started": self._launched, "finished": time.time()}
        return bare_result("failed" if code else "completed", code, verdict) | about | times

    def _values(self) -> list[object]:
        sizes = [max(report.world_size, report.rank + 1) for report, _ in self._reports]
        values: list[object] = [None] * max([self._connection.heard["started"]["size"], *sizes])
        for report, data in self._reports:
            values[report.rank] = value = self._call.value_of(report, data) if self._call else None
            if isinstance(value, LostValue):
                print(f"rankwarden: warning: {value}", file=sys.stderr)
        return values


def _seconds_of(timeout: Duration | None) -> float | None:
    """The time left to a deadline may be negative, or infinite."""
    if (value := plain(timeout)) in (None, math.inf):
        return None
    try:
        return duration(0 if isinstance(value, int | float) and value < 0 else value)
    except PlanError as error:
        raise ValueError(f"timeout: {error}") from None


@atexit.register
def _stop_all() -> None:
    """The attendants would stop them anyway, but only after this process has gone."""
    with contextlib.ExitStack() as stack:
        for job in list(_running):
            job._connection.send(attendant.STOP)
            stack.enter_context(job)


os.register_at_fork(after_in_child=_running.clear)
