"""Every change of state that a job can make. `Lifecycle` changes state only through this table.

A trigger with no row for the current state leaves the state as it is. A group that has started always
passes through CLEARING before the sinks go in CLOSING, which keeps the stop order. On one node, the node
takes all decisions. On several, the leader decides when the ranks are done, whom to blame and whether to
restart. Each unit also has a phase of its own; see `units.py`.

The diagram in `docs/architecture.md` is tested against the table.
"""

import enum
from collections.abc import Iterable


class State(enum.Enum):
    NEW = enum.auto()
    OPENING = enum.auto()  # choosing ports, and running the preflight
    STARTING = enum.auto()  # starting one stage at a time
    RUNNING = enum.auto()
    CLEARING = enum.auto()  # stopping the group, last stage first
    JUDGING = enum.auto()  # finding the culprit
    WAITING = enum.auto()  # no attempt is under way; only sinks run, and can fail
    CLOSING = enum.auto()  # stopping the sinks
    FINISHED = enum.auto()


class Trigger(enum.Enum):
    # Fired by an event
    BEGIN = "begin"
    ATTEMPT_OPENED = "attempt opened"
    UNIT_FAILED = "a unit fails"
    RESTART_REQUESTED = "restart requested"
    NODE_FAILED = "node unfit or cut off"
    ROUND_ENDED = "leader ends the round"
    END_DECIDED = "job has to end"
    JUDGED = "judged"
    # Fired as soon as a condition holds.
    ALL_READY = "all ready"
    RANKS_DONE = "ranks done"
    GONE_AFTER_FAILURE = "group gone, after a failure"
    GONE_WITHOUT_FAILURE = "group gone, no failure"
    GROUP_GONE = "group gone"
    MAY_CLOSE = "ending, and sinks may stop"
    STUCK_IN_KERNEL = "a process is stuck"
    BACKOFF_OVER = "any back-off is over"
    ROUND_BEGUN = "leader begins a round"
    SINKS_GONE = "sinks gone"


class Nodes(enum.Enum):
    ONE = "one node"
    SEVERAL = "several nodes"
    ANY = "any"


S, T = State, Trigger
#: An attempt is under way, and nothing has halted it.
ACTIVE = (S.OPENING, S.STARTING, S.RUNNING)

# Where the conditions of two rows hold, the earlier row is taken.
# fmt: off
TRANSITIONS: tuple[tuple[tuple[State, ...], Trigger, State, Nodes], ...] = (
    # from                    trigger                 to          for jobs on
    ((S.NEW,),                T.BEGIN,                S.OPENING,  Nodes.ONE),
    ((S.NEW,),                T.BEGIN,                S.WAITING,  Nodes.SEVERAL),
    ((S.OPENING,),            T.ATTEMPT_OPENED,       S.STARTING, Nodes.ANY),
    ((S.STARTING,),           T.ALL_READY,            S.RUNNING,  Nodes.ANY),

    ((S.RUNNING,),            T.RANKS_DONE,           S.CLEARING, Nodes.ONE),
    ((*ACTIVE, S.WAITING),    T.UNIT_FAILED,          S.CLEARING, Nodes.ANY),
    ((S.STARTING, S.RUNNING), T.RESTART_REQUESTED,    S.CLEARING, Nodes.ONE),
    (ACTIVE,                  T.NODE_FAILED,          S.CLEARING, Nodes.SEVERAL),
    (ACTIVE,                  T.ROUND_ENDED,          S.CLEARING, Nodes.SEVERAL),
    ((S.NEW, *ACTIVE),        T.END_DECIDED,          S.CLEARING, Nodes.ANY),

    ((S.CLEARING,),           T.GONE_AFTER_FAILURE,   S.JUDGING,  Nodes.ONE),
    ((S.CLEARING,),           T.GONE_WITHOUT_FAILURE, S.WAITING,  Nodes.ONE),
    ((S.CLEARING,),           T.GROUP_GONE,           S.WAITING,  Nodes.SEVERAL),
    ((S.JUDGING,),            T.JUDGED,               S.WAITING,  Nodes.ONE),

    ((S.WAITING,),            T.MAY_CLOSE,            S.CLOSING,  Nodes.ANY),
    ((S.WAITING,),            T.STUCK_IN_KERNEL,      S.CLOSING,  Nodes.ONE),
    ((S.WAITING,),            T.BACKOFF_OVER,         S.OPENING,  Nodes.ONE),
    ((S.WAITING,),            T.ROUND_BEGUN,          S.OPENING,  Nodes.SEVERAL),
    ((S.CLOSING,),            T.SINKS_GONE,           S.FINISHED, Nodes.ANY),
)
# fmt: on


class StateMachine:
    def __init__(self, nodes: Nodes) -> None:
        self._state = State.NEW
        self._targets: dict[State, dict[Trigger, State]] = {state: {} for state in State}
        for sources, trigger, target, applies_to in TRANSITIONS:
            for source in sources if applies_to in (nodes, Nodes.ANY) else ():
                self._targets[source][trigger] = target

    @property
    def state(self) -> State:
        return self._state

    @property
    def triggers(self) -> Iterable[Trigger]:
        """Those that have a row for the current state, in the table's order."""
        return self._targets[self._state].keys()

    def fire(self, trigger: Trigger) -> bool:
        """Returns whether the trigger has a row for the current state."""
        target = self._targets[self._state].get(trigger)
        self._state = target or self._state
        return target is not None
