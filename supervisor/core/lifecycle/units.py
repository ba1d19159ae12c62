"""The units that exist now, each with its phase and its one deadline."""

import enum
import heapq
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ...plan.model import Role
from ..records.identity import UnitId


class Phase(enum.Enum):
    """What a unit is doing. `Stages.on_deadline` acts on the deadlines."""

    STARTING = enum.auto()  # until it is ready; at its deadline it has failed
    RUNNING = enum.auto()  # or it has exited, and what it left running waits for its stage to stop
    LINGERING = enum.auto()  # the job has completed; at its deadline, what it left running is signalled
    STOPPING = enum.auto()  # it has had its stop signal; at its deadline it is killed
    KILLED = enum.auto()  # at its deadline it is given up as stuck in the kernel
    BACKING_OFF = enum.auto()  # it has no processes; at its deadline it is started again


class Unit(Struct):
    id: UnitId
    role: Role
    started_at: float
    phase: Phase = Phase.STARTING
    deadline: float | None = None
    exited: bool = False
    was_ready: bool = False
    winding_down: bool = False
    #: It failed under `restart-self`, and comes back once it is empty.
    will_restart: bool = False
    #: `will_restart` was set before its exit code was known, and a fatal code can still undo that.
    awaits_exit_code: bool = False
    restarts: int = 0


class Units:
    """Indexed by role and by deadline, so that no event costs more with more processes."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self._by_role: dict[str, dict[int, Unit]] = {role.name: {} for role in roles}
        self._deadlines: list[tuple[float, UnitId]] = []

    def add(self, unit: Unit) -> None:
        self._by_role[unit.id.role][unit.id.position] = unit

    def remove(self, unit: Unit) -> None:
        del self._by_role[unit.id.role][unit.id.position]

    def get(self, unit_id: UnitId) -> Unit | None:
        return self._by_role[unit_id.role].get(unit_id.position)

    def of(self, roles: Sequence[Role]) -> list[Unit]:
        return [unit for role in roles for unit in self._by_role[role.name].values()]

    def any_of(self, roles: Sequence[Role]) -> bool:
        return any(self._by_role[role.name] for role in roles)

    def move(self, unit: Unit, phase: Phase, deadline: float | None = None) -> None:
        unit.phase, unit.deadline = phase, deadline
        if deadline is not None:
            heapq.heappush(self._deadlines, (deadline, unit.id))

    def next_deadline(self) -> float | None:
        # A deadline that has been replaced stays in the heap until it comes to the top.
        while self._deadlines:
            deadline, unit_id = self._deadlines[0]
            if (unit := self.get(unit_id)) and unit.deadline == deadline:
                return deadline
            heapq.heappop(self._deadlines)
        return None

    def overdue(self, now: float) -> Iterator[Unit]:
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            _, unit_id = heapq.heappop(self._deadlines)
            if unit := self.get(unit_id):
                unit.deadline = None
                yield unit
