"""One rank's recent counts, from which come its step rate and its track."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ...inside.listener import TICK
from ..records.collectives import GroupCount
from ..records.health import GroupTrack, Track
from ..records.probe_messages import Counts

#: The longest run of ticks that is compared at once.
MOST_TICKS = 40
_MOST_GROUPS = 8
#: A report that comes this share of a tick early is still of that tick, since a node's offset is an estimate.
_EARLY = 0.1
#: A step may end while a collective is unfinished, but two show that the rank does not wait for it.
_STEPS_TO_GO_ON = 2


class _Report(Struct, frozen=True):
    at: float
    done: int
    #: For each group: the collectives begun, and `done` when the last of them began.
    begun: tuple[int, ...]
    done_then: tuple[int, ...]


class _Mark(Struct, frozen=True):
    at: float
    steps: int


class History:
    def __init__(self) -> None:
        self._counts = Counts()
        self._reports: deque[_Report] = deque(maxlen=MOST_TICKS + 8)
        #: Unlike the script's step, this neither jumps at a resume nor goes back.
        self._steps = 0
        #: The latest step, and the latest that the rate was last worked out from.
        self._mark: _Mark | None = None
        self._rated: _Mark | None = None
        self._rate: float | None = None

    def add(self, at: float, counts: Counts) -> None:
        before, self._counts = self._counts, counts
        if counts.position != before.position or before.script_step is not None:
            self._count_steps(at, before, counts)
        if [each.key for each in counts.groups] != [each.key for each in before.groups]:
            self._reports.clear()
        done, begun = self._steps or counts.collectives, tuple(each.begun for each in counts.groups)
        done_then = (done,) * len(begun)
        if self._reports:
            last = self._reports[-1]
            kept = zip(begun, last.begun, last.done_then, strict=True)
            done_then = tuple(then if now == earlier else done for now, earlier, then in kept)
        self._reports.append(_Report(at, done, begun, done_then))

    def _count_steps(self, at: float, before: Counts, after: Counts) -> None:
        old, new = before.script_step, after.script_step
        if new is None or new == old:
            return
        same_numbering = (before.start_step, before.step is None) == (after.start_step, after.step is None)
        if old is not None and new > old and same_numbering:
            self._steps += new - old
        else:
            self._steps, self._mark = self._steps + 1, None
        # The step that a script resumes at is known long before it makes the next.
        if after.step is None or after.step != after.start_step:
            mark = _Mark(at, self._steps)
            self._rated, self._mark = self._rated if self._mark else mark, mark

    def take_rate(self, now: float) -> float | None:
        """Steps a second since the last call. Between two slow steps it is the last rate, until one is overdue."""
        mark, rated = self._mark, self._rated
        if mark and rated and mark.at > rated.at:
            self._rate, self._rated = (mark.steps - rated.steps) / (mark.at - rated.at), mark
        elif mark and self._rate and now - mark.at > max(2 / self._rate, 2 * TICK):
            self._rate = 0.0
        return self._rate

    def track(self, role: str, rank: int, ticks: range, offset: float) -> Track | None:
        """`ticks` are of a clock that is `offset` behind this node's. None unless all of them are known."""
        timed = [(math.floor((each.at - offset) / TICK + _EARLY), each) for each in self._reports]
        if not timed or not ticks or timed[0][0] > ticks[0]:
            return None
        by_tick = {max(tick, ticks[0]): each for tick, each in timed}
        # A probe reports only when a count has changed.
        reports = [by_tick[ticks[0]]]
        for tick in ticks[1:]:
            reports.append(by_tick.get(tick, reports[-1]))
        delays = [abs(each.at - offset - tick * TICK) for tick, each in timed if tick in ticks]
        groups = self._counts.groups
        with_transfers = [each for each in groups if each.has_transfers]
        compared = [index for index, each in enumerate(groups) if not each.has_transfers and each.size > 1]
        compared = sorted(compared, key=lambda index: -groups[index].begun)[:_MOST_GROUPS]
        return Track(
            role,
            rank,
            _as_increases([each.done for each in reports]),
            [_group_track(groups[index], index, reports, with_transfers) for index in compared],
            [_key(each) for each in with_transfers[:_MOST_GROUPS]],
            round(sum(delays) / len(delays), 4) if delays else 0.0,
        )


def _group_track(group: GroupCount, index: int, reports: Sequence[_Report], pipes: Iterable[GroupCount]) -> GroupTrack:
    gone_on = (abs(each.done - each.done_then[index]) >= _STEPS_TO_GO_ON for each in reports)
    return GroupTrack(
        _key(group),
        group.size,
        _as_increases([each.begun[index] for each in reports]),
        sum(1 << tick for tick, has in enumerate(gone_on) if has),
        any(_share_several(group, each) for each in pipes),
    )


def _key(group: GroupCount) -> str:
    """In one world, groups of one name have no member in common."""
    return f"{group.name}/{group.ranges[0][0] if group.ranges else ''}/{group.size}"


def _share_several(one: GroupCount, other: GroupCount) -> bool:
    small, large = sorted((one, other), key=lambda each: each.size)
    ranges = [range(*each) for each in large.ranges]
    shared = (rank for rank in small.members if any(rank in each for each in ranges))
    return len(list(itertools.islice(shared, 2))) == 2


def _as_increases(counts: Sequence[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise([0, *counts])]
