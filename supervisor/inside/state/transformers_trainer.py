"""--keep-state for Transformers' Trainer.

It commits just before the Trainer fetches a step's batches, which is after the last step's evaluation and
checkpoint. To resume, it gives the Trainer a folder with nothing but its counters, and restores the rest itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import itertools
import json
import os
import sys
import tempfile

from ..compat.other_libraries import TRAINER_LOOP
from ..patching import wrap_method
from . import data_place, generators
from .arrays import CannotKeep
from .keeper import report_off
from .kept_state import KeptState
from .parts import Optimizer, Part

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_COUNTERS_FILE = "trainer_state.json"
#: With other values of these, the kept optimizer or place in the data would be wrong.
_SETTINGS = ("optim", "lr_scheduler_type", "per_device_train_batch_size", "gradient_accumulation_steps", "seed")
_NOT_KEPT = {
    "is_deepspeed_enabled": "DeepSpeed",
    "is_fsdp_enabled": "FSDP",
    "is_fsdp_xla_enabled": "FSDP",
    "is_distributed_loading_by_transformers": "a model that Transformers has sharded",
}


def keep_state(module: Any) -> None:
    wrap_method(module.Trainer, TRAINER_LOOP, _train)


def _train(loop: Callable[..., object], trainer: Any, *arguments: object, **keywords: Any) -> object:
    try:
        _check(trainer, keywords)
        own_step = _step_of(keywords["resume_from_checkpoint"])
    except Exception as error:
        report_off(error)
        return loop(trainer, *arguments, **keywords)
    run = _Run(trainer)
    state = run.kept_state = KeptState(own_step, {"model": trainer.model, "trainer": run})
    with contextlib.ExitStack() as stack:
        stack.callback(state.close)
        if state.restored:
            folder = keywords["resume_from_checkpoint"] = stack.enter_context(
                temporary := tempfile.TemporaryDirectory()
            )
            with open(os.path.join(folder, _COUNTERS_FILE), "w") as file:
                file.write(run.loaded["counters"])
            run.generators, run.remove_folder = generators.capture(), temporary.cleanup
        stack.enter_context(run.attached())
        return loop(trainer, *arguments, **keywords)


def _check(trainer: Any, keywords: dict[str, object]) -> None:
    for attribute, name in _NOT_KEPT.items():
        if getattr(trainer, attribute, False):
            raise CannotKeep(f"--keep-state cannot keep a Trainer with {name}")
    if trainer.args.auto_find_batch_size or keywords.get("trial") is not None:
        raise CannotKeep("--keep-state cannot keep a Trainer that searches for a batch size or for hyperparameters")
    if not hasattr(trainer, "get_batch_samples") or "resume_from_checkpoint" not in keywords:
        raise CannotKeep("--keep-state does not know this release of Transformers")


def _step_of(checkpoint: str | None) -> int:
    if checkpoint is None:
        return 0
    with open(os.path.join(checkpoint, _COUNTERS_FILE), encoding="utf-8") as file:
        return int(json.load(file)["global_step"])


class _Run(Part):
    """All of the Trainer but its model. Most of it is made after `keep_state`, so it is restored later."""

    places_tensors = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.kept_state: KeptState
        self.loaded: Any = None
        #: The generators as they were restored, until the next step needs them.
        self.generators: dict[str, Any] | None = None
        self.remove_folder: Callable[[], None] = lambda: None
        self._loader: Any = None
        #: The batches taken in this epoch, the most recent fetch's share of them, and the generators before each.
        self._place: dict[str, Any] = {}
        #: The Trainer's iterator for the resumed epoch, and the one that is used in its place.
        self._iterators: tuple[object, Iterator[object]] | None = None

    def signature(self) -> dict[str, str]:
        trainer = self.thing
        trained = [name for name, each in trainer.model.named_parameters() if each.requires_grad]
        found = {name: getattr(trainer.args, name) for name in _SETTINGS} | {"trained_parameters": len(trained)}
        return {f".{name}": str(getattr(value, "value", value)) for name, value in found.items()}

    def snapshot(self) -> None:
        return None

    def load(self, state: Any) -> None:
        self.loaded = state

    def state(self) -> Any:
        counters = self.thing.state
        # A callback may have set other attributes, which the Trainer could not load.
        fields = {each.name: getattr(counters, each.name) for each in dataclasses.fields(counters)}
        return self._place and {
            "counters": json.dumps(fields | {"stateful_callbacks": {}}),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
            "place": self._place,
            **{name: each.state_dict() for name, each in self._stateful().items()},
        }

    def _stateful(self) -> dict[str, Any]:
        trainer = self.thing
        found = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        return {name: each for name, each in found.items() if each is not None}

    def _callbacks(self) -> dict[str, Any]:
        kind = sys.modules["transformers.trainer_callback"].ExportableState
        return {type(each).__name__: each for each in self.thing.callback_handler.callbacks if isinstance(each, kind)}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer, fetch = self.thing, self.thing.get_batch_samples
        hooks = {
            "on_train_begin": lambda *_, **given: self._on_train_begin(given["train_dataloader"]),
            "on_epoch_begin": lambda *_, **given: self._on_epoch_begin(),
        }
        callback = type("KeepState", (sys.modules["transformers.trainer_callback"].TrainerCallback,), hooks)()
        own_attributes = {name: value for name, value in vars(trainer).items() if name == "get_batch_samples"}
        trainer.add_callback(callback)
        trainer.get_batch_samples = lambda *arguments, **keywords: self._fetch(fetch, *arguments, **keywords)
        try:
            yield
        finally:
            del trainer.get_batch_samples
            vars(trainer).update(own_attributes)
            trainer.remove_callback(callback)

    def _on_train_begin(self, loader: object) -> None:
        trainer, loaded, self._loader = self.thing, self.loaded, loader
        self.kept_state.watch_optimizer(trainer.optimizer)
        if self.generators is None:
            return
        self.remove_folder()
        for name, each in self._stateful().items():
            if name in loaded:
                (Optimizer if name == "optimizer" else Part)(each).load(loaded.pop(name))
        for name, callback in self._callbacks().items():
            vars(callback).update(loaded["callbacks"].get(name, {}))
            # The Trainer looks each of these up when it saves.
            trainer.state.stateful_callbacks[name] = callback.state()
        trainer.state.stateful_callbacks[type(trainer.control).__name__] = trainer.control.state()

    def _on_epoch_begin(self) -> None:
        if self.generators is not None:
            self._place = self.loaded["place"]
            if not self._place["batches"] or self.thing.args.ignore_data_skip:
                generators.restore(self.generators)
                data_place.restore([self._loader], self._place["at_start"])
                self._place["batches"], self.generators = 0, None
            return
        epoch = self._place["epoch"] + 1 if self._place else int(self.thing.state.epoch or 0)
        self._place = {"epoch": epoch, "batches": None, "at_start": data_place.capture([self._loader])}

    def _fetch(self, fetch: Callable[..., Any], iterator: Any, *arguments: object, **keywords: object) -> Any:
        place, step = self._place, self.thing.state.global_step
        if self.generators is not None:
            self._iterators = iterator, self._replay()
            generators.restore(self.generators)
            self.generators = None
        elif place["batches"] is None:
            place["batches"] = self._skipped_by_the_trainer()
            if self.kept_state.restored:
                # With data of no length, the Trainer counts its epochs from 0 again.
                _set_epoch(self._loader, place["epoch"])
        if step > self.kept_state.step:
            self.kept_state.commit_at(step)
        if self._iterators and self._iterators[0] is iterator:
            iterator = self._iterators[1]
        place["before_last"] = data_place.capture([])
        fetched = fetch(iterator, *arguments, **keywords)
        place["last"], place["batches"] = len(fetched[0]), place["batches"] + len(fetched[0])
        return fetched

    def _skipped_by_the_trainer(self) -> int:
        """In the epoch that it has resumed from its own checkpoint."""
        args, step = self.thing.args, self.thing.state.global_step
        if step > self.kept_state.step or not step or args.ignore_data_skip:
            return 0
        try:
            step %= -(-len(self._loader) // args.gradient_accumulation_steps)
        except TypeError:
            pass  # The data has no length, so the Trainer takes it all for one epoch.
        return int(step * args.gradient_accumulation_steps)

    def _replay(self) -> Iterator[object]:
        """Accelerate loads one batch ahead, so the last fetch is made again with the generators as they were."""
        place, loader = self._place, self._loader
        before_last = place["batches"] - place["last"]
        skipped = max(0, before_last - 1) if data_place.may_skip_unloaded(loader, before_last) else 0
        _set_epoch(loader, place["epoch"])
        if skipped:
            loader = importlib.import_module("accelerate").skip_first_batches(loader, skipped)
            _set_epoch(loader, place["epoch"])
        data_place.restore([self._loader], place["at_start"])
        iterator: Iterator[object] = iter(loader)
        _drop(iterator, before_last - skipped)
        data_place.restore([], place["before_last"])
        _drop(iterator, place["last"])
        return iterator


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _drop(iterator: Iterator[object], count: int) -> None:
    next(itertools.islice(iterator, count, count), None)
