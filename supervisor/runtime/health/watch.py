"""Takes a sample of this node's ranks every few seconds, for as long as any runs."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence

from ...core.health.thinning import brief
from ...core.records import journal as j
from ...core.records.health import NodeHealth, Sample
from ...core.records.identity import UnitId
from ...core.records.journal_format import Record
from ...core.records.placement import Placement
from ...plan.model import Kind
from ...report.health import sample_json
from ..errors import guarded
from ..journal import Journal
from ..peers import Peers
from ..probe.rank_states import ranks_among
from ..processes.member import Member
from ..startup.run import Run
from .comparing import Comparer
from .health_file import HealthFile
from .meters import Meters

#: Seconds between samples. They are longer on a node with very many ranks.
_GAP, _LONGEST_GAP, _GAP_FOR_EACH_RANK = 5.0, 8.0, 0.01
#: An attempt's first sample comes this soon, and the gaps double from there. A restart is given time to finish.
_FIRST_GAP, _FIRST_GAP_AFTER_A_RESTART = 0.25, 1.0


class HealthWatch:
    """It follows the journal's records, and steers nothing."""

    def __init__(
        self,
        run: Run,
        members: Mapping[UnitId, Member],
        journal: Journal,
        peers: Peers,
        placement: Callable[[], Placement],
    ) -> None:
        self._members = members
        self._journal = journal
        self._placement = placement
        self._roles = [role for role in run.plan.roles if role.kind is Kind.RANK]
        self._file = HealthFile(run.folder, journal.disk.writer)
        self._meters = Meters()
        self._comparer = Comparer(run.plan.rendezvous, journal, peers, self._running)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._sampling: asyncio.Task[None] | None = None
        self._gap = self._due = self._sampled_at = 0.0
        self._attempt = 0
        self._roles_with_start_step: set[str] = set()
        self._is_over = self._ever_sampled = False

    def start(self) -> None:
        self._journal.listeners.append(self._on_record)

    def _on_record(self, record: Record) -> None:
        match record:
            case j.AttemptStarted(attempt):
                self._attempt, self._roles_with_start_step = attempt, set()
                self._gap = _FIRST_GAP_AFTER_A_RESTART if self._ever_sampled else _FIRST_GAP
                self._comparer.begin(self._placement())
            case j.ProcessStarted(kind=Kind.RANK.value):
                self._sampled_at = self._sampled_at or time.monotonic()
                self._set_timer()
            case j.ProcessExited(process) if member := self._members.get(UnitId(process["role"], process["index"])):
                self._note_start_step(member)
            case j.JobFinished():
                self._finish()

    def _running(self) -> list[Member]:
        return [each for each in ranks_among(self._members.values()) if _is_running(each)]

    def _set_timer(self) -> None:
        """Never later than it was set for, or a job that keeps restarting would have no samples."""
        for_ranks = _GAP_FOR_EACH_RANK * sum(role.count for role in self._roles)
        gap = min(max(self._gap, for_ranks), _LONGEST_GAP)
        if self._is_over or self._sampling or (self._timer and self._due <= time.monotonic() + gap):
            return
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = time.monotonic() + gap, self._loop.call_later(gap, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._gap = None, min(2 * self._gap, _GAP)
        # A launcher may be between two programs, and no record tells of the next one's start.
        if any(each.role.kind is Kind.RANK and _is_running(each) for each in self._members.values()):
            self._sampling = asyncio.ensure_future(self._sample_and_go_on())
        else:
            self._sampled_at = 0.0

    async def _sample_and_go_on(self) -> None:
        with guarded():
            await self._comparer.compare_if_due()
        with guarded():
            await self._sample()
        self._sampling = None
        self._set_timer()

    async def _sample(self) -> None:
        usage = await self._meters.usage_of(self._running())
        gpus, now = await self._meters.gpu_usage_of(usage), time.monotonic()
        samples = {}
        for rank, used in usage.items():
            # One that is exiting has already given its memory back.
            if used.memory and rank.attempt == self._attempt:
                self._note_start_step(rank)
                rate, (busy, gpu_memory) = rank.reports.history.take_rate(now), gpus.get(rank, (None, None))
                figures = used.memory, round(used.cpu, 1), brief(rate), rank.waited, brief(busy), gpu_memory
                samples[rank] = Sample(rank.rank, rank.reports.step, *figures, used.allocated)
        if samples:
            line = self._write(samples)
            for rank, sample in samples.items():
                rank.health = sample_json(line, sample)

    def _write(self, samples: Mapping[Member, Sample]) -> NodeHealth:
        by_role: dict[str, list[Sample]] = {}
        for rank, sample in samples.items():
            by_role.setdefault(rank.role.name, []).append(sample)
        now, placement = time.monotonic(), self._placement()
        seconds, self._sampled_at, self._ever_sampled = round(now - (self._sampled_at or now), 2), now, True
        line = NodeHealth(
            time=round(time.time(), 3), seconds=seconds, attempt=self._attempt, node=placement.node, samples=by_role
        )
        in_job = sum(placement.total(role.name) for role in self._roles)
        self._file.add(line, max(in_job, len(samples)))
        return line

    def _note_start_step(self, member: Member) -> None:
        step = member.reports.counts.start_step
        is_current = member.role.kind is Kind.RANK and member.attempt == self._attempt
        if step is not None and is_current and member.role.name not in self._roles_with_start_step:
            self._roles_with_start_step.add(member.role.name)
            self._journal.record(j.StartStepLearnt(self._attempt, step, member.role.name))

    def _finish(self) -> None:
        self._is_over = True
        for pending in (self._timer, self._sampling):
            if pending:
                pending.cancel()
        self._comparer.close()
        # A job that was too short for a sample still lists its ranks.
        ranks: Sequence[Member] = () if self._ever_sampled else ranks_among(self._members.values())
        if samples := {each: Sample(each.rank, each.reports.step) for each in ranks if each.tree.pid}:
            self._write(samples)


def _is_running(member: Member) -> bool:
    return bool(member.tree.pid) and member.tree.status is None
