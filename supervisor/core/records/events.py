"""What can happen to a job. The runtime queues these, and the lifecycle takes them one at a time."""

import enum

from msgspec import Struct

from .identity import ProcessId, UnitId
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


class KillReason(enum.Enum):
    #: It has SIGTERM, no handler for it, and does not return from native code.
    CANNOT_UNWIND = enum.auto()
    #: The same, for a framework's server, which always ends that way.
    SERVER_ENDED = enum.auto()
    #: A SIGTERM that we did not send reached it a whole grace ago.
    OUTSIDE_STOP_OVERDUE = enum.auto()
    #: Its script ended `--exit-timeout` ago.
    EXIT_TIMED_OUT = enum.auto()
    #: It has run all its exit hooks, and each of its threads waits for another.
    DEADLOCKED = enum.auto()
    #: It waits in a collective that needs a rank that has gone.
    PEER_IS_DEAD = enum.auto()
    #: It is a pool's DataLoader worker, and the process that asked for it has gone.
    REQUESTER_GONE = enum.auto()


class WillNotExit(Struct, frozen=True):
    """One process should have ended by now, and has not."""

    process: ProcessId
    reason: KillReason


class WaitingForDeadPeer(Struct, frozen=True):
    """While the group is being stopped: this rank waits for a peer that has gone, and can never return."""

    unit: UnitId
    #: The process that waits, if its probe has reported.
    process: ProcessId | None = None


class ForwardRequested(Struct, frozen=True):
    """A signal is to be passed on to the ranks, and the job goes on."""

    signal: int
    #: Leave out the ranks that have no handler, and would die of it.
    only_if_caught: bool


class Progressed(Struct, frozen=True):
    """The group has got past its start-up in this attempt."""


class WindingDown(Struct, frozen=True):
    """A unit that is not a rank has finished its work, and is ending by itself."""

    unit: UnitId


class Examined(Struct, frozen=True):
    """Answers Examine."""

    #: False if every error that was found may be the result of some other failure.
    explained: bool = True


class Judged(Struct, frozen=True):
    """Answers Judge."""

    verdict: Verdict


class StopRequested(Struct, frozen=True):
    signal: int
    #: By `rankwarden stop`, and not by a signal.
    by_command: bool = False
    #: It is the host's warning signal. `Job` sets this.
    preempted: bool = False


class HostDeadline(Struct, frozen=True):
    """Whatever is still running at this moment will be killed from outside."""

    at: float
    #: Processes that SIGKILL has not ended by then are given up, so that the result can be written.
    gone_by: float | None = None


class Ordered(Struct, frozen=True):
    orders: Orders


class CutOff(Struct, frozen=True):
    """The store is out of reach. The group has to stop, though the node may still rejoin."""

    culprit: Culprit


class Fenced(Struct, frozen=True):
    """The other nodes may be about to go on without this one, so its group is killed now."""


class Stranded(Struct, frozen=True):
    """This node has lost the leader for good, so its job ends."""

    culprit: Culprit


class RestartRequested(Struct, frozen=True):
    pass


class Aborted(Struct, frozen=True):
    """The guardian has died, or the user sent SIGKILL: kill everything now, in no order."""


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
    | WillNotExit
    | WaitingForDeadPeer
    | ForwardRequested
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
