"""A rank's commits: when to copy its state, and into which slot."""

from __future__ import annotations

import json
import os
from time import monotonic

from .. import channel, checkpoints, sigterm
from . import slot_format, supervisor_calls
from . import table as t
from .arrays import Array, CannotKeep
from .contents import Contents, without_gradients
from .copying import Copier, GpuCopy
from .group import Group
from .pace import Pace
from .resuming import resume
from .slot import Layout, Slot
from .slot_format import Key
from .view import UNFIT, View, slot_to_write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

#: How long a commit waits: for a rank of this node to end its copy; for news from the other nodes; at a stop.
_COPY_WAIT, _NEWS_WAIT, _LAST_WAIT = 1.0, 0.1, 5.0
#: SIGTERM waits for the next commit for this many seconds, and this many usual steps.
_HOLD_SECONDS, _HOLD_STEPS = 2.0, 3


class Keeper:
    """`offer` and `descriptors` are the supervisor's answer to `state_wanted`."""

    def __init__(self, contents: Contents, offer: Any, descriptors: Sequence[int], step: int) -> None:
        self.contents = contents
        self.step = step
        self._offer = offer
        self._group = Group(descriptors[0], offer["row"], offer["has_other_nodes"])
        os.close(descriptors[0])
        self._slots = [Slot(each) for each in descriptors[1:]]
        self._held = [self._group.row[t.SLOTS], self._group.row[t.SLOTS + 1]]
        self._lineage: int = offer["lineage"]
        self._copier = Copier()
        self._layout: Layout | None = None
        #: A copy from the GPU that has not been waited for yet: its slot, its step, and what is queued.
        self._unfinished: tuple[int, int, GpuCopy] | None = None
        self._may_overlap = self._may_wait_for_news = True
        self._is_open, self._is_committing = True, False
        self._committed_at, self._step_time, self._stopping_since = monotonic(), 0.0, 0.0
        self._pace = Pace(offer["interval"], 0, step, self._committed_at)
        contents.before_step = lambda: self._guarded(self._finish_copy)

    def start(self) -> bool:
        """Returns whether the state has been restored."""
        offer, restored = self._offer, False
        if offer["resume"]:
            with without_gradients():
                slot = self._slots[self._held[1] == offer["resume"]]
                refusal = resume(self.contents, slot, self._group, offer, self.step)
            if restored := not refusal:
                self.step = offer["resume"]
                channel.send("state_resumed")
            else:
                self._lineage = offer["origin"] if refusal == UNFIT else self._lineage
                self._empty(0)
                self._empty(1)
                channel.send("state_refused", superseded=refusal != UNFIT)
        self._committed_at = monotonic()
        self._pace = Pace(offer["interval"], offer["earlier_interval"] * restored, self.step, self._committed_at)
        self._group.row[t.POSITION], self._group.row[t.INTERVAL] = self.step, self._pace.interval
        self._group.announce()
        checkpoints.last_commit_is_due = self.holds_sigterm
        return restored

    def commit(self, step: int) -> None:
        self._is_committing = True
        try:
            self._guarded(lambda: self._commit(step))
        finally:
            self._is_committing = False
        if self._stopping_since:
            sigterm.raise_if_held()

    def _guarded(self, action: Any) -> None:
        try:
            if self._is_open:
                action()
        except Exception as error:
            self._group.row[t.OFF] = 1
            report_off(error)
            self.close()

    def _commit(self, step: int) -> None:
        began, group, before = monotonic(), self._group, self.step
        self.step, self._step_time = step, began - self._committed_at
        self._finish_copy()
        interval, is_stopping, is_off = group.wishes()
        if is_off:
            self.close()
            return
        is_due = is_stopping or not interval or step // interval != before // interval
        if is_due and step > max(self._held) and (index := self._free_slot(is_stopping)) is not None:
            with without_gradients():
                allocating = self._copy(index, step, may_overlap=not is_stopping)
            self._pace.on_copy(step, began, ended := monotonic(), ended - began - allocating)
        else:
            self._pace.on_step(step, began)
        group.row[t.INTERVAL], group.row[t.POSITION] = self._pace.interval, step
        self.contents.forget_steps()
        if is_due:
            group.announce()
        if is_stopping:
            group.wait_until(lambda view: self._is_settled(step, view), _LAST_WAIT)
        self._committed_at = monotonic()

    def _is_settled(self, step: int, view: View) -> bool:
        return step in view.safe or not view.may_become_safe(step) or self._group.table.mode > t.FLUSHING

    def _free_slot(self, is_stopping: bool) -> int | None:
        group, newest = self._group, max(self._held)
        if slot_to_write(self._held, group.view()) is not None:
            self._may_wait_for_news = True
        elif limit := _LAST_WAIT if is_stopping else self._time_to_wait(newest):
            self._may_wait_for_news = group.wait_until(lambda view: self._is_settled(newest, view), limit)
        index = slot_to_write(self._held, group.view()) if group.table.mode <= t.FLUSHING else None
        if index is not None and all(self._held) and group.has_other_nodes:
            self._pace.on_outcome(became_safe=self._held[index] != newest)
        return index

    def _time_to_wait(self, newest: int) -> float:
        """A rank never waits for one that is behind it. It goes on, and copies a later step."""
        table = self._group.table
        if not all(newest in table.view_of(index).viable for index in range(len(table.rows))):
            return 0
        return (
            _NEWS_WAIT * (self._pace.is_fixed and self._may_wait_for_news)
            if self._group.has_other_nodes
            else _COPY_WAIT
        )

    def _copy(self, index: int, step: int, may_overlap: bool) -> float:
        """Returns the seconds that it took to get memory, which later copies will not need."""
        trees, found = self.contents.read()
        layout = self._layout = self._layout if self._layout and self._layout.fits(found) else Layout(found)
        slot, header = self._slots[index], layout.header(self._metadata(step, trees))
        began = monotonic()
        self._empty(index)
        self._group.row[t.SLOTS + index] = -step
        self._make_room(slot, slot.size_needed(header, layout), found)
        allocating = monotonic() - began
        has_gpu = any(getattr(each.source, "is_cuda", False) for each in found)
        overlapping = self.contents.fixed_until_next_step() if has_gpu and may_overlap and self._may_overlap else set()
        queued = self._copier.copy(found, slot.lay_out(header, layout, found), overlapping)
        self._unfinished = index, step, queued or GpuCopy()
        if not overlapping:
            self._finish_copy(is_late=False)
        return allocating

    def _metadata(self, step: int, trees: object) -> dict[str, str]:
        numbers = {"step": step, "rank": self._offer["rank"], "world_size": self._offer["world"]}
        return {
            "format": "pt",
            "version": slot_format.VERSION,
            **{name: str(number) for name, number in numbers.items()},
            "trees": json.dumps(trees, separators=(",", ":")),
            "signature": self.contents.signature_text,
        }

    def _make_room(self, slot: Slot, size: int, found: Sequence[Array]) -> None:
        if size > len(slot.memory):
            if size > slot.file_size and not supervisor_calls.ask("state_room_wanted", size=size)[0]:
                raise CannotKeep("")
            self._copier.unpin(slot)
            slot.map(size)
        self._copier.pin(slot, slot.memory, found)

    def _finish_copy(self, is_late: bool = True) -> None:
        if self._unfinished is None:
            return
        (index, step, queued), self._unfinished, began = self._unfinished, None, monotonic()
        if queued.finish():
            self._slots[index].seal(Key(self._offer["origin"], step, self._lineage))
            self._held[index] = self._group.row[t.SLOTS + index] = step
        else:
            self._may_overlap = False
            self._empty(index)
        if is_late:
            self._pace.add_cost(monotonic() - began)
            self._group.announce()

    def _empty(self, index: int) -> None:
        self._held[index] = self._group.row[t.SLOTS + index] = 0
        self._slots[index].clear()

    def holds_sigterm(self) -> bool:
        """Whether SIGTERM should wait for a commit, since steps that are done would otherwise be lost."""
        group = self._group
        is_wanted = self._offer["is_written_at_a_stop"] or group.table.mode == t.FLUSHING
        if not (self._is_open and is_wanted) or group.table.mode > t.FLUSHING:
            return False
        if not group.row[t.STOPPING]:
            group.row[t.STOPPING], self._stopping_since = 1, monotonic()
            group.announce()
        view, usual_step = group.view(), max(self._pace.step_time, self._step_time)
        if max(view.reach, self.step) in view.safe:
            return False
        return self._is_committing or monotonic() < self._stopping_since + _HOLD_SECONDS + _HOLD_STEPS * usual_step

    def stop_committing(self) -> None:
        """Training is over. What has been kept stays."""
        self._guarded(self._finish_copy)
        self.close()

    def close(self) -> None:
        self._is_open = False
        self.contents.close()
        if self._unfinished:
            self._unfinished[2].finish()
        for slot in self._slots:
            self._copier.unpin(slot)
            slot.close()


def report_off(error: Exception) -> None:
    """The supervisor has already said why, if the error has no message."""
    reason = str(error) if isinstance(error, CannotKeep) else f"{type(error).__name__}: {error}"
    channel.send("state_off", reason=reason[:2000])
