"""Shows a traceback or warning that several ranks print alike only once. It has no I/O and no clock.

From the first line of such a block, all output is held for a moment, and so keeps its order. A block is then shown
once, with all the ranks that printed it. Ranks that print it later get one line that refers to it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .blocks import MAY_START_A_BLOCK, Block, block_at
from .labels import Source, label_of

_HOLD = 0.2
#: While a traceback lacks its last line, the hold is lengthened in steps, up to a limit.
_HOLD_STEP, _LONGEST_HOLD = 0.05, 0.6
#: Ranks that repeat a block are collected for this long, unless there is anything else to show.
_REFERENCE_DELAY = 1.0
_MOST_HELD = 2**20
#: A block is referred to only while it may still be in sight.
_REMEMBERED_FOR, _MOST_REMEMBERED = 60.0, 256


class Lines(NamedTuple):
    label: bytes
    text: bytes
    #: What stands before the label.
    stamp: bytes = b""


@dataclass(eq=False)
class _Showing:
    """One time that a block is shown. A rank that prints it twice has it shown twice."""

    block: Block
    stamp: bytes
    ranks: list[int] = field(default_factory=list)


@dataclass
class _Seen:
    first_time: float
    #: How often each rank has printed it.
    counts: dict[int, int] = field(default_factory=dict)
    times_shown: int = 0
    shown_for: int = 0


class Folding:
    """Each call returns what is to be shown now."""

    def __init__(self) -> None:
        #: When `tick` next has something to do.
        self.due: float | None = None
        self._held: list[Lines | _Showing] = []
        self._held_size = 0
        self._held_since = 0.0
        #: The block that each process may still add to.
        self._open: dict[tuple[str, int], Block] = {}
        self._seen: dict[object, _Seen] = {}
        #: The repeats that are yet to be mentioned, each with the rank for which the block was shown.
        self._repeats: dict[object, tuple[_Showing, int]] = {}

    @property
    def awaits_a_line(self) -> bool:
        return any(block.is_cut_short for block in self._open.values())

    def add(self, lines: Lines, source: Source | None, now: float) -> list[Lines]:
        """The lines are whole. Without a source they are never folded."""
        may_start = source is not None and MAY_START_A_BLOCK.search(lines.text)
        if not self._held:
            if not may_start:
                self.due = None
                return [*self._references(), lines]
            self._held_since, self.due = now, now + _HOLD
        if source and (may_start or (source.role, source.rank) in self._open):
            self._split(lines, source)
        else:
            self._held.append(lines)
        self._held_size += len(lines.text)
        holds_a_block = self._held_size > len(lines.text) or any(isinstance(each, _Showing) for each in self._held)
        return [] if holds_a_block and self._held_size < _MOST_HELD else self._release(now)

    def tick(self, now: float) -> list[Lines]:
        if self.due is None or now < self.due:
            return []
        if self.awaits_a_line and now < self._held_since + _LONGEST_HOLD:
            self.due = now + _HOLD_STEP
            return []
        return self._release(now) if self._held else self.flush(now)

    def flush(self, now: float) -> list[Lines]:
        shown, self.due = self._release(now) + self._references(), None
        return shown

    def _split(self, whole: Lines, source: Source) -> None:
        process, lines = (source.role, source.rank), whole.text.removesuffix(b"\n").split(b"\n")
        for number, line in enumerate(lines):
            block = self._open.get(process)
            if block and block.source == source and block.take(line):
                continue
            # Its other stream does not end a traceback that lacks its last line.
            if not (block and block.source != source and block.is_cut_short):
                self._open.pop(process, None)
                if block := block_at(lines, number, source):
                    self._open[process] = block
                    self._held.append(_Showing(block, whole.stamp, [source.rank]))
                    continue
            self._held.append(whole._replace(text=line + b"\n"))

    def _release(self, now: float) -> list[Lines]:
        held, self._held, self._held_size = self._held, [], 0
        self._open.clear()
        shown: list[Lines | _Showing] = []
        firsts: dict[object, _Showing] = {}
        for item in held:
            if isinstance(item, Lines) or self._is_new(item, firsts):
                shown += [*self._references(), item]
        self.due = now + _REFERENCE_DELAY if self._repeats else None
        return [item if isinstance(item, Lines) else _lines_of(item) for item in shown]

    def _is_new(self, showing: _Showing, firsts: dict[object, _Showing]) -> bool:
        """Otherwise its rank is added to a block that is about to be shown, or to a reference."""
        key, rank = showing.block.key(), showing.block.source.rank
        seen = self._seen.pop(key, None)
        if seen is None or abs(self._held_since - seen.first_time) > _REMEMBERED_FOR:
            seen = _Seen(self._held_since)
        self._seen[key] = seen
        if len(self._seen) > _MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        count = seen.counts[rank] = seen.counts.get(rank, 0) + 1
        if count > seen.times_shown:
            seen.times_shown, seen.shown_for, firsts[key, count] = count, rank, showing
            return True
        first = firsts.get((key, count)) or self._repeats.setdefault((key, count), (showing, seen.shown_for))[0]
        if first is not showing:
            first.ranks.append(rank)
        return False

    def _references(self) -> list[Lines]:
        repeats, self._repeats = self._repeats.values(), {}
        return [
            Lines(label_of(each.block.source.role, each.ranks), each.block.reference(rank), each.stamp)
            for each, rank in repeats
        ]


def _lines_of(showing: _Showing) -> Lines:
    block = showing.block
    if len(showing.ranks) == 1:
        return Lines(block.source.label, block.text(), showing.stamp)
    return Lines(label_of(block.source.role, showing.ranks), block.text_for_several(), showing.stamp)
