"""Which processes' logs are meant, on all the nodes of a job. It reads only the needed parts of their journals."""

import contextlib
import heapq
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.records.identity import UnitId
from ..core.records.journal import AttemptStarted, NodesAgreed, ProcessStarted
from ..core.records.journal_format import Record, event_of
from ..plan.model import Kind
from ..report.journal_reader import JournalReader, parse
from ..report.journal_search import offset_before
from ..report.latest_state import latest_state
from .folder import file_name
from .known_jobs import ControlError, KnownJob, nodes_of

_EVENTS = {event_of(kind) for kind in (AttemptStarted, NodesAgreed, ProcessStarted)}
_STAGES = {kind.value: place for place, kind in enumerate(Kind)}
#: After the nodes have agreed, the folders of the others are looked for this often, and for this long.
_SEARCH_INTERVAL, _SEARCH_TIME = 1.0, 15.0


class Process(NamedTuple):
    """Sorts in the order in which logs are shown."""

    attempt: int
    role_place: tuple[int, int]
    rank: int
    node: int
    unit: UnitId
    started: float
    folder: Path


class _Node:
    def __init__(self, job: KnownJob) -> None:
        self.job = job
        state = latest_state(job.folder.journal, in_detail=False, with_failure=False)
        self.latest_attempt, self.hosts = state.attempts - 1, len(state.nodes)
        self._follower: JournalReader | None = None

    def attempts_with_logs(self, roles: Iterable[str]) -> set[int]:
        names: list[str] = []
        for role in roles:
            with contextlib.suppress(OSError):
                names += os.listdir(self.job.folder.logs / file_name(role))
        return {int(number) for name in names if (number := name.removeprefix("attempt_")).isdecimal()}

    def starts_in(self, attempts: set[int]) -> Iterator[ProcessStarted]:
        """It jumps over most other attempts."""
        path = self.job.folder.journal
        journal, reached = JournalReader(path), -1
        # A sink may be started between two attempts.
        for goal in sorted({each - 1 for each in attempts} | attempts):
            if goal < reached:
                continue
            if goal > 0 and goal - 1 not in attempts and goal not in attempts:
                journal.skip_to(offset_before(path, goal))
            for record in _records(journal):
                if isinstance(record, ProcessStarted) and record.attempt in attempts:
                    yield record
                if isinstance(record, AttemptStarted) and (reached := record.attempt) > goal:
                    break

    def news(self, from_attempt: int) -> Iterator[Record]:
        if not self._follower:
            self._follower = JournalReader(self.job.folder.journal)
            self._follower.skip_to(offset_before(self.job.folder.journal, from_attempt - 1))
        return _records(self._follower)


def _records(journal: JournalReader) -> Iterator[Record]:
    return (parse(entry) for entry in journal.read_json() if entry["event"] in _EVENTS)


class Choice:
    """The group's processes come attempt by attempt, since one attempt has ended before the next begins."""

    def __init__(self, job: KnownJob, all_nodes: bool, role: str | None, rank: int | None, attempt: int | None) -> None:
        self._job, self._all_nodes = job, all_nodes
        self._role, self._rank, self._attempt = role and role.lower(), rank, attempt
        self._role_places = {each["name"].lower(): place for place, each in enumerate(job.header.roles)}
        if role is not None and self._role_places and role.lower() not in self._role_places:
            raise ControlError(f"the job has no role {role!r}; its roles are: {', '.join(self._role_places)}")
        self._roles = [each for each in job.header.roles if self._is_chosen(each["name"], each["kind"])]
        self._nodes = [_Node(job)]
        self._next_search = self._search_until = 0.0
        self._find_nodes()
        # It is found first, so that the logs of all attempts before it are there to be listed.
        self.latest_attempt = max(node.latest_attempt for node in self._nodes)
        self.has_matched = False

    @property
    def needs_labels(self) -> bool:
        """Unless only one process can be meant."""
        nodes = max(len(self._nodes), self._nodes[0].hosts * self._all_nodes)
        are_several = sum(each["count"] for each in self._roles) > 1 or nodes > 1
        # The roles are unknown if a full disk lost the journal's first line.
        return not self._role_places or (are_several and (self._rank is None or len(self._roles) > 1))

    def running_nodes(self) -> set[int]:
        """It also looks for nodes that have joined."""
        running = self._running_from(0)
        known, now = len(self._nodes), time.monotonic()
        if not running or self._next_search < now < self._search_until:
            self._next_search = now + _SEARCH_INTERVAL
            self._find_nodes()
        return running | self._running_from(known)

    def lasting(self, with_silent: bool) -> list[Process]:
        """Those that may outlast their attempt: the sinks, or all if the roles are unknown."""
        names = [each["name"] for each in self._roles if each["kind"] == Kind.SINK.value]
        found: list[Process] = []
        for number, node in enumerate(self._nodes):
            journal = node.job.folder.journal
            if not self._role_places:
                found += self._processes(number, _records(JournalReader(journal)))
            elif names:
                attempts = node.attempts_with_logs(names)
                if with_silent or self._rank is not None:
                    attempts |= {each["attempt"] or 0 for each in latest_state(journal).processes.values()}
                found += filter(self._is_lasting, self._processes(number, node.starts_in(self._or_chosen(attempts))))
        return _in_order(found)

    def attempts(self) -> list[int]:
        """Those in which the chosen processes of the group may have logs."""
        names = [each["name"] for each in self._roles if each["kind"] != Kind.SINK.value]
        found = {each for node in self._nodes for each in node.attempts_with_logs(names)} | {self.latest_attempt}
        return sorted(each for each in self._or_chosen(found) if names and each <= self.latest_attempt)

    def groups(self, attempts: Sequence[int]) -> Iterator[list[Process]]:
        nodes = [self._processes(number, node.starts_in(set(attempts))) for number, node in enumerate(self._nodes)]
        of_group = (itertools.filterfalse(self._is_lasting, each) for each in nodes)
        by_attempt = itertools.groupby(heapq.merge(*of_group, key=lambda each: each.attempt), lambda each: each.attempt)
        return (_in_order(processes) for _, processes in by_attempt)

    def groups_newest_first(self, attempts: Sequence[int]) -> Iterator[list[Process]]:
        # Each search of a journal has a cost, so more attempts are taken each time.
        count = 1
        while attempts:
            yield from reversed(list(self.groups(attempts[-count:])))
            attempts, count = attempts[:-count], min(2 * count, 16)

    def newly_started(self) -> list[Process]:
        """Since the last call. The first call gives all since the start of `latest_attempt`."""
        found: list[Process] = []
        for number, node in enumerate(self._nodes):
            records = list(node.news(self.latest_attempt))
            for agreed in (each for each in records if isinstance(each, NodesAgreed)):
                node.hosts, self._search_until = len(agreed.hosts), time.monotonic() + _SEARCH_TIME
            found += self._processes(number, records)
        return _in_order(each for each in found if each.attempt >= self.latest_attempt)

    def _running_from(self, first: int) -> set[int]:
        jobs = enumerate((node.job for node in self._nodes[first:]), first)
        return {number for number, job in jobs if job.is_running() and not job.was_replaced()}

    def _find_nodes(self) -> None:
        known = {node.job.header.id for node in self._nodes}
        others = nodes_of(self._job) if self._all_nodes else []
        self._nodes += [_Node(each) for each in others if each.header.id not in known]

    def _or_chosen(self, attempts: set[int]) -> set[int]:
        return attempts if self._attempt is None else {self._attempt}

    def _is_chosen(self, role: str, kind: str) -> bool:
        return role.lower() == self._role if self._role else self._rank is None or kind == Kind.RANK.value

    def _is_lasting(self, process: Process) -> bool:
        return process.role_place[0] == _STAGES[Kind.SINK.value]

    def _processes(self, node: int, records: Iterable[Record]) -> Iterator[Process]:
        for start in (each for each in records if isinstance(each, ProcessStarted)):
            unit, rank = UnitId(start.process["role"], start.process["index"]), start.process["rank"]
            is_meant = self._rank in (None, rank) and self._attempt in (None, start.attempt)
            if is_meant and self._is_chosen(unit.role, start.kind):
                self.has_matched = True
                place = _STAGES.get(start.kind, len(_STAGES)), self._role_places.get(unit.role.lower(), 0)
                folder = self._nodes[node].job.folder.logs_of(unit, start.attempt)
                yield Process(start.attempt, place, rank, node, unit, start.time, folder)


def _in_order(processes: Iterable[Process]) -> list[Process]:
    """Processes that replace each other within an attempt share their logs, so only the first is kept."""
    first: dict[Path, Process] = {}
    for process in processes:
        first.setdefault(process.folder, process)
    return sorted(first.values())
