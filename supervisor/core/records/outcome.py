"""How an attempt and a job end."""

import enum
import signal

from msgspec import Struct


class Cause(str, enum.Enum):
    """`core/diagnosis/blame.py` chooses among these, and `docs/failures.md` lists them for users."""

    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    OOM = "oom"
    EARLY_EXIT = "early_exit"
    HANG = "hang"
    LOADER = "loader"
    NOT_READY = "not_ready"
    NODE_LOST = "node_lost"
    SPAWN = "spawn"
    PREFLIGHT = "preflight"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        # A journal that a later release wrote may have other causes, and must still show how the job ended.
        return cls.UNKNOWN


class Culprit(Struct, frozen=True, kw_only=True):
    role: str | None = None
    rank: int | None = None
    node: int = 0
    host: str | None = None
    pid: int | None = None
    cause: Cause
    message: str
    traceback: str | None = None
    #: What the job exits with if this failure ends it. Never 0.
    exit_code: int = 1
    last_lines: tuple[str, ...] = ()
    advice: str | None = None


class Victim(Struct, frozen=True):
    role: str
    rank: int


class Leaver(Struct, frozen=True):
    """A rank that exited 0 before a collective that the others went on to begin."""

    role: str
    rank: int
    step: int | None = None


class Verdict(Struct, frozen=True):
    culprit: Culprit
    victims: tuple[Victim, ...] = ()
    #: Another program took a port that we had found free, so the job is not at fault.
    lost_port: bool = False
    #: A warm process could not go on as a cold one would, so the job is not at fault.
    warm_start_differed: bool = False


class Outcome(str, enum.Enum):
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"
    PREEMPTED = "preempted"


class Ending(Struct, frozen=True):
    outcome: Outcome
    exit_code: int
    verdict: Verdict | None = None
    #: Die by this signal and not by exiting, which is how systemd and shells tell a stop from a failure.
    die_by: int | None = None
    #: Set by the leader of several nodes.
    left_early: tuple[Leaver, ...] = ()


COMPLETED = Ending(Outcome.COMPLETED, 0)


def failed(verdict: Verdict) -> Ending:
    return Ending(Outcome.FAILED, verdict.culprit.exit_code, verdict)


def stopped(signum: int, by_command: bool = False, preempted: bool = False) -> Ending:
    reraised = signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) and not by_command
    return Ending(
        Outcome.PREEMPTED if preempted else Outcome.STOPPED, 128 + signum, die_by=signum if reraised else None
    )


def shell_code(status: int) -> int:
    """A wait status as a shell reports it: 128+N for death by signal N."""
    return 128 - status if status < 0 else status
