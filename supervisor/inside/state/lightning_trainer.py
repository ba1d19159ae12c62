"""--keep-state for Lightning's Trainer.

It commits just before a batch is fetched, if an optimizer has stepped since the last commit. Lightning's own resume
starts the epoch's data again, so it is not used: the loop begins the kept epoch as usual, and is then moved on.
"""

from __future__ import annotations

import sys
import weakref

from ..compat import other_libraries as private
from ..compat.cpython.signals import c_signal, get_handler
from ..lightning_sigterm import DeferredHandler
from ..patching import replace_method, wrap_method
from . import data_place, generators, lightning_hooks
from .arrays import CannotKeep
from .keeper import report_off
from .kept_state import KeptState
from .parts import Part

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NOT_KEPT = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")

_running: _Run | None = None
#: For each loader, how its latest iterator began. `estimated_stepping_batches` makes one before the loop runs.
_starts: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def keep_state(module: Any) -> None:
    wrap_method(getattr(module, private.FIT_LOOP), "run", _fit)
    wrap_method(getattr(module, private.FIT_LOOP), "on_advance_end", _end_epoch)
    replace_method(module.CombinedLoader, "__iter__", _on_iterating)
    wrap_method(getattr(module, private.EPOCH_LOOP), "advance", _advance)


def _fit(run_loop: Callable[[Any], object], loop: Any) -> object:
    global _running
    trainer = loop.trainer
    if names := [each.__name__ for each in type(trainer.strategy).__mro__ if each.__name__ in _NOT_KEPT]:
        report_off(CannotKeep(f"--keep-state cannot keep Lightning's {names[0]}"))
        return run_loop(loop)
    run, outer = _Run(trainer), _running
    objects = {
        "model": trainer.lightning_module,
        "optimizers": list(trainer.optimizers),
        "schedules": [each.scheduler for each in trainer.lr_scheduler_configs],
        "trainer": run,
    }
    try:
        state = run.kept_state = KeptState(trainer.global_step, objects)
    except TypeError as error:
        report_off(CannotKeep(str(error)))
        return run_loop(loop)
    if state.restored:
        run.begin_kept_epoch()
    _running = run
    try:
        return run_loop(loop)
    finally:
        _running = outer
        state.close()
        _pass_sigterm_on()


def _on_iterating(loader: Any) -> None:
    _starts[loader] = {"is_first": loader not in _starts, "at_start": data_place.capture(loader.flattened)}
    if _running:
        _running.on_iterating(loader)


def _end_epoch(end_epoch: Callable[[Any], object], loop: Any) -> None:
    end_epoch(loop)
    if _running and _running.thing is loop.trainer:
        _running.last_epochs_metrics = dict(loop.trainer.callback_metrics)


def _advance(advance: Callable[[Any, Any], object], loop: Any, fetcher: Any) -> object:
    if _running and _running.thing is loop.trainer:
        _running.before_batch(fetcher)
        _pass_sigterm_on()
    return advance(loop, fetcher)


def _pass_sigterm_on() -> None:
    if isinstance(handler := get_handler(c_signal.SIGTERM), DeferredHandler):
        handler.after_commit()


class _Run(Part):
    """The Trainer's counters, its callbacks, and its place in the data."""

    places_tensors = may_hold_nans = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.kept_state: KeptState
        #: Before an epoch's first batch, asking for the metrics would compute some, perhaps with a collective.
        self.last_epochs_metrics: dict[str, object] = {}
        self._loaded: Any = None
        #: The generators as they were restored, until the next batch needs them.
        self._generators: dict[str, Any] | None = None
        #: The batches taken from the iterator, and the generators before it was made and before its first batch.
        self._place: dict[str, Any] = {}
        if (loader := private.train_loader_of(trainer.fit_loop)) in _starts:
            self.on_iterating(loader)

    def signature(self) -> dict[str, str]:
        return {".accumulate_grad_batches": str(self.thing.accumulate_grad_batches)}

    def snapshot(self) -> None:
        return None

    def load(self, state: Any) -> None:
        if state and self.thing.max_epochs not in (None, -1) and state["epoch"] >= self.thing.max_epochs:
            raise CannotKeep(f"it is in epoch {state['epoch']}, and max_epochs is {self.thing.max_epochs}")
        self._loaded = state

    def state(self) -> Any:
        trainer = self.thing
        if not self._place:
            return {}
        return {
            "epoch": trainer.current_epoch,
            "progress": private.progress_of(trainer.fit_loop),
            "metrics": dict(trainer.callback_metrics) if self._place["batches"] else self.last_epochs_metrics,
            "others": {name: each.state_dict() for name, each in self._stateful().items()},
            "added": lightning_hooks.capture(trainer),
            "place": self._place,
            "loaders": [each.state_dict() for each in self._stateful_loaders()],
        }

    def _stateful(self) -> dict[str, Any]:
        trainer = self.thing
        found = {"precision": trainer.precision_plugin, "data": trainer.datamodule}
        found |= {each.state_key: each for each in trainer.callbacks}
        return {name: each for name, each in found.items() if each is not None}

    def _stateful_loaders(self) -> list[Any]:
        """With no length, Lightning fetches a batch ahead, which their states would count as done."""
        loaders = private.train_loader_of(self.thing.fit_loop).flattened
        are_stateful = all(hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in loaders)
        return loaders if are_stateful and len(loaders) == 1 and data_place.has_length(loaders[0]) else []

    def begin_kept_epoch(self) -> None:
        self._generators = generators.capture()
        private.restore_progress(self.thing.fit_loop, self._loaded["progress"])
        progress = self.thing.fit_loop.epoch_progress
        for counts in (progress.total, progress.current):
            counts.ready, counts.started = counts.ready - 1, counts.started - 1
        self.thing.callback_metrics.update(self._loaded["metrics"])
        self._restore_others()

    def _restore_others(self) -> None:
        trainer, loaded = self.thing, self._loaded
        for name, each in self._stateful().items():
            if loaded["others"].get(name):
                each.load_state_dict(loaded["others"][name])
        lightning_hooks.restore(trainer, loaded["added"])

    def on_iterating(self, loader: Any) -> None:
        if loader is private.train_loader_of(self.thing.fit_loop) and self._generators is None:
            self._place = {"batches": 0, **_starts[loader]}

    def before_batch(self, fetcher: Any) -> None:
        trainer, loaders = self.thing, fetcher.combined_loader.flattened
        if self._generators is not None:
            # The hooks for the start of an epoch have run again, and may have reset something.
            private.restore_progress(trainer.fit_loop, self._loaded["progress"])
            self._restore_others()
            self._place, states, self._loaded = self._loaded["place"], self._loaded["loaders"], None
            if states and self._stateful_loaders():
                loaders[0].load_state_dict(states[0])
                iter(fetcher)
                fetcher.fetched += self._place["offset"] + self._place["batches"]
            else:
                self._replay(fetcher, loaders)
            generators.restore(self._generators)
            self._generators = None
        if "before_first" not in self._place:
            self._place["before_first"] = data_place.capture(loaders)
            # After a resume from Lightning's own checkpoint, the iterator starts in the middle of the epoch.
            self._place["offset"] = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._place["batches"] = trainer.fit_loop.epoch_loop.batch_progress.current.ready - self._place["offset"]
        if trainer.global_step > self.kept_state.step:
            self.kept_state.commit_at(trainer.global_step)

    def _replay(self, fetcher: Any, loaders: list[Any]) -> None:
        place, loader = self._place, loaders[0]
        is_plain = len(loaders) == 1 and type(loader) is sys.modules["torch.utils.data"].DataLoader
        skipped = (
            max(0, place["batches"] - 1) if is_plain and data_place.may_skip_unloaded(loader, place["batches"]) else 0
        )
        data_place.restore(loaders, place["at_start"])
        if getattr(loader, "persistent_workers", False):
            skipped = 0
            if place["is_first"]:
                data_place.draw_as_a_new_iterator(loader)
        with data_place.skipping(loader, skipped):
            iter(fetcher)
        data_place.restore(loaders, place["before_first"])
        fetcher.fetched += place["offset"] + skipped
        for _ in range(place["batches"] - skipped):
            next(fetcher)
