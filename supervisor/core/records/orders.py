"""What a node tells the leader, and what it is told. Each message holds the whole state, not a change.

A job on one node uses Stop, Failure and RestartDecision too.
"""

import enum

from msgspec import Struct, field

from .identity import UnitId
from .outcome import Culprit, Ending, Verdict


class Halt(str, enum.Enum):
    """Why a round is over."""

    FAILURE = "failure"
    #: A planned change of members, or a restart on request.
    CHANGE = "change"
    STOP = "stop"
    COMPLETION = "completion"


class Stop(Struct, frozen=True):
    signal: int
    by_command: bool = False
    preempted: bool = False


class Failure(Struct):
    """The first failure that a node noticed in an attempt."""

    #: None if it was on another node.
    suspect: UnitId | None
    at: float
    timed_out: bool = False
    #: Its exit code is that of a stop signal, so that signal may be about to reach us too.
    may_be_a_stop: bool = field(default=False, name="echoes_a_stop")
    #: No restart may follow, for this reason.
    final: str | None = None
    examined: bool = False
    #: Its cause is known, so the group can be stopped without collecting more.
    explained: bool = False


class RestartDecision(Struct, frozen=True, kw_only=True):
    """What follows from a failed attempt."""

    attempt: int
    verdict: Verdict
    #: The attempt is run again under the same number, and uses no restart.
    excused: bool = False
    refusal: str | None = None
    #: Set if a restart is used: which, from 1, and the wait before it.
    restart: int | None = None
    delay: float = 0.0


class Position(Struct, frozen=True, kw_only=True):
    """How far a node has got. It is what the node reports to the leader."""

    #: A round is one start of the group. Unlike attempts, rounds are never run twice. 0 before the first.
    round: int = 0
    #: How many stages are ready; -1 until the attempt has been opened.
    ready: int = -1
    ranks_done: bool = False
    a_rank_completed: bool = False
    progressed: bool = False
    failure: Failure | None = None
    #: A failure of the node itself, and not of one of its processes.
    node_fault: Culprit | None = field(default=None, name="mishap")
    halted: bool = False
    #: The stages from this one on have no process left.
    gone_from: int = 0
    #: The group is down here, and the node can begin another round.
    idle: bool = True
    stuck: bool = False
    stop: Stop | None = None
    wants_restart: bool = False
    finished: bool = False


class Orders(Struct, frozen=True, kw_only=True):
    """What the leader's board means for one node."""

    round: int = 0
    attempt: int = 0
    #: This node's processes in the round, by role; None for a spare.
    counts: dict[str, int] | None = None
    #: The stages before this one may start.
    may_start: int = 0
    halt: Halt | None = None
    #: After a failure: all nodes have collected what they need, so the group may be stopped.
    examined: bool = False
    #: The stages from this one on may stop.
    may_stop: int = 0
    stop: Stop | None = None
    #: This node has asked to stop, or is unfit, and the job goes on without it.
    dismissed: bool = False
    decision: RestartDecision | None = None
    decided_round: int = 0
    ending: Ending | None = None
