"""Which ranks hold the others up at most of their steps.

Each step counts once however long it takes, so a rank that saves or evaluates now and then is no straggler.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..records.health import Track
from .waiting import Waits, median_high

Key = tuple[str, int]

#: The share of a step that a rank must cost the others, and the share below which it has caught up.
_FOUND_AT, _RECOVERED_AT = 0.3, 0.1
#: How many times the usual rank's share that must be, and by how many standard deviations it must exceed it.
_TIMES_THE_USUAL, _DEVIATIONS = 4, 4.5
#: About how many looks at a rank are remembered for finding it, and for seeing that it has caught up.
_LONG_MEMORY, _SHORT_MEMORY = 240, 16
#: Seconds from a recovery until the rank can be found again. They double each time.
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 3600.0


class Finding(Struct, frozen=True):
    #: About what share of a usual step it is late by.
    share: float
    #: The others wait for it in collectives. Otherwise it only makes fewer steps.
    is_awaited: bool


class _Lateness:
    """One rank's. A look is one tick, or all the ticks that fall within one step."""

    def __init__(self) -> None:
        self.recent = 0.0
        self.late_looks = self._late_steps = self._steps = 0.0
        #: The look that is still open: the steps since the one before, its ticks, and their lateness.
        self._advance, self._ticks, self._late = 1, 0, 0.0

    @property
    def share(self) -> float:
        return self._late_steps / self._steps if self._steps else 0.0

    def add_tick(self, advance: int, late: float) -> None:
        if advance and self._ticks:
            self._close_look()
            self._advance, self._ticks, self._late = advance, 0, 0.0
        self._ticks += 1
        self._late += late

    def _close_look(self) -> None:
        late, kept = max(-1.0, self._late / self._ticks), 1 - 1 / _LONG_MEMORY
        # A single tick is a fair sample of the steps before it. A long step stands only for itself.
        steps = max(1, self._advance) if self._ticks == 1 else 1
        self.late_looks = kept * self.late_looks + late
        self._late_steps, self._steps = kept * self._late_steps + steps * late, kept * self._steps + steps
        self.recent += (late - self.recent) / _SHORT_MEMORY


class StragglerFinder:
    """For one attempt."""

    def __init__(self) -> None:
        self.found: dict[Key, Finding] = {}
        self._ranks: dict[Key, _Lateness] = defaultdict(_Lateness)
        #: By role: the usual rank's steps, and the ticks that they took.
        self._paces: dict[str, tuple[float, float]] = {}
        #: By rank: until when it is not reported again, and the length of that pause.
        self._pauses: dict[Key, tuple[float, float]] = {}

    def take(self, now: float, tracks: Sequence[Track], waits: Mapping[int, Waits]) -> None:
        """The first tick of the tracks is only where the count begins."""
        alone: dict[str, list[Track]] = defaultdict(list)
        for place, track in enumerate(tracks):
            if place in waits:
                lateness, awaited = self._ranks[track.role, track.rank], waits[place].awaited
                for tick, advance in enumerate(track.done[1:], 1):
                    lateness.add_tick(advance, tick in awaited)
            elif not (track.groups or track.with_transfers) and track.done[0]:
                alone[track.role].append(track)
        self._judge(now, [tracks[place] for place in waits], is_awaited=True)
        for role, ranks in alone.items():
            self._compare_paces(role, ranks)
            self._judge(now, ranks, is_awaited=False)

    def _compare_paces(self, role: str, tracks: Sequence[Track]) -> None:
        """For ranks that show no collectives."""
        new_ticks = len(tracks[0].done) - 1
        kept, (steps, ticks) = (1 - 1 / _LONG_MEMORY) ** new_ticks, self._paces.get(role, (0.0, 0.0))
        steps, ticks = kept * steps + median_high(sum(each.done[1:]) for each in tracks), kept * ticks + new_ticks
        self._paces[role] = steps, ticks
        for track in tracks if steps > 0.5 else ():
            for advance in track.done[1:]:
                self._ranks[role, track.rank].add_tick(advance, 1 - advance * ticks / steps)

    def _judge(self, now: float, tracks: Sequence[Track], is_awaited: bool) -> None:
        if len(tracks) < 2:
            return
        ranks = {(each.role, each.rank): self._ranks[each.role, each.rank] for each in tracks}
        # The lower median, since half of the ranks may be on one slow node.
        usual = max(0.0, sorted(each.late_looks for each in ranks.values())[(len(ranks) - 1) // 2])
        for key, rank in ranks.items():
            paused_until, pause = self._pauses.get(key, (0.0, _FIRST_PAUSE / 2))
            if key in self.found and rank.recent < _RECOVERED_AT:
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._pauses[key] = now + pause, pause
                del self.found[key], self._ranks[key]
            elif key not in self.found and now >= paused_until and _stands_out(rank, usual):
                self.found[key] = Finding(round(max(rank.share, rank.recent), 1), is_awaited)


def _stands_out(rank: _Lateness, usual: float) -> bool:
    late = rank.late_looks
    if min(rank.share, rank.recent) < _FOUND_AT or late <= _TIMES_THE_USUAL * usual:
        return False
    return late - usual >= _DEVIATIONS * math.sqrt(late + usual)
