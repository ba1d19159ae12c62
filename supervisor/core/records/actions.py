"""What the lifecycle asks the runtime to do.

Every signal to a process of the job carries out one of these; `docs/architecture.md` has the exceptions.
"""

from msgspec import Struct

from .events import KillReason
from .identity import ProcessId, UnitId
from .journal_format import Record
from .outcome import Ending


class OpenAttempt(Struct, frozen=True):
    """Prepare an attempt, then answer with AttemptOpened or AttemptRefused."""

    attempt: int


class Spawn(Struct, frozen=True):
    """Start a unit. Exited and Emptied always follow, even if it cannot be started."""

    unit: UnitId
    attempt: int


class PrepareStop(Struct, frozen=True):
    """A stage is about to be stopped: end the watch for hangs, and any search for a failure's cause."""


class Terminate(Struct, frozen=True):
    """Signal a unit to stop. A rank's program gets it first, and what that left running once it has exited.

    Other roles get it as a whole tree. `Processes.terminate` deals with processes that ignore the signal.
    """

    unit: UnitId
    signal: int


class Linger(Struct, frozen=True):
    """The job has completed, and what this unit left running is given time to end by itself."""

    unit: UnitId


class Kill(Struct, frozen=True):
    """SIGKILL everything in a unit."""

    unit: UnitId


class KillProcess(Struct, frozen=True):
    """SIGKILL one process, and leave the rest of its unit alone."""

    process: ProcessId
    reason: KillReason


class Forward(Struct, frozen=True):
    """Pass a signal on to a rank's program."""

    unit: UnitId
    signal: int
    only_if_caught: bool


class Abandon(Struct, frozen=True):
    """A unit has survived SIGKILL. Record what is stuck, and send no more events about it."""

    unit: UnitId


class Examine(Struct, frozen=True):
    """A failure was noticed. Collect what stopping the group would destroy, then answer with Examined."""

    #: None if it was on another node.
    suspect: UnitId | None


class Judge(Struct, frozen=True):
    """The group is gone after a failure. Find the culprit, then answer with Judged."""

    #: The unit whose failure was noticed first, which is not always the one that failed first.
    suspect: UnitId
    timed_out: bool


class Announce(Struct, frozen=True):
    """Put a decision in the journal."""

    record: Record
    #: Set if the record is about a unit. The runtime fills in its `process`, since only it knows ranks and pids.
    unit: UnitId | None = None


class Finish(Struct, frozen=True):
    ending: Ending


Action = (
    OpenAttempt
    | Spawn
    | PrepareStop
    | Terminate
    | Linger
    | Kill
    | KillProcess
    | Forward
    | Abandon
    | Examine
    | Judge
    | Announce
    | Finish
)
