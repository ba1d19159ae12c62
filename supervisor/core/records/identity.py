"""How a process of the job is named."""

from typing import NamedTuple


class UnitId(NamedTuple):
    """A unit is one launched process together with everything that it starts."""

    role: str
    position: int


class ProcessId(NamedTuple):
    """One process in a unit."""

    unit: UnitId
    pid: int
    #: Set if the unit is a launcher such as mpirun, and the process is one of its ranks.
    inner_rank: int | None = None
