"""How a process of the job is named."""

from typing import NamedTuple


class UnitId(NamedTuple):
    """A unit is one launched process together with everything that it starts."""

    role: str
    position: int
