"""What can happen to a job. The runtime queues these, and the lifecycle takes them one at a time."""

from typing import NamedTuple

from msgspec import Struct

from .outcome import Verdict


class UnitId(NamedTuple):
    """A unit is one launched process together with everything that it starts."""

    role: str
    position: int


class Begin(Struct, frozen=True):
    pass


class AttemptOpened(Struct, frozen=True):
    """Answers OpenAttempt: ports are chosen, and processes may start."""


class AttemptRefused(Struct, frozen=True):
    """Answers OpenAttempt: this node cannot run the job."""

    verdict: Verdict


class BecameReady(Struct, frozen=True):
    unit: UnitId


class Exited(Struct, frozen=True):
    """The launched process ended, or never started. What it left may still be running."""

    unit: UnitId
    #: The exit code, or minus the signal's number.
    status: int


class Emptied(Struct, frozen=True):
    """Follows Exited, once nothing of the unit is left."""

    unit: UnitId


class Faulted(Struct, frozen=True):
    """There is evidence that a unit has failed, though it has not exited."""

    unit: UnitId


class Progressed(Struct, frozen=True):
    """The group has got past its start-up in this attempt."""


class WindingDown(Struct, frozen=True):
    """A unit that is no rank has finished its part, and is ending by itself."""

    unit: UnitId


class Examined(Struct, frozen=True):
    """Answers Examine."""


class Judged(Struct, frozen=True):
    """Answers Judge."""

    verdict: Verdict


class StopRequested(Struct, frozen=True):
    signal: int
    #: By `rankwarden stop`, and not by a signal.
    by_command: bool = False


class RestartRequested(Struct, frozen=True):
    pass


class Aborted(Struct, frozen=True):
    """Supervision itself is ending: kill everything now, in no order."""


class TimePassed(Struct, frozen=True):
    pass


Event = (
    Begin
    | AttemptOpened
    | AttemptRefused
    | BecameReady
    | Exited
    | Emptied
    | Faulted
    | Progressed
    | WindingDown
    | Examined
    | Judged
    | StopRequested
    | RestartRequested
    | Aborted
    | TimePassed
)
