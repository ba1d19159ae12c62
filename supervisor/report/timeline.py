"""What happened when, as a fold over the journals of a job's nodes. Times are seconds from the job's start."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from .record import Entry, JobRecord

REPORT_VERSION = 1
_MOMENTS = {
    "process_ready": "ready",
    "process_raised": "raised",
    "process_signalled": "signalled",
    "process_killed": "killed",
    "process_exited": "exited",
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
    #: When its trouble began, as far as the journal shows.
    failed: float | None = None
    #: When the decision to stop the group was taken.
    halted: float | None = None
    #: When the group's last process exited.
    ended: float | None = None
    culprit: dict[str, Any] | None = None
    #: Of the restart that followed it.
    recovery: Recovery | None = None


class Timeline:
    def __init__(self, journals: Sequence[Iterable[Entry]], now: float | None = None) -> None:
        """The first journal is that of the node that was asked about. Give `now` if the job is running."""
        self.job = JobRecord()
        self.lives: list[Life] = []
        self._attempts: dict[int, Attempt] = {}
        self._agreed_at: dict[int, float] = {}
        for number, journal in enumerate(journals):
            entries = list(journal) if number else journal
            self._fold(entries, self._offset_of(entries) if number else None)
        self.attempts = [self._attempts[number] for number in sorted(self._attempts)]
        until = now if now and self.job.outcome is None else self.job.updated
        self.duration = max([until - self.job.started, *(life.exited or 0 for life in self.lives)])
        self._work_out_restarts()

    @property
    def counts_steps(self) -> bool:
        return any(attempt.first_step is not None for attempt in self.attempts)

    @property
    def training(self) -> float:
        """Seconds from each attempt's first step to its trouble or its end. With no steps seen, from being ready."""
        total = 0.0
        for attempt in self.attempts:
            began = attempt.first_step if self.counts_steps else attempt.ready
            until = next(at for at in (attempt.failed, attempt.halted, attempt.ended, self.duration) if at is not None)
            total += 0 if began is None else max(0.0, until - began)
        return total

    @property
    def training_share(self) -> float:
        return self.training / self.duration if self.duration else 0.0

    def as_json(self, running: bool) -> dict[str, Any]:
        status, result = self.job.status(running), self.job.result()
        return {
            "version": REPORT_VERSION,
            **{key: status[key] for key in ("id", "name", "state", "outcome", "exit_code", "started", "nodes")},
            **{key: result[key] for key in ("culprit", "victims")},
            "duration": self.duration,
            "training": self.training,
            "training_share": self.training_share,
            "counts_steps": self.counts_steps,
            "roles": [{"name": role["name"], "kind": role["kind"]} for role in self.job.roles],
            "attempts": msgspec.to_builtins(self.attempts),
            "processes": msgspec.to_builtins(self.lives),
        }

    def _offset_of(self, entries: Iterable[Entry]) -> float:
        """Nodes learn of a round within milliseconds of each other, whatever their clocks say."""
        agreed = (
            each for each in entries if each["event"] == "nodes_agreed" and each.get("attempt") in self._agreed_at
        )
        return next((self._agreed_at[each["attempt"]] - each["time"] for each in agreed), -self.job.started)

    def _fold(self, entries: Iterable[Entry], offset: float | None) -> None:
        alive: dict[tuple[str, int], Life] = {}
        attempt, node = Attempt(number=0, started=0), 0
        for entry in entries:
            # One damaged entry must not hide the rest.
            with contextlib.suppress(Exception):
                if offset is None:
                    self.job.apply(entry)
                event, at = entry["event"], round(entry["time"] + (-self.job.started if offset is None else offset), 4)
                if event in ("attempt_started", "nodes_agreed"):
                    attempt = self._attempts.setdefault(entry["attempt"], Attempt(number=entry["attempt"], started=at))
                    node = entry.get("node", node) or 0
                    if event == "nodes_agreed":
                        self._agreed_at.setdefault(attempt.number, at)
                elif event == "process_started":
                    names = {key: entry[key] for key in ("role", "kind", "rank", "attempt", "pid")}
                    self.lives.append(life := Life(**names, node=node, started=at))
                    alive[entry["role"], entry["index"]] = life
                elif event in _MOMENTS:
                    life = alive[entry["role"], entry["index"]]
                    setattr(life, _MOMENTS[event], at)
                    life.status = entry.get("status", life.status)
                elif event == "attempt_failed":
                    self._attempts[entry["attempt"]].culprit = entry["verdict"]["culprit"]
                else:
                    _follow(attempt, entry, at)

    def _work_out_restarts(self) -> None:
        for life in self.lives:
            if (attempt := self._attempts.get(life.attempt)) is None:
                continue
            if life.kind != "sink" and life.exited is not None:
                attempt.ended = max(attempt.ended or 0, life.exited)
            if attempt.culprit and (life.pid, life.role) == (attempt.culprit["pid"], attempt.culprit["role"]):
                attempt.failed = _earliest(attempt.failed, life.raised, life.exited, attempt.halted)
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


def _follow(attempt: Attempt, entry: Entry, at: float) -> None:
    match entry["event"]:
        case "group_ready":
            attempt.ready = max(attempt.ready or 0, at)
        case "group_progressed":
            attempt.first_step = _earliest(attempt.first_step, at)
        case "group_hung" | "node_lost":
            attempt.failed = _earliest(attempt.failed, max(attempt.started, at - entry["seconds"]))
        case "failure_noticed" | "restart_requested" | "group_changing" | "stop_requested" | "stage_stopping":
            attempt.halted = _earliest(attempt.halted, at)
        case "process_restarting" | "process_given_up" if attempt.halted is None:
            # The attempt has outlived any hang so far.
            attempt.failed = None
        case "port_lost" | "attempt_repeated":
            attempt.halted = attempt.ready = None


def _earliest(*moments: float | None) -> float | None:
    return min((at for at in moments if at is not None), default=None)
