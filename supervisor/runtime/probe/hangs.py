"""Watching the group for stillness: a warning by default, a failure with the user's limit or with proof."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...core.diagnosis.holdout import Standing, awaits_a_step, find_holdout
from ...core.health.progress import Counts, Stillness
from ...core.records import events as ev
from ...core.records.evidence import Tally
from ...core.records.identity import UnitId
from ...core.records.placement import Placement
from ...core.records.probe_messages import Hello
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...report.stacks import fold
from ...system.activity import activity_of
from ..journal import Journal
from ..peers import Details, Peers
from ..processes.inner_ranks import opened
from ..processes.member import Member
from .inspector import Inspector, standing_of

#: How long all remaining ranks must wait in a collective that a departed rank never joined.
_DESERTED = 5.0
#: A timer this late means that we were suspended, and the job with us.
_OVERSLEPT = 2.0
_MOST_STACKS = 64
#: How long a group that may be starting up is watched for signs of work.
_WORK_LOOK = 0.5


#: The first node looks first, and tells the others what it finds.
_STAGGER, _STAGGER_EACH = 1.5, 0.02


class Glimpse(Struct, frozen=True, kw_only=True):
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
    standings: tuple[Standing, ...] = ()
    identities: tuple[dict[str, Any], ...] = ()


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
        peers.handlers.update(glimpse=self._on_glimpse_wanted, stillness=self._on_finding)

    def begin(self, placement: Placement) -> None:
        self.close()
        self.stillness = Stillness(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        #: Set when this watch fails a unit: that unit, and how long the group had been still.
        self.alarm: tuple[UnitId, float] | None = None
        self._placement = placement
        self._closed = self._progressed = self._debugging = self._someone_left = False
        self._desertion_ruled_out_at = 0.0
        self._standings: dict[UnitId, Standing] = {}
        self._started: set[UnitId] = set()
        #: The ranks that were given a standing by the last alarm.
        self._marked: list[Member] = []

    def on_start(self, member: Member) -> None:
        if member.role.kind is Kind.RANK and member.unit in self._started:
            self._start_over()
        self._started.add(member.unit)

    def on_hello(self, member: Member, hello: Hello) -> None:
        """Under a shell, one program may follow another."""
        told = member.testimony
        follows = told.trainer is not None and told.trainer not in told.callers
        if member.role.kind is Kind.RANK and hello.program and not hello.again and follows and len(told.programs) == 1:
            self._start_over()

    def _start_over(self) -> None:
        """A new program has a start-up of its own, and what was found out about the last one is void."""
        if self._closed:
            return
        self.close()
        self._withdraw_alarm()
        has_framework = self.stillness.has_framework
        self.stillness = Stillness(time.monotonic(), self._settings.hang_timeout, self._settings.hang_warning)
        self.stillness.has_framework, self._standings, self._closed = has_framework, {}, False
        self._set_timer()

    def _withdraw_alarm(self) -> None:
        for member in self._marked:
            member.standing = None
        self.alarm, self._marked = None, []

    def on_counts(self, before: Counts, after: Counts) -> None:
        self.stillness.on_counts(time.monotonic(), before, after)
        if after.position != before.position and not self._closed:
            self._withdraw_alarm()
        if self.stillness.counted and not self._progressed:
            self._progressed = True
            self._journal.record("group_progressed")
            self._post(ev.Progressed())
        self._set_timer()

    def on_output(self, member: Member, data: bytes) -> None:
        if data and self.stillness.may_be_starting:
            member.testimony.lines += data.count(b"\n", 0, 4096) or data.count(b"\r", 0, 4096)
            self.stillness.on_output(time.monotonic(), member.testimony.lines)
            self._set_timer()

    def on_framework(self) -> None:
        self.stillness.has_framework = True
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
        deadlines = [self.stillness.fails_at, self.stillness.warns_at]
        if self._someone_left and self._may_be_deserted():
            deadlines.append(max(self.stillness.since, self._desertion_ruled_out_at) + _DESERTED)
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
            self.stillness.excuse(now)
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
        stillness = self.stillness
        glimpses = await self._survey(stacks=False)
        now = self._desertion_ruled_out_at = time.monotonic()
        if not glimpses or any(each.held_back for each in glimpses) or all(each.all_exiting for each in glimpses):
            stillness.excuse(now)
            return
        # Progress anywhere is progress.
        stillness.excuse(max([stillness.since, *(now - each.still_for for each in glimpses[1:])]))
        since = stillness.since
        # Settled now, since the signal that takes a stack can jog a process that is held in native code.
        timed_out = stillness.fails_at is not None and stillness.fails_at <= now
        warns = stillness.warns_at is not None and stillness.warns_at <= now
        if not (timed_out or warns or (now - since >= _DESERTED and _is_deserted(glimpses))):
            return
        glimpses = await self._survey(stacks=True)
        now = self._desertion_ruled_out_at = time.monotonic()
        was_debugging, self._debugging = self._debugging, any(each.debugging for each in glimpses)
        waiting = [standing.in_collective for each in glimpses for standing in each.standings]
        # A rank that only works longer than its peers is left alone.
        outlasts = any(each.someone_is_done for each in glimpses) and not any(waiting)
        if not waiting or outlasts or (stillness.since != since and not timed_out) or was_debugging or self._debugging:
            stillness.excuse(now)
            return
        deserted = now - since >= _DESERTED and all(waiting) and _is_deserted(glimpses)
        if timed_out and not deserted and _is_preparing(glimpses):
            timed_out, warns = False, bool(self._settings.hang_warning) and not stillness.has_warned
            stillness.excuse(now)
        if timed_out or deserted or warns:
            news = self._describe(glimpses, now - since, hung=timed_out or deserted, deserted=deserted)
            self._peers.tell("stillness", **news)
            await self._on_finding(msgspec.to_builtins(news))

    async def _survey(self, stacks: bool) -> list[Glimpse]:
        """This node's first. Empty if some node is silent, which is for the node timeout to judge."""
        own, answers = await asyncio.gather(self._glimpse(stacks), self._peers.ask("glimpse", stacks=stacks))
        others = [msgspec.convert(answer, Glimpse) for answer in answers.values() if answer]
        return [own, *others] if len(answers) >= len(self._peers.others) else []

    async def _on_glimpse_wanted(self, details: Details) -> Glimpse:
        self._desertion_ruled_out_at = time.monotonic() + _STAGGER
        return await self._glimpse(bool(details.get("stacks")))

    async def _glimpse(self, stacks: bool) -> Glimpse:
        ranks = self._ranks()
        running = [member for member in ranks if member.tree.status is None]
        glimpse = Glimpse(
            still_for=time.monotonic() - self.stillness.since if running else math.inf,
            held_back=self._closed or any(stream.paused for member in running for stream in member.streams),
            all_exiting=all(member.testimony.is_exiting for member in running),
            someone_is_done=any(each.tree.status == 0 or each.testimony.is_exiting for each in ranks),
            tallies=tuple({each.testimony.tally for each in ranks}),
            leavers=tuple({each.testimony.tally for each in ranks if each.tree.status == 0}),
        )
        if not stacks:
            return glimpse
        working = await self._working(running)
        snapshots = await self._inspector.snapshots(each for each in self._members.values() if each.role.in_group)
        self._standings = {member.unit: standing_of(member, snapshots, self._framework) for member in running}
        return replace(
            glimpse,
            debugging=any(each.is_in_debugger for each in snapshots),
            preparing=any(not self._standings[unit].in_collective for unit in working),
            standings=tuple(replace(each, unit=self._placement.in_job(each.unit)) for each in self._standings.values()),
            identities=tuple(member.identity for member in running),
        )

    async def _working(self, ranks: list[Member]) -> list[UnitId]:
        """Those that are at work, if that could be a framework's start-up and would save the group."""
        stillness, since = self.stillness, self.stillness.since
        if not (self._settings.hang_timeout and stillness.has_framework and stillness.may_be_starting):
            return []
        before = {each: activity_of(each.tree.pid) for each in ranks if each.tree.pid}
        await asyncio.sleep(_WORK_LOOK)
        return [
            each.unit
            for each, earlier in before.items()
            if stillness.since != since or activity_of(each.tree.pid).shows_work_since(earlier)
        ]

    def _describe(self, glimpses: list[Glimpse], seconds: float, hung: bool, deserted: bool) -> dict[str, object]:
        standings = [standing for each in glimpses for standing in each.standings]
        identities = [identity for each in glimpses for identity in each.identities]
        finding = None if deserted else find_holdout(standings)
        shown = [each.snapshots[0] for each in standings if each.snapshots]
        if finding and finding.in_loader and finding.snapshot:
            shown.append(finding.snapshot)
        entry = {
            **(identities[[each.unit for each in standings].index(finding.unit)] if finding else {}),
            "seconds": seconds,
            "usual_step": self.stillness.usual_gap,
            "reason": finding.reason if finding else None,
            "stacks": fold(shown, main_only=True)[:_MOST_STACKS],
        }
        return {"entry": entry, "to_fail": (finding or standings[0]).unit if hung else None}

    async def _on_finding(self, news: Details) -> None:
        """From this node's own look, or from another's."""
        if self._closed and not news["to_fail"]:
            return
        self._journal.record("group_hung" if news["to_fail"] else "group_still", **news["entry"])
        self.stillness.note_warning()
        if not news["to_fail"]:
            return
        self.stillness.excuse(time.monotonic())
        ranks = self._marked = [member for member in self._ranks() if member.unit in self._standings]
        for member in ranks:
            member.standing = self._standings[member.unit]
        for member in ranks:
            if list(self._placement.in_job(member.unit)) == list(news["to_fail"]) and not self._closed:
                self.alarm = member.owner, news["entry"]["seconds"]
                self._post(ev.Faulted(member.owner))
                if not self._closed:
                    # The group goes on, since the role restarts itself or is ignored.
                    self._withdraw_alarm()

    def _ranks(self) -> list[Member]:
        return opened(member for member in self._members.values() if member.role.kind is Kind.RANK)

    def _may_be_deserted(self) -> bool:
        tallies = {each.testimony.tally for each in self._ranks()}
        leavers = {each.testimony.tally for each in self._ranks() if each.tree.status == 0}
        return any(
            each.missed_one_of(tallies) or (self._peers.others and each.left_after is not None) for each in leavers
        )


def _is_preparing(glimpses: list[Glimpse]) -> bool:
    standings = (standing for each in glimpses for standing in each.standings)
    return any(each.preparing for each in glimpses) and not any(map(awaits_a_step, standings))


def _is_deserted(glimpses: list[Glimpse]) -> bool:
    tallies = {tally for each in glimpses for tally in each.tallies}
    return any(leaver.missed_one_of(tallies) for each in glimpses for leaver in each.leavers)
