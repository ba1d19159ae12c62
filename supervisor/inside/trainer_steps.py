"""The step of a Trainer of Transformers or Lightning, which goes on from a checkpoint's. No step is slowed."""

from __future__ import annotations

import weakref

from . import progress
from .compat.other_libraries import FIT_LOOP, FIT_LOOP_BEGINS, FIT_LOOP_ENDS
from .patching import replace_method

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def follow_transformers(callbacks: Any) -> None:
    def on_begin(handler: object, args: object, state: Any, *_: object, **__: object) -> None:
        progress.follow(lambda: int(state.global_step))

    replace_method(callbacks.CallbackHandler, "on_train_begin", on_begin)
    replace_method(callbacks.CallbackHandler, "on_train_end", _on_end)


def follow_lightning(fit_loop: Any) -> None:
    def on_begin(loop: Any) -> None:
        # The trainer holds the model, whose memory the script may want back after an error.
        trainer = weakref.proxy(loop.trainer)
        progress.follow(lambda: int(trainer.global_step))

    replace_method(getattr(fit_loop, FIT_LOOP), FIT_LOOP_BEGINS, on_begin)
    replace_method(getattr(fit_loop, FIT_LOOP), FIT_LOOP_ENDS, _on_end)


def _on_end(*_: object, **__: object) -> None:
    progress.stop_following()
