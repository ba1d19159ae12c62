"""What `keep_state` returns."""

from __future__ import annotations

import operator
import os

from .. import channel, progress
from . import supervisor_calls
from .contents import Contents, without_gradients
from .keeper import Keeper, report_off
from .parts import parts_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


class KeptState:
    def __init__(self, step: int, objects: Mapping[str, object]) -> None:
        #: The steps that are done.
        self.step: int = operator.index(step)
        #: Whether they came from kept state.
        self.restored = False
        if self.step < 0:
            raise ValueError(f"step must not be negative, and is {step}")
        self._pid, self._keeper = os.getpid(), _start_keeping(self.step, objects)
        if self._keeper:
            self.restored = self._keeper.start()
            self.step = self._keeper.step
            progress.note_step(self.step)

    def commit(self) -> None:
        """Call on every rank after each step."""
        self.commit_at(self.step + 1)

    def commit_at(self, step: int) -> None:
        """For a loop that counts its own steps."""
        self.step = step
        if self._pid == os.getpid() and channel.descriptor() is not None:
            progress.heartbeat(step)
        if self._pid == os.getpid() and self._keeper:
            self._keeper.commit(step)

    def watch_optimizer(self, optimizer: Any) -> None:
        """For an optimizer that is kept inside another object, so that copies from a GPU can overlap with steps."""
        if self._keeper:
            self._keeper.contents.watch(optimizer)

    def close(self) -> None:
        """There will be no more commits. What has been kept stays."""
        if self._keeper:
            self._keeper.stop_committing()


def _start_keeping(step: int, objects: Mapping[str, object]) -> Keeper | None:
    parts = parts_of(objects)
    try:
        offer, descriptors = supervisor_calls.ask("state_wanted") if channel.connect() else (None, [])
        if offer is None:
            return None
        with without_gradients():
            return Keeper(Contents(parts), offer, descriptors, step)
    except Exception as error:
        report_off(error)
        return None
