"""Who caused a failure: a pure function of the evidence."""

import math
import signal
from collections.abc import Sequence

from msgspec import Struct

from ..plan.values import signal_name
from .events import UnitId
from .outcome import Cause, Culprit, Verdict, Victim, shell_code


class Raised(Struct, frozen=True):
    """An uncaught exception."""

    message: str
    traceback: str
    #: None where we have only its text, and not the moment.
    at: float | None = None


class CannotStart(Struct, frozen=True):
    message: str
    exit_code: int


class Evidence(Struct, frozen=True, kw_only=True):
    """What is known of one launched process. All times are on this node's monotonic clock."""

    unit: UnitId
    rank: int
    pid: int | None = None
    is_rank: bool = True
    status: int | None = None
    exited_at: float = math.inf
    #: When we first signalled it. What it does after that proves nothing.
    signalled_at: float = math.inf
    cannot_start: CannotStart | None = None
    raised: Raised | None = None
    #: Its error is one that a framework gives when a peer has gone away.
    lost_peer: bool = False
    was_ready: bool = True
    #: What its readiness check found last.
    obstacle: str | None = None
    last_lines: tuple[str, ...] = ()


def judge(evidence: Sequence[Evidence], suspect: UnitId, timed_out: bool, host: str) -> Verdict:
    """Blame the first to fail by itself. One that only lost a peer is blamed last, and with doubt."""
    first = next(each for each in evidence if each.unit == suspect)
    if timed_out:
        blamed, cause, message, code = first, Cause.NOT_READY, f"not ready in time: {first.obstacle}", 1
    else:
        blamed = min(
            filter(_failed_by_itself, evidence),
            key=lambda each: (each.lost_peer, _failed_at(each)),
            default=first,
        )
        cause, message, code = _explain(blamed)
    culprit = Culprit(
        role=blamed.unit.role,
        rank=blamed.rank,
        host=host,
        pid=blamed.pid,
        cause=cause,
        message=message,
        traceback=blamed.raised.traceback if blamed.raised else None,
        exit_code=code,
        last_lines=blamed.last_lines,
    )
    victims = (each for each in evidence if each is not blamed and _is_victim(each))
    return Verdict(culprit, tuple(Victim(each.unit.role, each.rank) for each in victims))


def _failed_at(evidence: Evidence) -> float:
    raised_at = evidence.raised.at if evidence.raised and evidence.raised.at is not None else math.inf
    return min(raised_at, evidence.exited_at)


def _failed_by_itself(evidence: Evidence) -> bool:
    failed = evidence.status != 0 or not (evidence.was_ready or evidence.is_rank)
    return failed and _failed_at(evidence) < evidence.signalled_at


def _is_victim(evidence: Evidence) -> bool:
    if evidence.exited_at < evidence.signalled_at:
        return evidence.status != 0
    return evidence.is_rank


def _explain(evidence: Evidence) -> tuple[Cause, str, int]:
    status = evidence.status or 0
    if evidence.cannot_start:
        return Cause.SPAWN, evidence.cannot_start.message, evidence.cannot_start.exit_code
    killed_by_us = status < 0 and evidence.signalled_at <= evidence.exited_at
    code = 1 if killed_by_us else shell_code(status) or 1
    if not evidence.was_ready:
        how = evidence.raised.message if evidence.raised else _ending(status)
        return Cause.NOT_READY, f"{how}, before it was ready", code
    if evidence.raised:
        return Cause.EXCEPTION, evidence.raised.message, code
    return Cause.SIGNAL if status < 0 else Cause.EXIT, _ending(status), code


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    sender = ", which rankwarden did not send" if -status in (signal.SIGKILL, signal.SIGTERM) else ""
    return f"killed by {signal_name(-status)}{sender}"
