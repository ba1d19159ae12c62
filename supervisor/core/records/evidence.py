"""What is known about one launched process after a failure."""

import enum
import math

from msgspec import Struct, field
from msgspec.structs import replace

from .collectives import Tally as Tally
from .collectives import Unfinished
from .identity import UnitId
from .stacks import Handling, Snapshot


class Raised(Struct, frozen=True):
    message: str
    traceback: str
    #: Infinite where we have only its text, and not the moment.
    at: float = math.inf
    #: False for one that the script was still handling when we stopped it.
    uncaught: bool = True


class CannotStart(Struct, frozen=True):
    message: str
    exit_code: int


class Complaint(enum.Enum):
    """An error that may only be the result of another process's failure."""

    #: Some connection broke. It may or may not have led to a process of the job.
    CONNECTION = enum.auto()
    #: The framework says that a peer has gone away.
    PEER_GONE = enum.auto()
    #: The framework says that it timed out waiting for a peer.
    PEER_LATE = enum.auto()


class Place(str, enum.Enum):
    """Where a rank's main thread is. `core/diagnosis/places.py` tells from its stack."""

    #: In the framework's function for a collective, for a send or receive, or for making or destroying groups.
    COLLECTIVE = "collective"
    TRANSFER = "transfer"
    JOINING = "joining"
    LEAVING = "leaving"
    #: In a native `wait`, as for the result of an asynchronous collective.
    WORK = "work"
    #: In a call that may wait for the GPU.
    DEVICE = "device"
    #: Asleep, holding the GIL, or waiting for a lock, a queue or a socket.
    ELSEWHERE = "elsewhere"
    UNCLEAR = "unclear"


_WAITING_PLACES = (Place.COLLECTIVE, Place.TRANSFER, Place.JOINING, Place.WORK)
#: A loop can be in a call to the GPU at every sample. One call that lasts this long is taken to be blocked.
BLOCKED_AFTER = 0.75


class DeadThread(Struct, frozen=True):
    name: str
    message: str
    traceback: str


class RankState(Struct, frozen=True, kw_only=True):
    """One rank of a group that makes no progress, or that is being stopped."""

    unit: UnitId
    rank: int = 0
    #: Its Python processes, the one that does the training first.
    snapshots: tuple[Snapshot, ...] = ()
    #: By the framework's reading of its stack: it is in a collective; it is in one that never ends once a peer dies.
    in_collective: bool = False
    waits_in_vain: bool = False
    place: Place = Place.UNCLEAR
    #: For how long its main thread is known to have run no Python.
    native_for: float = 0.0
    may_be_saving: bool = False
    has_exited: bool = False
    #: In all its groups.
    collectives: int = 0
    steps: int = 0
    replays_graphs: bool = False
    tally: Tally = Tally()
    #: None where torch keeps no record of them, or the rank has not answered.
    unfinished: tuple[Unfinished, ...] | None = None
    #: The global rank at the other end of its latest send or receive.
    latest_peer: int | None = None
    handling: Handling | None = None
    #: The last of its threads to end with an exception.
    dead_thread: DeadThread | None = None

    @property
    def is_gone(self) -> bool:
        """It begins no more collectives in the group that it was in."""
        return self.has_exited or (self.tally.left_after is not None and self.tally.joining is None)

    @property
    def is_waiting(self) -> bool:
        """It has an unfinished collective, or its stack shows a wait that no count covers."""
        # A CUDA graph's collectives are counted only when it is captured.
        in_graph = self.replays_graphs and self.place is Place.DEVICE
        return not self.is_gone and bool(self.unfinished or in_graph or self._stack_shows_a_wait)

    @property
    def is_blocked(self) -> bool:
        """It is waiting, and its main thread is seen to be held by that."""
        is_held = self.in_collective or (self.place is Place.DEVICE and self.native_for >= BLOCKED_AFTER)
        return not (self.is_gone or self.may_be_saving) and (
            self._stack_shows_a_wait or bool(self.unfinished and is_held)
        )

    @property
    def transfer_peers(self) -> list[int]:
        """The global ranks at the other ends of the sends and receives that it is known to wait in."""
        blocking = [self.latest_peer] if self.place is Place.TRANSFER else []
        return [peer for peer in (*(each.peer for each in self.unfinished or ()), *blocking) if peer is not None]

    @property
    def is_starved(self) -> bool:
        """One of its threads has died, and the main one sleeps or waits for a lock or a queue."""
        return self.dead_thread is not None and self.place is Place.ELSEWHERE

    @property
    def _stack_shows_a_wait(self) -> bool:
        return self.place in _WAITING_PLACES or (self.in_collective and self.unfinished is None)

    def before_joining(self) -> "RankState":
        """Without its counts from an earlier default group."""
        return replace(self, tally=Tally(self.tally.groups_joined))


class Evidence(Struct, frozen=True, kw_only=True):
    """All times are on one monotonic clock, and infinite for what has not happened."""

    unit: UnitId
    rank: int
    node: int = 0
    host: str = ""
    pid: int | None = None
    is_rank: bool = True
    #: The exit code, or minus the signal that ended it or the program under its shell.
    status: int | None = None
    exited_at: float = math.inf
    #: When its script ended, or it left the framework's group, or a signal from elsewhere reached it.
    leaving_at: float = math.inf
    #: When we first signalled it. A failure after that may be caused by the signal.
    signalled_at: float = math.inf
    #: The signal that ended it was ours.
    ended_by_us: bool = False
    cannot_start: CannotStart | None = None
    raised: Raised | None = None
    complaint: Complaint | None = None
    #: An error of its own device, from its output.
    device_fault: str | None = None
    #: A watchdog has ended it without saying why.
    by_watchdog: bool = False
    #: An exception of its own that it was handling when it left the group, exited 0 or lost a peer.
    handled: Raised | None = None
    crash_stack: str | None = None
    out_of_memory: bool = False
    #: Says which of its DataLoader workers died, and how.
    lost_worker: str | None = None
    stuck_exiting: bool = False
    left_group: bool = False
    tally: Tally = Tally()
    #: Its stacks and counts before we signalled it, if we took them.
    rank_state: RankState | None = field(default=None, name="standing")
    was_ready: bool = True
    #: What its readiness check found last.
    obstacle: str | None = None
    last_lines: tuple[str, ...] = ()

    def shifted(self, seconds: float) -> "Evidence":
        """With its times moved to another node's clock."""
        return replace(
            self,
            exited_at=self.exited_at + seconds,
            leaving_at=self.leaving_at + seconds,
            signalled_at=self.signalled_at + seconds,
            raised=self.raised and replace(self.raised, at=self.raised.at + seconds),
        )

    @property
    def failed_at(self) -> float:
        return min(self.raised.at if self.raised else math.inf, self.leaving_at, self.exited_at)

    @property
    def failed_by_itself(self) -> bool:
        if self.raised and self.raised.uncaught and self.raised.at < self.signalled_at:
            return True
        gave_up = self.status not in (0, None) or (self.status == 0 and not (self.was_ready or self.is_rank))
        return gave_up and not self.ended_by_us and self.failed_at < self.signalled_at

    @property
    def left_cleanly(self) -> bool:
        clean = self.status == 0 or self.left_group or self.ended_by_us
        return clean and self.raised is None and self.failed_at < self.signalled_at
