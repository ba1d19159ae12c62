"""What can happen to a job. The runtime queues these, and the lifecycle takes them one at a time."""

from msgspec import Struct

from .identity import UnitId
from .orders import Orders
from .outcome import Culprit, Verdict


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
    #: It is exiting by itself, so its status will be its own.
    is_exiting: bool = False


class Progressed(Struct, frozen=True):
    """The group has got past its start-up in this attempt."""


class WindingDown(Struct, frozen=True):
    """A unit that is no rank has finished its part, and is ending by itself."""

    unit: UnitId


class Examined(Struct, frozen=True):
    """Answers Examine."""

    #: False if all that was found only echoes some other failure.
    explained: bool = True


class Judged(Struct, frozen=True):
    """Answers Judge."""

    verdict: Verdict


class StopRequested(Struct, frozen=True):
    signal: int
    #: By `rankwarden stop`, and not by a signal.
    by_command: bool = False
    #: On the scheduler's early warning.
    preempted: bool = False


class HostDeadline(Struct, frozen=True):
    """Whatever is still running at this moment will be killed from outside."""

    at: float


class Ordered(Struct, frozen=True):
    orders: Orders


class CutOff(Struct, frozen=True):
    """The store is silent. The group has to go, though the node may yet rejoin."""

    culprit: Culprit


class Fenced(Struct, frozen=True):
    """The other nodes may be about to go on without this one, so its group is killed now."""


class Stranded(Struct, frozen=True):
    """No orders will come any more."""

    culprit: Culprit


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
    | HostDeadline
    | Ordered
    | CutOff
    | Fenced
    | Stranded
    | RestartRequested
    | Aborted
    | TimePassed
)
