"""Delaying Lightning's SIGTERM handler until a save has ended, or the kept state is up to date.

The handler broadcasts to the other ranks. During a save they are in a barrier, so it would deadlock or raise.
"""

from __future__ import annotations

import sys

from . import checkpoints, saves
from .compat.other_libraries import lightning_chained_handlers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def is_lightning_handler(handler: object) -> bool:
    """False if the script's own handler is among those that Lightning has chained."""
    if (parts := lightning_chained_handlers(handler)) is None:
        return False
    return all(str(getattr(each, "__module__", "")).startswith(_LIGHTNING) for each in (handler, *parts))


class DeferredHandler:
    """Calls the handler at once, or as the outermost save returns, which every rank does at the same point."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self._is_held = False
        self._awaiting_commit: int | None = None

    def after_commit(self) -> None:
        if (signum := self._awaiting_commit) is not None:
            self._awaiting_commit = None
            self(signum, None)

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if self._is_held:
            return
        if checkpoints.last_commit_is_due():
            self._awaiting_commit = signum
            return
        saving = [
            each for each in saves.walk_stack(frame) if saves.is_save(each.f_code.co_filename, each.f_code.co_name)
        ]
        if not saving:
            self.handler(signum, frame)
            return
        script_tracer = sys.gettrace()

        def on_event(save: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                self._is_held = False
                sys.settrace(script_tracer)
                self.handler(signum, save)
            return on_event

        self._is_held = True
        saving[-1].f_trace = on_event
        sys.settrace(lambda *_: None)
