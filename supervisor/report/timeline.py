"""What happened when, as a fold over the journals of a job's nodes. Times are seconds from the job's start."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..core.records import journal as j
from ..core.records.health import NodeHealth
from ..core.records.journal_format import ProcessRecord, Record
from ..core.records.state_journal import StateResumed
from .condition import condition
from .health import health_json
from .record import JobRecord
from .setbacks import Stalls, Steps, count_lost_steps
from .time_spent import time_spent

REPORT_VERSION = 1
_MOMENTS: dict[type[Record], str] = {
    j.ProcessReady: "ready",
    j.ProcessRaised: "raised",
    j.ProcessSignalled: "signalled",
    j.ProcessKilled: "killed",
    j.ProcessExited: "exited",
}


class Life(Struct, kw_only=True):
    """One process, from its start to its exit."""

    role: str
    kind: str
    rank: int
    node: int
    attempt: int
    pid: int | None
    started: float
    ready: float | None = None
    raised: float | None = None
    signalled: float | None = None
    killed: float | None = None
    exited: float | None = None
    status: int | None = None
    #: At its exit.
    step: int | None = None


class Straggling(Struct, kw_only=True):
    role: str
    rank: int
    host: str
    attempt: int
    message: str
    found: float
    #: None if it did not catch up in that attempt.
    recovered: float | None = None


class Recovery(Struct):
    """Seconds for each part of a restart. None where the next attempt did not get that far."""

    noticing: float
    stopping: float
    starting: float | None
    first_step: float | None


class Attempt(Struct, kw_only=True):
    number: int
    started: float
    ready: float | None = None
    first_step: float | None = None
    #: When its failure began, as far as the journal shows.
    failed: float | None = None
    #: When the decision to stop the group was taken.
    halted: float | None = None
    #: When the group's last process exited.
    ended: float | None = None
    culprit: dict[str, Any] | None = None
    #: The kept step that it resumed from, and how many steps that lost.
    resumed_step: int | None = None
    steps_lost: int | None = None
    #: The steps that were done before it began, where the script tells, and the furthest that a rank got.
    start_step: int | None = None
    last_step: int | None = None
    #: Of the restart that followed it.
    recovery: Recovery | None = None


class Timeline:
    def __init__(
        self,
        journals: Sequence[Iterable[Record]],
        now: float | None = None,
        health: Sequence[Iterable[NodeHealth]] = (),
    ) -> None:
        """The first journal is that of the node that was asked about. Give `now` if the job is running.

        `health` is by node, as the journals are.
        """
        self.job = JobRecord()
        self.lives: list[Life] = []
        self.stragglers: list[Straggling] = []
        self._attempts: dict[int, Attempt] = {}
        self._agreed_at: dict[int, float] = {}
        self._stalls = Stalls()
        self._steps = Steps()
        #: The samples of all nodes, on the first one's clock, in seconds since 1970.
        self.health: list[NodeHealth] = []
        for number, journal in enumerate(journals):
            records = list(journal) if number else journal
            offset = self._offset_of(records) if number else None
            self._fold(records, offset)
            self._add_health(health[number] if health else (), 0 if offset is None else offset + self.job.started)
        self.attempts = [self._attempts[number] for number in sorted(self._attempts)]
        for attempt in self.attempts:
            start, attempt.last_step = self._steps.of(attempt.number, self.job.roles)
            attempt.start_step = start if attempt.resumed_step is None else attempt.resumed_step
        until = now if now and self.job.outcome is None else self.job.updated
        # The journal of a job that crashed may have been quiet for days.
        until = max([until, *(line.time for line in self.health if self.job.outcome is None)])
        self.duration = max([until - self.job.started, *(life.exited or 0 for life in self.lives)])
        self._work_out_restarts()

    def as_json(self, running: bool) -> dict[str, Any]:
        return self.overview(running) | {"processes": msgspec.to_builtins(self.lives)}

    def overview(self, running: bool) -> dict[str, Any]:
        """The report, without its processes."""
        status, result = self.job.overview(running), self.job.result()
        report = {
            "version": REPORT_VERSION,
            **{key: status[key] for key in ("id", "name", "state", "outcome", "exit_code", "started", "nodes")},
            **{key: result[key] for key in ("culprit", "victims", "kept_state")},
            "duration": self.duration,
            "counts_steps": any(attempt.first_step is not None for attempt in self.attempts),
            "roles": [{"name": role["name"], "kind": role["kind"]} for role in self.job.roles],
            "attempts": msgspec.to_builtins(self.attempts),
            "health": health_json(self.health),
            "stragglers": msgspec.to_builtins(self.stragglers),
        }
        report["steps_lost"] = count_lost_steps(report)
        report |= time_spent(report, self._stalls.spans(report))
        return report | condition(report, status["warnings"])

    def _add_health(self, lines: Iterable[NodeHealth], shift: float) -> None:
        latest = max(self._attempts, default=0)
        for line in lines:
            self.health.append(replace(line, time=round(line.time + shift, 3)))
            # An attempt that still runs, or whose supervisor was killed, has no exits to give its last step.
            for role, samples in line.samples.items() if line.attempt == latest else ():
                self._steps.reach(latest, role, *(each.step for each in samples))

    def _offset_of(self, records: Iterable[Record]) -> float:
        """From that node's clock to the job's. All nodes learn of a round within milliseconds of each other."""
        agreed = (each for each in records if isinstance(each, j.NodesAgreed) and each.attempt in self._agreed_at)
        return next((self._agreed_at[each.attempt] - each.time for each in agreed), -self.job.started)

    def _fold(self, records: Iterable[Record], offset: float | None) -> None:
        alive: dict[tuple[str, int], Life] = {}
        attempt, node = Attempt(number=0, started=0), 0
        for record in records:
            # An error over one record must not hide the rest.
            with contextlib.suppress(Exception):
                if offset is None:
                    self.job.apply(record)
                at = round(record.time + (-self.job.started if offset is None else offset), 4)
                match record:
                    case j.AttemptStarted(attempt=number) | j.NodesAgreed(attempt=number):
                        attempt = self._attempts.setdefault(number, Attempt(number=number, started=at))
                        if isinstance(record, j.NodesAgreed):
                            node = record.node or 0
                            self._agreed_at.setdefault(number, at)
                    case j.ProcessStarted(name, kind, number):
                        role, rank, pid = name["role"], name["rank"], name["pid"]
                        life = Life(role=role, kind=kind, rank=rank, node=node, attempt=number, pid=pid, started=at)
                        self.lives.append(life)
                        alive[role, name["index"]] = life
                    case ProcessRecord(name) if type(record) in _MOMENTS:
                        life = alive[name["role"], name["index"]]
                        setattr(life, _MOMENTS[type(record)], at)
                        if isinstance(record, j.ProcessExited):
                            life.status, life.step = record.status, record.step
                            self._steps.reach(life.attempt, life.role, record.step if life.kind == "rank" else None)
                    case j.StartStepLearnt(number, step, role):
                        self._steps.begin(number, role, step)
                    case j.AttemptFailed(number, verdict):
                        self._attempts[number].culprit = msgspec.to_builtins(verdict.culprit)
                    # Every node records these.
                    case j.Straggler() | j.StragglerRecovered() if offset is None:
                        self._follow_straggler(record, attempt.number, at)
                    case _:
                        _follow(attempt, record, at)
                        if isinstance(record, j.GroupStill | j.GroupMoved):
                            self._stalls.note(record, at, attempt.number)

    def _follow_straggler(self, record: j.Straggler | j.StragglerRecovered, attempt: int, at: float) -> None:
        role, rank, host, message = record.role, record.rank, record.host, record.message
        if isinstance(record, j.Straggler):
            self.stragglers.append(
                Straggling(role=role, rank=rank, host=host, attempt=attempt, message=message, found=at)
            )
        else:
            next(each for each in reversed(self.stragglers) if (each.role, each.rank) == (role, rank)).recovered = at

    def _work_out_restarts(self) -> None:
        for life in self.lives:
            if (attempt := self._attempts.get(life.attempt)) is None:
                continue
            if life.kind != "sink" and life.exited is not None:
                attempt.ended = max(attempt.ended or 0, life.exited)
            if attempt.culprit and (life.pid, life.role) == (attempt.culprit["pid"], attempt.culprit["role"]):
                attempt.failed = _earliest(attempt.failed, life.raised, life.exited, attempt.halted)
        if self.attempts and self.job.outcome is None:
            last = self.attempts[-1]
            if any(life.attempt == last.number and life.kind == "rank" and life.exited is None for life in self.lives):
                # One process may exit while the rest go on.
                last.ended = None
        for attempt, following in zip(self.attempts, self.attempts[1:], strict=False):
            halted = following.started if attempt.halted is None else attempt.halted
            ended = min(max(halted, attempt.ended or 0), following.started)
            attempt.recovery = Recovery(
                noticing=0.0 if attempt.failed is None else max(0.0, halted - attempt.failed),
                stopping=max(0.0, ended - halted),
                starting=None if following.ready is None else following.ready - ended,
                first_step=None
                if following.ready is None or following.first_step is None
                else max(0.0, following.first_step - following.ready),
            )


def _follow(attempt: Attempt, record: Record, at: float) -> None:
    match record:
        case j.GroupReady():
            attempt.ready = max(attempt.ready or 0, at)
        case StateResumed(step, lost):
            attempt.resumed_step, attempt.steps_lost = step, lost
        case j.GroupProgressed():
            attempt.first_step = _earliest(attempt.first_step, at)
        case j.GroupHung() | j.NodeLost():
            attempt.failed = _earliest(attempt.failed, max(attempt.started, at - record.seconds))
        case j.FailureNoticed() | j.RestartRequested() | j.GroupChanging() | j.StopRequested() | j.StageStopping():
            attempt.halted = _earliest(attempt.halted, at)
        case j.ProcessRestarting() | j.ProcessGivenUp() if attempt.halted is None:
            # Only that process was affected, so an earlier hang did not end the attempt.
            attempt.failed = None
        case j.PortLost() | j.AttemptRepeated():
            attempt.halted = attempt.ready = None


def _earliest(*moments: float | None) -> float | None:
    return min((at for at in moments if at is not None), default=None)
