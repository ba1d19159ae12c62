"""Watching one attempt for stillness: a warning by default, a failure with the user's limit or with proof."""

import asyncio
import time
from collections.abc import Callable, Mapping

from ...core import events as ev
from ...core.hang import Finding, Standing, find_holdout
from ...core.progress import Counts, Stillness
from ...frameworks.base import Framework
from ...plan.model import Kind
from ...plan.settings import Settings
from ...report.stacks import fold
from ..journal import Journal
from ..member import Member
from .inspector import Inspector, standing_of

#: How long all remaining ranks must wait in a collective that a departed rank never joined.
_DESERTED = 5.0
#: A timer this late means that we were suspended, and the job with us.
_OVERSLEPT = 2.0


class HangWatch:
    def __init__(
        self,
        settings: Settings,
        framework: Framework,
        members: Mapping[ev.UnitId, Member],
        inspector: Inspector,
        journal: Journal,
        post: Callable[[ev.Event], None],
    ) -> None:
        self.stillness = Stillness(time.monotonic(), settings.hang_timeout, settings.hang_warning)
        #: Set when this watch fails a unit: that unit, and how long the group had been still.
        self.alarm: tuple[ev.UnitId, float] | None = None
        self._framework = framework
        self._members = members
        self._inspector = inspector
        self._journal = journal
        self._post = post
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._check: asyncio.Task[None] | None = None
        self._closed = False
        self._progressed = False
        self._debugging = False
        self._someone_left = False
        self._desertion_ruled_out_at = 0.0

    def on_counts(self, before: Counts, after: Counts) -> None:
        self.stillness.on_counts(time.monotonic(), before, after)
        if self.stillness.counted and not self._progressed:
            self._progressed = True
            self._journal.record("group_progressed")
            self._post(ev.Progressed())
        self._set_timer()

    def on_output(self, member: Member, data: bytes) -> None:
        if data and not self.stillness.counted:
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

    def _deadline(self) -> float | None:
        deadlines = [self.stillness.fails_at, self.stillness.warns_at]
        if self._someone_left and self._is_deserted():
            deadlines.append(max(self.stillness.since, self._desertion_ruled_out_at) + _DESERTED)
        return min(filter(None, deadlines), default=None)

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
        finally:
            self._check = None
        self._set_timer()

    async def _examine(self) -> None:
        stillness, since = self.stillness, self.stillness.since
        running = [member for member in self._ranks() if member.tree.status is None]
        held_back = any(stream.paused for member in running for stream in member.streams)
        if held_back or all(member.testimony.is_exiting for member in running):
            stillness.excuse(time.monotonic())
            return
        # Settled now, since the signal that takes a stack can jog a process that is held in native code.
        timed_out = stillness.fails_at is not None and stillness.fails_at <= time.monotonic()
        snapshots = await self._inspector.snapshots(each for each in self._members.values() if each.role.in_group)
        now = time.monotonic()
        was_debugging, self._debugging = self._debugging, any(each.is_in_debugger for each in snapshots)
        if (stillness.since != since and not timed_out) or was_debugging or self._debugging:
            stillness.excuse(now)
            return

        standings = [standing_of(member, snapshots, self._framework) for member in running]
        waiting = [each.in_collective for each in standings]
        finding = find_holdout(standings)
        deserted = now - since >= _DESERTED and all(waiting) and self._is_deserted()
        someone_is_done = any(each.tree.status == 0 or each.testimony.is_exiting for each in self._ranks())
        self._desertion_ruled_out_at = now
        if someone_is_done and not any(waiting):
            # A rank that only works longer than its peers is left alone.
            stillness.excuse(now)
        elif timed_out or deserted or (stillness.warns_at is not None and stillness.warns_at <= now):
            self._record(
                "group_hung" if timed_out or deserted else "group_still",
                standings,
                None if deserted else finding,
                now - since,
            )
            stillness.note_warning()
            if timed_out or deserted:
                for member, standing in zip(running, standings, strict=True):
                    member.standing = standing
                self.alarm = (finding.unit if finding else running[0].unit), now - since
                stillness.excuse(now)
                self._post(ev.Faulted(self.alarm[0]))

    def _record(self, event: str, standings: list[Standing], finding: Finding | None, seconds: float) -> None:
        shown = [each.snapshots[0] for each in standings if each.snapshots]
        if finding and finding.in_loader and finding.snapshot:
            shown.append(finding.snapshot)
        self._journal.record(
            event,
            **(self._members[finding.unit].identity if finding else {}),
            seconds=seconds,
            usual_step=self.stillness.usual_gap,
            reason=finding.reason if finding else None,
            stacks=fold(shown, main_only=True),
        )

    def _ranks(self) -> list[Member]:
        return [member for member in self._members.values() if member.role.kind is Kind.RANK]

    def _is_deserted(self) -> bool:
        ranks = self._ranks()
        return any(member.tree.status == 0 and missed_a_collective(member, ranks) for member in ranks)


def missed_a_collective(leaver: Member, ranks: list[Member]) -> bool:
    """Whether another rank has begun more collectives of the whole world than this one had when it left."""
    told = leaver.testimony
    peers = (each.testimony for each in ranks if each.testimony.groups_joined == told.groups_joined)
    return told.left_after is not None and any(peer.counts.world_collectives > told.left_after for peer in peers)
