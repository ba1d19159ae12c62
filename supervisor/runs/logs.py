"""Reading a job's logs: which lines, and in what order."""

import heapq
import itertools
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

from . import time_index
from .known_jobs import ControlError, KnownJob
from .labels import Source, label_of
from .log_choice import Choice, Process
from .log_lines import LogLines, Piece
from .log_part import OpenParts
from .rotated import RotatedLog

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
#: Between those two, the pause grows with the number of processes, so that following a large job costs no more.
_PAUSE_FOR_EACH = 0.004
#: While output is coming, the pause is cut to this share, so that it is read before rotation deletes it.
_BUSY_SHARE = 0.1
_STREAMS = ("stdout", "stderr")


@dataclass(frozen=True)
class Query:
    role: str | None = None
    rank: int | None = None
    attempt: int | None = None
    follow: bool = False
    merged: bool = False
    timestamps: bool = False
    tail: int | None = None
    #: A time, as in `time_index`.
    since: int | None = None
    all_nodes: bool = True

    @property
    def needs_times(self) -> bool:
        return self.merged or self.timestamps or self.tail is not None or self.since is not None


def read_logs(job: KnownJob, query: Query) -> Iterator[Piece | None]:
    """None comes before each wait for more."""
    choice, open_parts = Choice(job, query.all_nodes, query.role, query.rank, query.attempt), OpenParts()
    try:
        yield from _Reading(choice, query, open_parts).all()
    finally:
        open_parts.close()
    if not choice.has_matched and (query.rank, query.attempt) != (None, None):
        is_too_late = (query.attempt or 0) > choice.latest_attempt >= 0
        hint = f"; attempts count from 0, and its latest is {choice.latest_attempt}" * is_too_late
        raise ControlError(f"no process of this job matches{hint}")


@dataclass(eq=False)
class _Output:
    """The two logs of a process."""

    process: Process
    streams: list[LogLines]
    #: False if it is being followed, and may still grow.
    is_complete: bool


class _Reading:
    def __init__(self, choice: Choice, query: Query, open_parts: OpenParts) -> None:
        self._choice, self._query, self._open_parts = choice, query, open_parts
        self._running = choice.running_nodes() if query.follow else set()
        self._followed: list[_Output] = []
        #: The attempt of the latest process of each unit on each node.
        self._latest: dict[object, int] = {}

    def all(self) -> Iterator[Piece | None]:
        yield from self._so_far()
        while self._running:
            yield from self._follow()

    def _so_far(self) -> Iterator[Piece]:
        query, choice, now = self._query, self._choice, time_index.now()
        lasting = self._open(choice.lasting(with_silent=bool(self._running)), are_lasting=True)
        groups: Iterable[list[_Output]]
        if query.tail is not None:
            groups = self._go_back_by_lines(query.tail, lasting)
        elif query.since is not None:
            self._go_back_in_time(query.since, lasting)
            groups = (self._go_back_in_time(query.since, self._open(each)) for each in self._groups_since(query.since))
        else:
            groups = map(self._open, choice.groups(choice.attempts()))
        if query.merged:
            in_turn = itertools.chain.from_iterable(self._read(each, now) for each in groups)
            return _by_time([self._read(lasting, now), in_turn]) if lasting else in_turn
        outputs = heapq.merge(lasting, itertools.chain.from_iterable(groups), key=lambda each: each.process)
        return itertools.chain.from_iterable(self._read([each], now) for each in outputs)

    def _open(self, processes: list[Process], are_lasting: bool = False) -> list[_Output]:
        outputs, with_labels = [], self._choice.needs_labels
        for process in processes:
            unit = process.node, process.unit
            self._latest[unit] = max(process.attempt, self._latest.get(unit, 0))
        for process in processes:
            role, rank = process.unit.role, process.rank
            label = label_of(role, [rank]) * with_labels
            sources = (Source(role, rank, process.attempt, name, label) for name in _STREAMS)
            streams = [LogLines(process.folder / f"{each.stream}.log", each, self._open_parts) for each in sources]
            may_grow = are_lasting or process.attempt >= self._choice.latest_attempt
            outputs.append(_Output(process, streams, not may_grow or self._has_ended(process)))
        self._followed += [each for each in outputs if not each.is_complete]
        return outputs

    def _has_ended(self, process: Process) -> bool:
        # One thread writes the logs and the journal in order, so an earlier attempt's log is complete.
        return process.node not in self._running or process.attempt < self._latest[process.node, process.unit]

    def _groups_since(self, moment: int) -> Iterator[list[Process]]:
        attempts = self._choice.attempts()
        for group in self._choice.groups_newest_first(attempts):
            if min(each.started for each in group) * time_index.SECOND < moment:
                return self._choice.groups(attempts[attempts.index(group[0].attempt) :])
        return self._choice.groups(attempts)

    def _go_back_in_time(self, moment: int, outputs: list[_Output]) -> list[_Output]:
        for log in self._at_their_ends(outputs):
            log.go_back_in_time(moment)
        return outputs

    def _go_back_by_lines(self, count: int, lasting: list[_Output]) -> list[list[_Output]]:
        """Returns the groups that were reached. Earlier ones are never looked at."""
        reached: list[list[_Output]] = []

        def line_ends(outputs: list[_Output]) -> Iterator[tuple[int, RotatedLog]]:
            logs = reversed(self._at_their_ends(outputs))
            return heapq.merge(*map(_line_ends, logs), key=itemgetter(0), reverse=True)

        def reach(group: list[Process]) -> Iterator[tuple[int, RotatedLog]]:
            reached.append(self._open(group))
            return line_ends(reached[-1])

        groups = map(reach, self._choice.groups_newest_first(self._choice.attempts()))
        # The latest group is reached even for no lines, so that it is followed from its end.
        of_groups = itertools.chain(next(groups, ()), itertools.chain.from_iterable(groups))
        newest_first = heapq.merge(of_groups, line_ends(lasting), key=itemgetter(0), reverse=True)
        for moment, log in itertools.islice(newest_first, min(count, sys.maxsize)):
            if moment < (self._query.since or 0):
                break
            log.go_back_a_line()
        return reached[::-1]

    def _at_their_ends(self, outputs: list[_Output]) -> list[RotatedLog]:
        for output in outputs:
            for log in (each.log for each in output.streams):
                log.go_to_end(and_stop_there=output.is_complete)
                if not output.is_complete:
                    log.go_to_line_start()
        return [each.log for output in outputs for each in output.streams]

    def _read(self, outputs: list[_Output], until: int) -> Iterator[Piece]:
        streams = [(stream, output.is_complete) for output in outputs for stream in output.streams]
        if not self._query.needs_times:
            return itertools.chain.from_iterable(stream.untimed(is_complete) for stream, is_complete in streams)
        return _by_time([stream.timed(is_complete, len(streams), until) for stream, is_complete in streams])

    def _follow(self) -> Iterator[Piece | None]:
        """One look at the journals and at every log, and then a pause."""
        # Asked first: what is read after a node has ended is all that there is.
        self._running = self._choice.running_nodes()
        started = self._choice.newly_started()
        new = self._open([each for each in started if each.attempt > self._latest.get((each.node, each.unit), -1)])
        outputs = sorted({*self._followed, *new}, key=lambda each: each.process)
        for output in outputs:
            output.is_complete = self._has_ended(output.process)
        self._followed = [each for each in outputs if not each.is_complete]
        busy = yield from self._news_of(outputs)
        pause = min(max(_PAUSE_FOR_EACH * len(self._followed), _SHORTEST_PAUSE), _LONGEST_PAUSE) * bool(self._running)
        deadline = time.monotonic() + pause
        while busy and time.monotonic() < deadline:
            yield None
            time.sleep(_BUSY_SHARE * (pause if self._query.merged else _SHORTEST_PAUSE))
            busy = yield from self._news_of([each for each in busy if not each.is_complete])
        yield None
        time.sleep(max(0, deadline - time.monotonic()))

    def _news_of(self, outputs: list[_Output]) -> Generator[Piece, None, list[_Output]]:
        """Returns those to look at again soon. If they are merged, that is all or none."""
        now, busy = time_index.now(), []
        for together in [outputs] if self._query.merged else ([each] for each in outputs):
            pieces = self._read(together, now)
            if first := next(pieces, None):
                busy += together
                yield first
                yield from pieces
        return busy


def _by_time(streams: list[Iterator[Piece]]) -> Iterator[Piece]:
    return heapq.merge(*streams, key=lambda piece: abs(piece.time))


def _line_ends(log: RotatedLog) -> Iterator[tuple[int, RotatedLog]]:
    """The time of the line before its position, again and again. The caller moves it."""
    while (moment := log.time_before()) is not None:
        yield abs(moment), log
