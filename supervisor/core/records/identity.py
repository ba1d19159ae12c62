"""How a process of the job is named."""

import itertools
from collections.abc import Sequence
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


def ranges(numbers: Sequence[int]) -> str:
    """For example `0, 2-5`, from sorted numbers."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
