"""When one process that should be exiting, and is not, may be killed. The runtime only reports what it sees."""

from collections.abc import Iterable

from msgspec import Struct

from ...inside.saves import is_save
from ..records.events import KillReason
from ..records.stacks import Snapshot

#: After SIGTERM, for a script with no handler to return from native code. Without the probe it would die at once.
UNWIND_TIMEOUT = 3.0
#: The same for a server that never returns from native code.
SERVER_UNWIND_TIMEOUT = 0.3
#: The share of the grace for which the probe may hold SIGTERM back between two saves. The rest is for unwinding.
HOLD_SHARE = 0.8


class SaveCandidate(Struct, frozen=True, kw_only=True):
    """A process that may be writing a checkpoint."""

    snapshot: Snapshot | None
    #: Its probe has reported a save.
    said_so: bool
    in_collective: bool


def may_kill(reason: KillReason, is_being_stopped: bool) -> bool:
    """A unit that we are stopping has its whole grace, even if a SIGTERM from elsewhere came first."""
    return not (reason is KillReason.OUTSIDE_STOP_OVERDUE and is_being_stopped)


def could_tear_a_checkpoint(candidates: Iterable[SaveCandidate], a_rank_has_exited: bool) -> bool:
    """Whether one of them is in a save that can still finish, and so may need the process that we would kill."""
    for each in candidates:
        threads = each.snapshot.threads if each.snapshot else ()
        in_main, *in_others = [any(is_save(f.file, f.function) for f in thread.frames) for thread in threads] or [False]
        # A collective cannot finish once a rank has exited, so neither can a save that waits in one.
        cannot_finish = a_rank_has_exited and each.in_collective
        if any(in_others) or ((in_main or each.said_so) and not cannot_finish):
            return True
    return False
