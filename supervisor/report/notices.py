"""What `--on-event` is told. Its JSON calls a notice's kind `event`. Keys may be added, and none changed."""

from typing import Any

import msgspec

from ..core.records import journal as j
from ..core.records.journal_format import Record
from .record import JobRecord
from .summary import headline
from .wording import Entry, culprit_line, one_line, plural, span, who

Notice = dict[str, Any]
_LONGEST_MESSAGE = 1000


class Notices:
    """Give it each record, once `job` has had it."""

    def __init__(self, job: JobRecord) -> None:
        self._job = job
        #: On several nodes, the id that all of them know the job by.
        self._shared_id: str | None = None
        self._first_attempt: int | None = None
        self._last_started: int | None = None
        self._restart_reason = ""
        self._step: int | None = None

    def of(self, record: Record, step: int | None) -> list[Notice]:
        """`step` is None if no rank has reported one in this attempt."""
        job, self._step = self._job, self._step if step is None else step
        match record:
            case j.NodesAgreed():
                self._shared_id = record.job
                self._first_attempt = record.attempt if self._first_attempt is None else self._first_attempt
            case j.RestartRequested():
                self._restart_reason = "on request"
            case j.GroupChanging():
                self._restart_reason = record.reason or ""
            # An attempt that is not at fault is run again under its number.
            case j.AttemptStarted(attempt) if attempt != self._last_started:
                return [self._start(record)]
            # A node that joins is told of the last failure before its time.
            case j.AttemptFailed(attempt, verdict, refusal) if attempt >= (self._first_attempt or 0):
                self._restart_reason = "after a failure"
                will_restart = refusal is None and job.stop is None
                return [self._failure(record, msgspec.to_builtins(verdict), will_restart) | {"attempt": attempt}]
            case j.GroupStill() if not isinstance(record, j.GroupHung):
                return [self._stall(record)]
            case j.GroupMoved(seconds):
                text = f"{job.name} is making progress again, after {span(seconds)}"
                return [self._notice("recovered", record, text, after="stalled", seconds=seconds)]
            case j.Straggler():
                return [self._about_a_straggler("straggler", record)]
            case j.StragglerRecovered():
                return [self._about_a_straggler("recovered", record) | {"after": "straggler"}]
            case j.JobFinished() if job.verdict and job.has_unlisted_failure:
                return [self._failure(record, job.verdict, will_restart=False), self._end(record)]
            case j.JobFinished():
                return [self._end(record)]
        return []

    def _start(self, record: j.AttemptStarted) -> Notice:
        job, self._last_started = self._job, record.attempt
        if record.attempt == 0:
            where = plural(len(job.nodes), "node") if len(job.nodes) > 1 else job.host
            return self._notice("started", record, f"{job.name} has started on {where}")
        reason, self._restart_reason = self._restart_reason or None, ""
        text = f"{job.name} has restarted, as attempt {record.attempt}" + (f" ({reason})" if reason else "")
        notice = self._notice("restarted", record, text, reason=reason)
        self._step = None
        return notice

    def _failure(self, record: Record, verdict: Entry, will_restart: bool) -> Notice:
        job, culprit, what_next = self._job, verdict["culprit"], " and will restart" * will_restart
        text = f"{job.name} has failed{self._at_step}{what_next}: {culprit_line(culprit, job.roles)}"
        details = {"culprit": culprit, "victims": verdict["victims"], "will_restart": will_restart}
        return self._notice("failed", record, text, **details)

    def _stall(self, record: j.GroupStill) -> Notice:
        process = record.process
        text = f"{self._job.name} has made no progress for {span(record.seconds)}{self._at_step}"
        if record.reason:
            text += f"; {who(process, self._job.roles) + ' stands out: ' if process else ''}{record.reason}"
        named = {"role": process and process["role"], "rank": process and process["rank"]}
        return self._notice("stalled", record, text, seconds=record.seconds, reason=record.reason, **named)

    def _about_a_straggler(self, event: str, record: j.Straggler | j.StragglerRecovered) -> Notice:
        named = {"role": record.role, "rank": record.rank, "node": record.node}
        return self._notice(event, record, f"{self._job.name}: {record.message}", **named)

    def _end(self, record: j.JobFinished) -> Notice:
        job, result = self._job, self._job.result()
        cause = f": {culprit_line(job.verdict['culprit'], job.roles)}" if job.verdict else ""
        details = {key: result[key] for key in ("outcome", "exit_code", "culprit")}
        return self._notice("finished", record, headline(job) + cause, **details, result=result)

    @property
    def _at_step(self) -> str:
        return "" if self._step is None else f" at step {self._step}"

    def _notice(self, event: str, record: Record, text: str, **details: object) -> Notice:
        job = self._job
        return {
            "event": event,
            "message": one_line(text)[:_LONGEST_MESSAGE],
            "id": self._shared_id or job.id,
            "name": job.name,
            "host": job.host,
            "run_dir": job.run_dir,
            "time": record.time,
            "attempt": max(0, job.attempts - 1),
            "step": self._step,
            **details,
        }
