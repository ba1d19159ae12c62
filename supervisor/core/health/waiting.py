"""Who waited for whom, from the ranks' counts at the same ticks.

A rank that waits has begun a collective, and the one that it waits for has not.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from msgspec import Struct

from ...inside.listener import TICK
from ..records.health import GroupTrack, Track

#: Seconds that a rank must lead or lag by, beyond the known errors in timing.
_LEAST_LAG = 0.002


class Waits(Struct):
    """One rank's, as sets of places in the run of ticks."""

    waiting: set[int] = set()
    #: Half of a group or more waited for it, and it was not itself waiting in another.
    awaited: set[int] = set()


def median_high(values: Iterable[float]) -> float:
    """As in `statistics`, whose import would slow every launch."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def waits_of(tracks: Sequence[Track], clock_error: float) -> dict[int, Waits]:
    """By place in `tracks`. A rank that shares no comparable group with another is left out."""
    not_comparable = {key for track in tracks for key in track.with_transfers}
    groups: dict[str, dict[int, GroupTrack]] = defaultdict(dict)
    for place, track in enumerate(tracks):
        for group in track.groups:
            if group.key not in not_comparable:
                groups[group.key][place] = group
    found: dict[int, Waits] = defaultdict(Waits)
    held_up: dict[int, set[int]] = defaultdict(set)
    for members in groups.values():
        # More members than it has means separate worlds, such as those of two torchruns inside the job.
        if not 1 < len(members) <= min(each.size for each in members.values()):
            continue
        # A rank whose counts are read late seems to be ahead.
        margin = _LEAST_LAG + clock_error + median_high(tracks[place].delay for place in members)
        may_blame = not any(each.spans_stages for each in members.values())
        for place, waits in _in_group(members, margin).items():
            found[place].waiting |= waits.waiting
            found[place].awaited |= waits.awaited if may_blame else set()
            held_up[place] |= waits.waiting - waits.awaited
    for place, waits in found.items():
        waits.awaited -= held_up[place]
    return dict(found)


def _in_group(members: dict[int, GroupTrack], margin: float) -> dict[int, Waits]:
    counts = {place: list(accumulate(each.begun)) for place, each in members.items()}
    by_tick = list(zip(*counts.values(), strict=True))
    lowest = [min(each) for each in by_tick]
    # What half of the members have begun and are still waiting in.
    middle = [
        median_high(
            low if group.gone_on >> tick & 1 else count for count, group in zip(each, members.values(), strict=True)
        )
        for tick, (low, each) in enumerate(zip(lowest, by_tick, strict=True))
    ]
    # Clocks that differ by `margin` make counts differ by this much, summed over the ticks.
    noise = margin / TICK * (lowest[-1] - lowest[0])
    found = {}
    for place, own in counts.items():
        gone_on = members[place].gone_on
        ahead = {tick: gap for tick, count in enumerate(own) if (gap := count - lowest[tick]) and ~gone_on >> tick & 1}
        behind = {tick: gap for tick, count in enumerate(own) if (gap := middle[tick] - count) > 0}
        found[place] = Waits(*(set(gaps) if sum(gaps.values()) > noise else set() for gaps in (ahead, behind)))
    return found
