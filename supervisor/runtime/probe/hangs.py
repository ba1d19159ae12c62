"""Watching the group for stillness: a warning by default, a failure with the user's limit or with proof."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ...core.diagnosis.holdout import RankState, awaits_a_step, find_holdout
from ...core.health.progress import Counts, ProgressClock
from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.evidence import Tally
from ...core.records.identity import UnitId
from ...core.records.journal_format import ProcessName, fields_of, from_fields
from ...core.records.placement import Placement
from ...core.records.probe_messages import Hello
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

#: How long all remaining ranks must wait in a collective that a departed rank never joined.
_DESERTED = 5.0
#: A timer this late means that we were suspended, and the job with us.
_OVERSLEPT = 2.0
_MOST_STACKS = 64
#: How long a group that may be starting up is watched for signs of work.
_WORK_LOOK = 0.5


#: The first node looks first, and tells the others what it finds.
_STAGGER, _STAGGER_EACH = 1.5, 0.02


class NodeSample(Struct, frozen=True, kw_only=True):
    """One node's ranks at one moment."""

    still_for: float
    #: Its output is not being taken, or it is already being stopped.
    held_back: bool
    all_exiting: bool
    someone_is_done: bool
    tallies: tuple[Tally, ...]
    #: Of the ranks that have exited 0.
    leavers: tuple[Tally, ...]
    # The rest only if stacks were taken.
    debugging: bool = False
    #: It may be starting up, and a rank outside any collective is computing or moving data.
    preparing: bool = False
    #: With units numbered across the job.
    rank_states: tuple[RankState, ...] = field(default=(), name="standings")
    identities: tuple[ProcessName, ...] = ()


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
        peers.handlers.update(glimpse=self._on_sample_wanted, stillness=self._on_finding)

    def begin(self, placement: Placement) -> None:
        self.close()
        self.clock = ProgressClock(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        #: Set when this watch fails a unit: that unit, and how long the group had been still.
        self.alarm: tuple[UnitId, float] | None = None
        self._placement = placement
        self._closed = self._progressed = self._debugging = self._someone_left = False
        self._desertion_ruled_out_at = 0.0
        self._rank_states: dict[UnitId, RankState] = {}
        self._started: set[UnitId] = set()
        #: The ranks that were given a standing by the last alarm.
        self._marked: list[Member] = []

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
        """A new program has a start-up of its own, and what was found out about the last one is void."""
        if self._closed:
            return
        self.close()
        self._withdraw_alarm()
        has_framework = self.clock.has_framework
        self.clock = ProgressClock(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        self.clock.has_framework, self._rank_states, self._closed = has_framework, {}, False
        self._set_timer()

    def _withdraw_alarm(self) -> None:
        for member in self._marked:
            member.rank_state = None
        self.alarm, self._marked = None, []

    def on_counts(self, before: Counts, after: Counts) -> None:
        self.clock.on_counts(time.monotonic(), before, after)
        if after.position != before.position and not self._closed:
            self._withdraw_alarm()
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
        if self._someone_left and self._may_be_deserted():
            deadlines.append(max(self.clock.since, self._desertion_ruled_out_at) + _DESERTED)
        node, deadline = self._placement.node, min(filter(None, deadlines), default=None)
        return deadline and deadline + bool(node) * _STAGGER + node * _STAGGER_EACH

    def _set_timer(self) -> None:
        """A timer that is too early is left alone: it finds that out when it fires."""
        if self._closed or self._check or (deadline := self._deadline()) is None:
            return
        if self._timer is None or deadline < self._due:
            if self._timer:
                self._timer.cancel()
            self._due = max(deadline, time.monotonic()) + 0.002
            self._timer = asyncio.get_running_loop().call_later(self._due - time.monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, now = None, time.monotonic()
        if now - self._due > _OVERSLEPT:
            self.clock.reset(now)
        if (deadline := self._deadline()) is not None and deadline <= now:
            self._check = asyncio.ensure_future(self._look())
        self._set_timer()

    async def _look(self) -> None:
        try:
            await self._examine()
        except Exception:
            self._closed = True
            raise
        self._check = None
        self._set_timer()

    async def _examine(self) -> None:
        clock = self.clock
        samples = await self._sample_all_nodes(stacks=False)
        now = self._desertion_ruled_out_at = time.monotonic()
        if not samples or any(each.held_back for each in samples) or all(each.all_exiting for each in samples):
            clock.reset(now)
            return
        # Progress anywhere is progress.
        clock.reset(max([clock.since, *(now - each.still_for for each in samples[1:])]))
        since = clock.since
        # Settled now, since the signal that takes a stack can jog a process that is held in native code.
        timed_out = clock.fails_at is not None and clock.fails_at <= now
        warns = clock.warns_at is not None and clock.warns_at <= now
        if not (timed_out or warns or (now - since >= _DESERTED and _is_deserted(samples))):
            return
        samples = await self._sample_all_nodes(stacks=True)
        now = self._desertion_ruled_out_at = time.monotonic()
        was_debugging, self._debugging = self._debugging, any(each.debugging for each in samples)
        waiting = [rank_state.in_collective for each in samples for rank_state in each.rank_states]
        # A rank that only works longer than its peers is left alone.
        outlasts = any(each.someone_is_done for each in samples) and not any(waiting)
        if not waiting or outlasts or (clock.since != since and not timed_out) or was_debugging or self._debugging:
            clock.reset(now)
            return
        deserted = now - since >= _DESERTED and all(waiting) and _is_deserted(samples)
        if timed_out and not deserted and _is_preparing(samples):
            timed_out, warns = False, bool(self._settings.hang_warning) and not clock.has_warned
            clock.reset(now)
        if timed_out or deserted or warns:
            news = self._describe(samples, now - since, hung=timed_out or deserted, deserted=deserted)
            self._peers.tell("stillness", **news)
            await self._on_finding(msgspec.to_builtins(news))

    async def _sample_all_nodes(self, stacks: bool) -> list[NodeSample]:
        """This node's first. Empty if some node is silent, which is for the node timeout to judge."""
        own, answers = await asyncio.gather(self._sample(stacks), self._peers.ask("glimpse", stacks=stacks))
        others = [msgspec.convert(answer, NodeSample) for answer in answers.values() if answer]
        return [own, *others] if len(answers) >= len(self._peers.others) else []

    async def _on_sample_wanted(self, details: Details) -> NodeSample:
        self._desertion_ruled_out_at = time.monotonic() + _STAGGER
        return await self._sample(bool(details.get("stacks")))

    async def _sample(self, stacks: bool) -> NodeSample:
        ranks = self._ranks()
        running = [member for member in ranks if member.tree.status is None]
        sample = NodeSample(
            still_for=time.monotonic() - self.clock.since if running else math.inf,
            held_back=self._closed or any(stream.paused for member in running for stream in member.streams),
            all_exiting=all(member.reports.is_exiting for member in running),
            someone_is_done=any(each.tree.status == 0 or each.reports.is_exiting for each in ranks),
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
        """Those that are at work, if that could be a framework's start-up and would save the group."""
        clock, since = self.clock, self.clock.since
        if not (self._settings.hang_timeout and clock.has_framework and clock.may_be_starting):
            return []
        before = {each: activity_of(each.tree.pid) for each in ranks if each.tree.pid}
        await asyncio.sleep(_WORK_LOOK)
        return [
            each.unit
            for each, earlier in before.items()
            if clock.since != since or activity_of(each.tree.pid).shows_work_since(earlier)
        ]

    def _describe(self, samples: list[NodeSample], seconds: float, hung: bool, deserted: bool) -> dict[str, object]:
        rank_states = [rank_state for each in samples for rank_state in each.rank_states]
        identities = [identity for each in samples for identity in each.identities]
        finding = None if deserted else find_holdout(rank_states)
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
        return {"entry": fields_of(record), "to_fail": (finding or rank_states[0]).unit if hung else None}

    async def _on_finding(self, news: Details) -> None:
        """From this node's own look, or from another's."""
        if self._closed and not news["to_fail"]:
            return
        self._journal.record(from_fields(j.GroupHung if news["to_fail"] else j.GroupStill, news["entry"]))
        self.clock.note_warning()
        if not news["to_fail"]:
            return
        self.clock.reset(time.monotonic())
        ranks = self._marked = [member for member in self._ranks() if member.unit in self._rank_states]
        for member in ranks:
            member.rank_state = self._rank_states[member.unit]
        for member in ranks:
            if list(self._placement.in_job(member.unit)) == list(news["to_fail"]) and not self._closed:
                self.alarm = member.owner, news["entry"]["seconds"]
                self._post(ev.Faulted(member.owner))
                if not self._closed:
                    # The group goes on, since the role restarts itself or is ignored.
                    self._withdraw_alarm()

    def _ranks(self) -> list[Member]:
        return with_inner_ranks(member for member in self._members.values() if member.role.kind is Kind.RANK)

    def _may_be_deserted(self) -> bool:
        tallies = {each.reports.tally for each in self._ranks()}
        leavers = {each.reports.tally for each in self._ranks() if each.tree.status == 0}
        return any(
            each.missed_one_of(tallies) or (self._peers.others and each.left_after is not None) for each in leavers
        )


def _is_preparing(samples: list[NodeSample]) -> bool:
    rank_states = (rank_state for each in samples for rank_state in each.rank_states)
    return any(each.preparing for each in samples) and not any(map(awaits_a_step, rank_states))


def _is_deserted(samples: list[NodeSample]) -> bool:
    tallies = {tally for each in samples for tally in each.tallies}
    return any(leaver.missed_one_of(tallies) for each in samples for leaver in each.leavers)
