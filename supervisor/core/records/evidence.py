"""What is known about one launched process after a failure."""

import enum
import math
from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from .identity import UnitId
from .stacks import Snapshot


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


class Tally(Struct, frozen=True):
    """A rank's count of collectives in the default process group."""

    groups_joined: int = 0
    begun: int = 0
    #: How many it had begun when it left the group.
    left_after: int | None = None

    def missed_one_of(self, peers: Iterable["Tally"]) -> bool:
        """Whether another rank has begun a collective that this one had not begun when it left."""
        alike = (peer for peer in peers if peer.groups_joined == self.groups_joined)
        return self.left_after is not None and any(peer.begun > self.left_after for peer in alike)


class RankState(Struct, frozen=True, kw_only=True):
    """One rank of a group that makes no progress."""

    unit: UnitId
    #: Its Python processes, the one that does the training first.
    snapshots: tuple[Snapshot, ...] = ()
    in_collective: bool = False
    collectives: int = 0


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
