"""Timing the group's progress, and sampling its ranks when it stands still. `core/health/hang_rules.py` decides."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from ...core.diagnosis.holdout import find_holdout
from ...core.health import hang_rules
from ...core.health.hang_rules import NodeSample
from ...core.health.progress import ProgressClock
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.evidence import RankState
from ...core.records.identity import UnitId
from ...core.records.journal_format import fields_of, from_fields
from ...core.records.placement import Placement
from ...core.records.probe_messages import Counts, Hello
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...report.stacks import fold
from ...system.activity import activity_of
from ..journal import Journal
from ..peers import Details, Peers
from ..processes.inner_ranks import with_inner_ranks
from ..processes.member import Member
from .inspector import Inspector, rank_state_of

#: A timer this late means that we were suspended, and the job with us.
_SUSPENDED_IF_LATE_BY = 2.0
_MOST_STACKS = 64
#: How long a group that may be starting up is watched for signs of work.
_ACTIVITY_SAMPLE = 0.5
#: The other nodes check later than the first, which tells them what it finds.
_STAGGER, _STAGGER_EACH = 1.5, 0.02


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
        self._framework = framework
        self._members = members
        self._inspector = inspector
        self._journal = journal
        self._post = post
        self._peers = peers
        self._timer: asyncio.TimerHandle | None = None
        self._check: asyncio.Task[None] | None = None
        self._due = 0.0
        self.begin(Placement(()))
        self._closed = True
        # Nodes of earlier releases use these names.
        peers.handlers.update(glimpse=self._on_sample_wanted, stillness=self._on_finding)

    def begin(self, placement: Placement) -> None:
        self.close()
        self.clock = ProgressClock(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        #: Set when this watch fails a unit: that unit, and how long the group had been still.
        self.failed_for_hang: tuple[UnitId, float] | None = None
        self._placement = placement
        self._closed = self._progressed = self._debugging = self._someone_left = False
        self._early_exit_checked_at = 0.0
        self._rank_states: dict[UnitId, RankState] = {}
        self._started: set[UnitId] = set()
        #: The ranks that were given a `rank_state` for the last hang.
        self._sampled: list[Member] = []

    def on_start(self, member: Member) -> None:
        if member.role.kind is Kind.RANK and member.unit in self._started:
            self._start_over()
        self._started.add(member.unit)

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
        self.close()
        self._forget_hang()
        has_framework = self.clock.has_framework
        self.clock = ProgressClock(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        self.clock.has_framework, self._rank_states, self._closed = has_framework, {}, False
        self._set_timer()

    def _forget_hang(self) -> None:
        for member in self._sampled:
            member.rank_state = None
        self.failed_for_hang, self._sampled = None, []

    def on_counts(self, before: Counts, after: Counts) -> None:
        self.clock.on_counts(time.monotonic(), before, after)
        if after.position != before.position and not self._closed:
            self._forget_hang()
        if self.clock.counted and not self._progressed:
            self._progressed = True
            self._journal.record(j.GroupProgressed())
            self._post(ev.Progressed())
        self._set_timer()

    def on_output(self, member: Member, data: bytes) -> None:
        if data and self.clock.may_be_starting:
            member.reports.lines += data.count(b"\n", 0, 4096) or data.count(b"\r", 0, 4096)
            self.clock.on_output(time.monotonic(), member.reports.lines)
            self._set_timer()

    def on_framework(self) -> None:
        self.clock.has_framework = True
        self._set_timer()

    def on_rank_exit(self) -> None:
        self._someone_left = True
        self._set_timer()

    def close(self) -> None:
        self._closed = True
        for pending in (self._timer, self._check):
            if pending:
                pending.cancel()
        self._timer = self._check = None

    def _deadline(self) -> float | None:
        deadlines = [self.clock.fails_at, self.clock.warns_at]
        if self._someone_left and self._may_have_left_early():
            deadlines.append(max(self.clock.since, self._early_exit_checked_at) + hang_rules.EARLY_EXIT_WAIT)
        node, deadline = self._placement.node, min(filter(None, deadlines), default=None)
        return deadline and deadline + bool(node) * _STAGGER + node * _STAGGER_EACH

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
        samples = await self._sample_all_nodes(stacks=False)
        now = self._early_exit_checked_at = time.monotonic()
        clock.reset(hang_rules.last_progress(samples, clock.since, now))
        if (suspicion := hang_rules.suspicion_of(clock, samples, now)) is None:
            return
        samples = await self._sample_all_nodes(stacks=True)
        now = self._early_exit_checked_at = time.monotonic()
        conclusion = hang_rules.conclude(suspicion, clock, samples, now, self._debugging)
        self._debugging = any(each.debugging for each in samples)
        if conclusion.is_explained:
            clock.reset(now)
        if conclusion.response is not hang_rules.Response.NONE:
            news = self._describe(samples, now - suspicion.since, conclusion.response)
            self._peers.tell("stillness", **news)
            await self._on_finding(msgspec.to_builtins(news))

    async def _sample_all_nodes(self, stacks: bool) -> list[NodeSample]:
        """This node's first. Empty if some node does not answer."""
        own, answers = await asyncio.gather(self._sample(stacks), self._peers.ask("glimpse", stacks=stacks))
        others = [msgspec.convert(answer, NodeSample) for answer in answers.values() if answer]
        if snapshots := [each for other in others for rank in other.rank_states for each in rank.snapshots[:1]]:
            await self._inspector.read_source(snapshots)
        return [own, *others] if len(answers) >= len(self._peers.others) else []

    async def _on_sample_wanted(self, details: Details) -> NodeSample:
        self._early_exit_checked_at = time.monotonic() + _STAGGER
        return await self._sample(bool(details.get("stacks")))

    async def _sample(self, stacks: bool) -> NodeSample:
        ranks = self._ranks()
        running = [member for member in ranks if member.tree.status is None]
        sample = NodeSample(
            still_for=time.monotonic() - self.clock.since if running else math.inf,
            held_back=self._closed or any(stream.paused for member in running for stream in member.streams),
            all_exiting=all(member.reports.script.is_exiting for member in running),
            someone_is_done=any(each.tree.status == 0 or each.reports.script.is_exiting for each in ranks),
            tallies=tuple({each.reports.tally for each in ranks}),
            leavers=tuple({each.reports.tally for each in ranks if each.tree.status == 0}),
        )
        if not stacks:
            return sample
        working = await self._working(running)
        snapshots = await self._inspector.snapshots(each for each in self._members.values() if each.role.in_group)
        self._rank_states = {member.unit: rank_state_of(member, snapshots, self._framework) for member in running}
        return replace(
            sample,
            debugging=any(each.is_in_debugger for each in snapshots),
            preparing=any(not self._rank_states[unit].in_collective for unit in working),
            rank_states=tuple(
                replace(each, unit=self._placement.in_job(each.unit)) for each in self._rank_states.values()
            ),
            identities=tuple(member.identity for member in running),
        )

    async def _working(self, ranks: list[Member]) -> list[UnitId]:
        """Those that compute or move data. It is measured only where it could prevent a timeout during start-up."""
        clock, since = self.clock, self.clock.since
        if not (self._settings.hang_timeout and clock.has_framework and clock.may_be_starting):
            return []
        before = {each: activity_of(each.tree.pid) for each in ranks if each.tree.pid}
        await asyncio.sleep(_ACTIVITY_SAMPLE)
        return [
            each.unit
            for each, earlier in before.items()
            if clock.since != since or activity_of(each.tree.pid).shows_work_since(earlier)
        ]

    def _describe(self, samples: list[NodeSample], seconds: float, response: hang_rules.Response) -> dict[str, object]:
        rank_states = [rank_state for each in samples for rank_state in each.rank_states]
        identities = [identity for each in samples for identity in each.identities]
        finding = None if response is hang_rules.Response.FAIL_ON_EARLY_EXIT else find_holdout(rank_states)
        shown = [each.snapshots[0] for each in rank_states if each.snapshots]
        if finding and finding.in_loader and finding.snapshot:
            shown.append(finding.snapshot)
        record = j.GroupStill(
            process=identities[[each.unit for each in rank_states].index(finding.unit)] if finding else None,
            seconds=seconds,
            usual_step=self.clock.usual_gap,
            reason=finding.reason if finding else None,
            stacks=fold(shown, main_only=True)[:_MOST_STACKS],
        )
        to_fail = None if response is hang_rules.Response.WARN else (finding or rank_states[0]).unit
        return {"entry": fields_of(record), "to_fail": to_fail}

    async def _on_finding(self, news: Details) -> None:
        """From this node's own check, or from another node's."""
        if self._closed and not news["to_fail"]:
            return
        self._journal.record(from_fields(j.GroupHung if news["to_fail"] else j.GroupStill, news["entry"]))
        self.clock.note_warning()
        if not news["to_fail"]:
            return
        self.clock.reset(time.monotonic())
        ranks = self._sampled = [member for member in self._ranks() if member.unit in self._rank_states]
        for member in ranks:
            member.rank_state = self._rank_states[member.unit]
        for member in ranks:
            if list(self._placement.in_job(member.unit)) == list(news["to_fail"]) and not self._closed:
                self.failed_for_hang = member.owner, news["entry"]["seconds"]
                self._post(ev.Faulted(member.owner))
                if not self._closed:
                    # The group goes on, since the role restarts itself or is ignored.
                    self._forget_hang()

    def _ranks(self) -> list[Member]:
        return with_inner_ranks(member for member in self._members.values() if member.role.kind is Kind.RANK)

    def _may_have_left_early(self) -> bool:
        tallies = {each.reports.tally for each in self._ranks()}
        leavers = {each.reports.tally for each in self._ranks() if each.tree.status == 0}
        return hang_rules.may_have_left_early(leavers, tallies, bool(self._peers.others))
