"""The messages that a probe sends from `inside/`. `at` is on the node's monotonic clock."""

import enum
import functools
import operator
import re

import msgspec
from msgspec import Struct

from .collectives import GroupCount, Unfinished
from .stacks import Handling, Thread


class Counts(Struct, frozen=True, kw_only=True):
    steps: int = 0
    heartbeats: int = 0
    collectives: int = 0
    world_collectives: int = 0
    #: Of CUDA graphs.
    replays: int = 0
    # As in `Tally`.
    group_rank: int | None = None
    groups: tuple[GroupCount, ...] = ()
    joining: int | None = None
    expects_steps: bool = False
    #: As a trainer or kept state has it, or as the script gave it to `heartbeat`.
    step: int | None = None
    #: The steps that were done before this process began, where one of those knows.
    start_step: int | None = None

    @property
    def script_step(self) -> int | None:
        return self.step if self.step is not None else self.steps or self.heartbeats or None

    @property
    def position(self) -> tuple[int, int, int]:
        return self.collectives + self.replays, self.steps, self.heartbeats


def _tag(class_name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", class_name).lower()


class Message(Struct, kw_only=True, tag=_tag):
    at: float
    #: The size of the sender's spool file. The messages in it come before this one.
    spooled: int = 0


class Nested(Struct, frozen=True, array_like=True):
    """A process's place in a torchrun that runs inside its unit."""

    launch: str
    attempt: int
    rank: int


class Hello(Message):
    program: bool
    #: Whether it answers requests for stacks. False if it has no probe, and has only called our functions.
    answers: bool = True
    #: On a new connection, after the script has closed the last one.
    again: bool = False
    nested: Nested | None = None


class Fact(str, enum.Enum):
    """Something that has become true of a process."""

    #: It has called `rankwarden.ready()`.
    READY = "ready"
    #: The probe's thread runs, and takes orders.
    LISTENING = "listening"
    #: It has imported an ML framework.
    FRAMEWORK = "framework"
    JOINED_GROUP = "joined_group"
    #: It is shutting its RPC agent down.
    WINDING_DOWN = "winding_down"
    FORKED_WITH_GRPC = "forked_with_grpc"
    #: The script has its own handler for the signal that asks for stacks.
    OWNS_STACK_SIGNAL = "owns_stack_signal"
    #: This DataLoader worker no longer ignores SIGTERM.
    UNSHIELDED = "unshielded"
    #: It has called `should_stop()`.
    COOPERATING = "cooperating"
    #: It has called `should_stop()`, and has then had SIGTERM.
    ASKED_TO_STOP = "asked_to_stop"
    CHECKPOINTING = "checkpointing"
    CHECKPOINT_OVER = "checkpoint_over"
    # SIGTERM to a script with no handler: it has arrived; it waits for a save; it has become SystemExit.
    SIGTERM_PENDING = "sigterm_pending"
    HOLDING_SIGTERM = "holding_sigterm"
    UNWINDING = "unwinding"
    # These two come as messages of their own, and not as a Notice.
    EXITING = "exiting"
    FINALIZING = "finalizing"


class Notice(Message):
    what: Fact


class Raised(Message):
    message: str
    traceback: str
    uncaught: bool


class Handled(Message):
    """It was handling this exception when it exited, or began to destroy its process groups."""

    message: str
    traceback: str


class StuckIn(Message):
    """It makes no progress while it handles this exception. Without a message: it no longer does."""

    message: str = ""
    traceback: str = ""


class ThreadDied(Message):
    name: str
    message: str
    traceback: str


class Exiting(Message):
    code: int | None


class Finalizing(Message):
    code: int | None


class Progress(Message):
    counts: Counts


class LeftGroup(Message):
    collectives: int


class Worker(Message):
    index: int | None


class Segment(Message):
    name: str
    #: None if the process has unregistered the segment, and so will not remove it.
    inode: int | None


class WorkerWanted(Message):
    """It comes with two sockets; see `inside/pool/process.py`."""

    python: str


class Healed(Message):
    """A pool has replaced a DataLoader worker that died."""

    index: int
    pid: int
    how: str


class Watched(Message):
    """It comes with a file for the template: a report of the process's imports."""


class Mismatch(Message):
    """A preloaded library might have loaded differently in a cold process."""

    what: str
    library: str
    #: False if the sender is exiting so that the attempt can start again.
    goes_on: bool


class Holding(Message):
    """It has called `should_stop` this often, and waits to be told at which call to stop."""

    calls: int


class Stacks(Message):
    threads: tuple[Thread, ...]
    owing_workers: tuple[int, ...] = ()
    left_group: bool = False
    handling: Handling | None = None
    line_names: tuple[str, ...] = ()
    unfinished: tuple[Unfinished, ...] | None = None
    latest_peer: int | None = None
    native_for: float = 0.0


class StateWanted(Message):
    """It has called `keep_state`. This and the next come with a socket for the answer."""


class StateRoomWanted(Message):
    #: Of one slot.
    size: int


class StateChanged(Message):
    """Its row in the table has changed. Sent only in a job on several nodes."""


class StateResumed(Message):
    pass


class StateRefused(Message):
    """With a reason it is this rank's objection, and without one the group's decision."""

    superseded: bool
    reason: str = ""


class StateOff(Message):
    """It cannot keep its state."""

    reason: str


#: Each comes with sockets, on which its sender waits for the answer.
Request = WorkerWanted | StateWanted | StateRoomWanted
StateMessage = StateWanted | StateRoomWanted | StateChanged | StateResumed | StateRefused | StateOff

decode = msgspec.json.Decoder(functools.reduce(operator.or_, Message.__subclasses__())).decode
