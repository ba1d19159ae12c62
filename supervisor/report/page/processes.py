"""The processes that the page draws. A job may have had a million, so most attempts may be drawn as a whole."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from ..timeline import Attempt, Life

_MOST_PROCESSES = 12_000


def drawn_processes(lives: Sequence[Life], attempts: Sequence[Attempt]) -> dict[str, Any]:
    """All processes of the first and the latest attempts. Of those in `outlined`, only culprits and sinks."""
    counts = Counter(life.attempt for life in lives)
    numbers = sorted(counts)
    room, outlined = _MOST_PROCESSES, set()
    for place, number in enumerate(numbers[:1] + numbers[:0:-1]):
        room -= counts[number]
        if room < 0 and place > 1:
            outlined.add(number)
    culprits = {(each.number, each.culprit["role"], each.culprit["pid"]) for each in attempts if each.culprit}
    shown = (
        life
        for life in lives
        if life.attempt not in outlined or life.kind == "sink" or (life.attempt, life.role, life.pid) in culprits
    )
    return {
        "columns": Life.__struct_fields__,
        "processes": [msgspec.structs.astuple(life) for life in shown],
        "outlined": sorted(outlined),
    }
