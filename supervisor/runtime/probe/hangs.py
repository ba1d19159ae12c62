"""Timing the group's progress, and checking it when it stands still. `core/health/hang_rules.py` decides."""

import asyncio
import time
from collections.abc import Callable, Mapping

import msgspec

from ...core.diagnosis.holdout import find_holdout
from ...core.diagnosis.wait_wording import describe_waits
from ...core.health import hang_rules
from ...core.health.hang_rules import NodeSample
from ...core.health.progress import ProgressClock
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.evidence import BLOCKED_AFTER, RankState
from ...core.records.identity import UnitId
from ...core.records.journal_format import fields_of, from_fields
from ...core.records.placement import Placement
from ...core.records.probe_messages import Counts, Hello
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...report.stacks import fold
from ..journal import Journal
from ..peers import Details, Peers
from ..processes.member import Member
from .inspector import Inspector
from .rank_states import ranks_among
from .sampling import Sampler
from .stalls import StallTracker

#: A timer this late means that we were suspended, and the job with us.
_SUSPENDED_IF_LATE_BY = 2.0
_MOST_STACKS = 64
#: The other nodes check later than the first, which tells them what it finds.
_STAGGER, _STAGGER_EACH = 1.5, 0.02
_NO_RECORDER = (
    "this torch keeps no record of which collectives have finished on this back end, or its flight recorder is "
    "turned off, so waits are judged from stacks and from the collectives begun"
)


class HangWatch:
    def __init__(
        self,
        settings: Settings,
        framework: Framework,
        members: Mapping[UnitId, Member],
        inspector: Inspector,
        journal: Journal,
        post: Callable[[ev.Event], None],
        peers: Peers,
    ) -> None:
        self._settings = settings
        self._members = members
        self._sampler = Sampler(framework, members, inspector, peers, lambda: None if self._closed else self.clock)
        self._has_told_of_recorder = False
        self._journal = journal
        self._post = post
        self._peers = peers
        self._timer: asyncio.TimerHandle | None = None
        self._check: asyncio.Task[None] | None = None
        self._due = 0.0
        self._stall = StallTracker(journal, peers)
        self.begin(Placement(()))
        self._closed = True
        # Nodes of earlier releases use this name.
        peers.handlers["stillness"] = self._on_finding

    def begin(self, placement: Placement) -> None:
        self.close()
        self.clock = self._new_clock()
        #: Set when this watch fails a unit: that unit, and how long the group had been still.
        self.failed_for_hang: tuple[UnitId, float] | None = None
        self._placement = self._sampler.placement = placement
        self._closed = self._progressed = self._debugging = False
        #: The ranks that have exited or left the process group.
        self._leavers: set[UnitId] = set()
        self._early_exit_checked_at = 0.0
        self._sampler.rank_states = {}
        self._started: set[UnitId] = set()
        #: The ranks that were given a `rank_state` for the last hang.
        self._sampled: list[Member] = []

    def _new_clock(self) -> ProgressClock:
        settings = self._settings
        return ProgressClock(time.monotonic(), settings.hang_timeout, settings.hang_warning, settings.start_timeout)

    @property
    def last_progress(self) -> float | None:
        """Of this node's ranks, in seconds since 1970."""
        moment = None if self._closed else self.clock.last_progress
        return None if moment is None else time.time() - (time.monotonic() - moment)

    def on_start(self, member: Member) -> None:
        if member.role.kind is not Kind.RANK:
            return
        if member.unit in self._started:
            self._leavers.discard(member.unit)
            self._start_over()
        elif not self._started:
            # Checks and earlier stages have timeouts of their own.
            self.clock.reset(time.monotonic())
        self._started.add(member.unit)
        self._set_timer()

    def on_hello(self, member: Member, hello: Hello) -> None:
        """Under a shell, one program may follow another."""
        reports = member.reports
        follows = reports.trainer is not None and reports.trainer not in reports.clients
        if (
            member.role.kind is Kind.RANK
            and hello.program
            and not hello.again
            and follows
            and len(reports.programs) == 1
        ):
            self._start_over()

    def _start_over(self) -> None:
        """A new program has a start-up of its own, and what is known about the last one no longer applies."""
        if self._closed:
            return
        self._stall.end()
        self.close()
        self._forget_hang()
        has_framework = self.clock.has_framework
        self.clock = self._new_clock()
        self.clock.has_framework, self._sampler.rank_states, self._closed = has_framework, {}, False
        self._set_timer()

    def _forget_hang(self) -> None:
        for member in self._sampled:
            member.rank_state = None
        self.failed_for_hang, self._sampled = None, []

    def on_counts(self, before: Counts, after: Counts) -> None:
        self.clock.on_counts(time.monotonic(), before, after)
        if after.position != before.position and not self._closed:
            self._forget_hang()
            self._stall.end()
        if self.clock.counted and not self._progressed:
            self._progressed = True
            self._journal.record(j.GroupProgressed())
            self._post(ev.Progressed())
        self._set_timer()

    def on_output(self, member: Member, data: bytes) -> None:
        if data and self.clock.may_be_starting:
            member.reports.lines += data.count(b"\n", 0, 4096) or data.count(b"\r", 0, 4096)
            self.clock.on_output(time.monotonic(), member.reports.lines)
            self._stall.end()
            self._set_timer()

    def on_framework(self) -> None:
        self.clock.has_framework = True
        self._set_timer()

    def on_leaving(self, member: Member) -> None:
        """A rank has exited, or left the process group."""
        self._leavers.add(member.unit)
        self._set_timer()

    def on_joining(self, member: Member) -> None:
        self._leavers.discard(member.unit)

    def close(self) -> None:
        self._closed = True
        self._stall.forget()
        for pending in (self._timer, self._check):
            if pending:
                pending.cancel()
        self._timer = self._check = None

    def _deadline(self) -> float | None:
        clock = self.clock
        deadlines = [
            clock.fails_at,
            clock.warns_at,
            clock.warns_if_idle_at,
            clock.start_fails_at if self._started else None,
        ]
        if self._leavers and self._may_be_awaited:
            checked_at = max(self._early_exit_checked_at, self._sampler.asked_at + _STAGGER)
            deadlines.append(max(clock.since, checked_at) + hang_rules.EARLY_EXIT_WAIT)
        node, deadline = self._placement.node, min(filter(None, deadlines), default=None)
        return deadline and deadline + bool(node) * _STAGGER + node * _STAGGER_EACH

    @property
    def _may_be_awaited(self) -> bool:
        """A rank can leave before it imports anything, and the ranks that wait for it may all be on other nodes."""
        return self.clock.has_framework or bool(self._peers.others)

    def _set_timer(self) -> None:
        """A timer that is set too early is kept, and sets the next one when it fires."""
        if self._closed or self._check or (deadline := self._deadline()) is None:
            return
        if self._timer is None or deadline < self._due:
            if self._timer:
                self._timer.cancel()
            self._due = max(deadline, time.monotonic()) + 0.002
            self._timer = asyncio.get_running_loop().call_later(self._due - time.monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, now = None, time.monotonic()
        if now - self._due > _SUSPENDED_IF_LATE_BY:
            self.clock.reset(now)
        if (deadline := self._deadline()) is not None and deadline <= now:
            self._check = asyncio.ensure_future(self._run_check())
        self._set_timer()

    async def _run_check(self) -> None:
        try:
            await self._check_for_a_hang()
        except Exception:
            self._closed = True
            raise
        self._check = None
        self._set_timer()

    async def _check_for_a_hang(self) -> None:
        clock = self.clock
        samples = await self._sampler.sample_all_nodes(stacks=False)
        now = self._early_exit_checked_at = time.monotonic()
        clock.reset(hang_rules.last_progress(samples, clock.since, now))
        if any(each.has_started for each in samples):
            clock.note_start_elsewhere()
        if (suspicion := hang_rules.suspicion_of(clock, samples, now)) is None:
            return
        samples = await self._sampler.sample_all_nodes(stacks=True, no_signals=suspicion.is_slight)
        if hang_rules.needs_a_second_sample(samples):
            await asyncio.sleep(BLOCKED_AFTER)
            samples = await self._sampler.sample_all_nodes(stacks=True, no_signals=suspicion.is_slight)
        now = self._early_exit_checked_at = time.monotonic()
        conclusion = hang_rules.conclude(suspicion, clock, samples, now, self._debugging)
        self._debugging = any(each.debugging for each in samples)
        if suspicion.warns_if_idle:
            clock.note_work(now)
        if suspicion.is_slight and conclusion.response is hang_rules.Response.WARN:
            samples = await self._sampler.sample_all_nodes(stacks=True) or samples
            if clock.since != suspicion.since:
                return
        if conclusion.is_explained:
            clock.reset(now)
        if conclusion.response is not hang_rules.Response.NONE:
            news = self._describe(samples, now - suspicion.since, conclusion.response)
            self._peers.tell("stillness", **news)
            await self._on_finding(msgspec.to_builtins(news))

    def _describe(self, samples: list[NodeSample], seconds: float, response: hang_rules.Response) -> dict[str, object]:
        running = [rank_state for each in samples for rank_state in each.rank_states]
        names = [name for each in samples for name in each.identities]
        identities = {rank.unit: name for rank, name in zip(running, names, strict=False)}
        finding = find_holdout(hang_rules.all_ranks(samples))
        named = identities.get(finding.rank.unit) if finding else None
        shown = [each.snapshots[0] for each in running if each.snapshots]
        if finding and finding.in_loader and finding.snapshot:
            shown.append(finding.snapshot)
        if finding:
            reason: str | None = finding.reason if named else f"rank {finding.rank.rank} stands out: {finding.reason}"
        else:
            reason = describe_waits(hang_rules.all_ranks(samples))
        self._tell_of_recorder(running)
        stacks = fold(shown, main_only=True)[:_MOST_STACKS]
        record = j.GroupStill(named, seconds, self.clock.usual_gap, reason, stacks)
        to_fail = finding.rank.unit if finding and named else running[0].unit
        return {"entry": fields_of(record), "to_fail": None if response is hang_rules.Response.WARN else to_fail}

    def _tell_of_recorder(self, ranks: list[RankState]) -> None:
        counting = [each for each in ranks if each.collectives and each.tally.groups and not each.tally.has_transfers]
        answered = [each for each in counting if each.snapshots and each.snapshots[0].line_names]
        if answered and all(each.unfinished is None for each in answered) and not self._has_told_of_recorder:
            self._has_told_of_recorder = True
            self._journal.record(j.Note(_NO_RECORDER))

    async def _on_finding(self, news: Details) -> None:
        """From this node's own check, or from another node's."""
        if self._closed and not news["to_fail"]:
            return
        entry = {**news["entry"], "end_is_recorded": not news["to_fail"]}
        self._journal.record(from_fields(j.GroupHung if news["to_fail"] else j.GroupStill, entry))
        self.clock.note_warning()
        if not news["to_fail"]:
            self._stall.begin(news["entry"]["seconds"], self._placement.node)
            return
        self.clock.reset(time.monotonic())
        states = self._sampler.rank_states
        ranks = self._sampled = [member for member in ranks_among(self._members.values()) if member.unit in states]
        for member in ranks:
            member.rank_state = states[member.unit]
        for member in ranks:
            if list(self._placement.in_job(member.unit)) == list(news["to_fail"]) and not self._closed:
                self.failed_for_hang = member.owner, news["entry"]["seconds"]
                self._post(ev.Faulted(member.owner))
                if not self._closed:
                    # The group goes on, since the role restarts itself or is ignored.
                    self._forget_hang()
