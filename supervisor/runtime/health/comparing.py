"""Compares the ranks of all nodes. The first node asks for their tracks, and tells the others what it finds."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ...core.health.clock_offset import ClockOffset
from ...core.health.history import MOST_TICKS
from ...core.health.stragglers import Finding, Key, StragglerFinder
from ...core.health.waiting import waits_of
from ...core.records import journal as j
from ...core.records.health import NodeTracks
from ...core.records.placement import Placement
from ...core.records.probe_messages import Fact
from ...inside.listener import TICK
from ...plan.model import Rendezvous
from ...report.wording import who
from ..errors import guarded
from ..journal import Journal
from ..peers import Details, Peers
from ..processes.member import Member
from ..processes.probe_client import ProbeClient

#: Seconds between comparisons for each rank, so that a large job costs its first node no more than a small one.
GAP_FOR_EACH_RANK = 0.03
#: etcd keeps every message until its owner compacts it, so there comparisons grow rarer with the job's age, up to this.
_ETCD_GAP_FOR_EACH_RANK, _ETCD_GAP_FOR_EACH_NODE, _ETCD_SHARE_OF_AGE = 3.0, 8.0, 0.1
#: How long a sample waits for the comparison.
_WAIT = 0.5
#: Open findings in the journal. `status` marks all stragglers.
_MOST_REPORTED = 8


class _Straggler(NamedTuple):
    role: str
    rank: int
    node: int
    host: str
    finding: Finding


class _Result(Struct, frozen=True, kw_only=True):
    attempt: int
    #: By node: how far its clock is ahead of the first node's, and the share that each rank of its tracks waited.
    offsets: dict[str, float]
    waited: dict[str, list[float | None]]
    stragglers: list[_Straggler]


class Comparer:
    def __init__(
        self, rendezvous: Rendezvous | None, journal: Journal, peers: Peers, running: Callable[[], list[Member]]
    ) -> None:
        self._uses_etcd = rendezvous is not None and rendezvous.store == "etcd"
        self._journal = journal
        self._peers = peers
        self._running = running
        self._began_at = time.monotonic()
        self._task: asyncio.Task[None] | None = None
        self._next_at = 0.0
        self.begin(Placement(()))
        peers.handlers["tracks"] = self._on_tracks_wanted
        peers.urgent_handlers["waits"] = self._on_result

    def begin(self, placement: Placement) -> None:
        self.close()
        self._placement = placement
        self._finder = StragglerFinder()
        self._clocks: dict[str, ClockOffset] = defaultdict(ClockOffset)
        self._offset = 0.0
        self._last_tick = 0
        #: The ranks of this node's latest tracks, and the offset that each probe has been given.
        self._tracked: list[Member] = []
        self._offsets_given: dict[ProbeClient, float] = {}
        self._places: dict[Key, tuple[int, str]] = {}
        self._reported: dict[Key, _Straggler] = {}

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def compare_if_due(self) -> None:
        if self._placement.node or self._task or time.monotonic() < self._next_at:
            return
        ranks = self._running()
        is_running = self._journal.job.state not in ("stopping", "restarting")
        if is_running and any(any(each.reports.counts.position) for each in ranks):
            self._task = task = asyncio.ensure_future(self._compare_guarded())
            await asyncio.wait([task], timeout=_WAIT)

    @property
    def _attempt(self) -> int:
        return self._journal.job.attempts - 1

    async def _compare_guarded(self) -> None:
        with guarded():
            await self._compare()
        self._task = None

    async def _compare(self) -> None:
        asked_at = time.monotonic()
        # The newest tick's reports may still be on their way.
        last = math.floor(asked_at / TICK) - 1
        first = max(self._last_tick or last - 2, last - MOST_TICKS)
        if last <= first:
            return
        self._last_tick, question = last, {"attempt": self._attempt, "first": first, "last": last}
        answers = await self._peers.ask("tracks", **question)
        nodes, error = [self._own_tracks(question)], 0.0
        offsets = {"0": 0.0}
        for sender, answer in answers.items():
            if answer:
                nodes.append(node := msgspec.convert(answer, NodeTracks))
                clock = self._clocks[sender]
                clock.add(asked_at, node.now, self._peers.heard_at[sender])
                offsets[str(node.node)], error = round(clock.estimate, 4), max(error, clock.error_of(node.offset))
        # Two other nodes may be wrong in opposite directions.
        error *= min(2, len(nodes) - 1)
        places = self._places = self._places | {
            (each.role, each.rank): (node.node, node.host) for node in nodes for each in node.tracks
        }
        self._next_at = asked_at + self._gap(len(places), len(nodes))
        finder = self._finder
        waited = await asyncio.to_thread(_judge, finder, asked_at, nodes, error, last - first)
        stragglers = [_Straggler._make((*key, *places[key], finding)) for key, finding in finder.found.items()]
        result = _Result(attempt=self._attempt, offsets=offsets, waited=waited, stragglers=stragglers)
        self._peers.tell("waits", **msgspec.to_builtins(result))
        self._apply(result)

    def _gap(self, ranks: int, nodes: int) -> float:
        longest = (_ETCD_GAP_FOR_EACH_RANK * ranks + _ETCD_GAP_FOR_EACH_NODE * nodes) * self._uses_etcd
        return max(GAP_FOR_EACH_RANK * ranks, min(longest, _ETCD_SHARE_OF_AGE * (time.monotonic() - self._began_at)))

    async def _on_tracks_wanted(self, question: Details) -> NodeTracks | None:
        return self._own_tracks(question) if question["attempt"] == self._attempt else None

    def _own_tracks(self, question: Details) -> NodeTracks:
        now, ticks = time.monotonic(), range(question["first"], question["last"] + 1)[: MOST_TICKS + 1]
        tracks = {
            each: track
            for each in self._running()
            if each.reports.can_be_compared
            and (track := each.reports.history.track(each.role.name, each.rank, ticks, self._offset))
        }
        self._tracked = list(tracks)
        node, host = self._placement.node, self._journal.job.host
        return NodeTracks(node=node, host=host, now=now, offset=self._offset, tracks=list(tracks.values()))

    def _on_result(self, details: Details) -> None:
        with guarded():
            if details["attempt"] == self._attempt:
                self._apply(msgspec.convert(details, _Result))

    def _apply(self, result: _Result) -> None:
        node = str(self._placement.node)
        self._offset = result.offsets.get(node, self._offset)
        waited = dict(zip(self._tracked, result.waited.get(node, ()), strict=False))
        found = {(each.role, each.rank): each for each in result.stragglers}
        ranks = self._running()
        for rank in ranks:
            rank.waited, rank.is_straggler = waited.get(rank), (rank.role.name, rank.rank) in found
        if self._placement.node:
            self._align_ticks(ranks)
        self._report(found)

    def _align_ticks(self, ranks: Sequence[Member]) -> None:
        """Has the probes read their counts at the same moments as those of the first node."""
        trainers = (each.reports.clients.get(each.reports.trainer or 0) for each in ranks)
        listening = (each for each in trainers if each and Fact.LISTENING in each.facts)
        self._offsets_given = {each: self._offsets_given.get(each, 0.0) for each in listening}
        for client, given in self._offsets_given.items():
            if abs(given - self._offset) >= 0.001:
                self._offsets_given[client] = self._offset
                client.order("tick_at", self._offset)

    def _report(self, found: Mapping[Key, _Straggler]) -> None:
        for key in [key for key in self._reported if key not in found]:
            each = self._reported.pop(key)
            message = f"{self._name(each)} has caught up"
            self._journal.record(j.StragglerRecovered(each.role, each.rank, each.node, each.host, message))
        for key, each in found.items():
            if key not in self._reported and len(self._reported) < _MOST_REPORTED:
                self._reported[key], share = each, each.finding.share
                if each.finding.is_awaited:
                    how = f"other ranks wait for it for about {share:.0%} of each step"
                else:
                    how = f"it makes about {share:.0%} fewer steps than the other ranks"
                message = f"{self._name(each)} is a straggler: {how}"
                self._journal.record(j.Straggler(each.role, each.rank, each.node, each.host, message, share))

    def _name(self, straggler: _Straggler) -> str:
        return f"{who({'role': straggler.role, 'rank': straggler.rank}, self._journal.job.roles)} on {straggler.host}"


def _judge(
    finder: StragglerFinder, now: float, nodes: Sequence[NodeTracks], clock_error: float, ticks: int
) -> dict[str, list[float | None]]:
    """On a thread, since it takes a while for a large job. Returns what `_Result.waited` holds."""
    tracks = [each for node in nodes for each in node.tracks]
    if clock_error >= TICK:
        return {}
    waits = waits_of(tracks, clock_error)
    finder.take(now, tracks, waits)
    shares = (
        round(len(waits[place].waiting - {0}) / ticks, 2) if place in waits else None for place in range(len(tracks))
    )
    return {str(node.node): [next(shares) for _ in node.tracks] for node in nodes}
