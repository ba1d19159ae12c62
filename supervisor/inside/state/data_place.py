"""Bringing a DataLoader back to its place in an epoch, with the same order and the same random draws."""

from __future__ import annotations

import contextlib
import itertools
import sys

from . import generators

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

#: A worker's random draws are the same only if it loads every batch again. Past this many that takes too long.
_MOST_BATCHES_TO_LOAD = 500


def capture(loaders: Iterable[Any]) -> dict[str, Any]:
    """The states of all the generators that these loaders may draw from."""
    return {"process": generators.capture(gpus=False), "own": [each.get_state() for each in _generators_of(loaders)]}


def restore(loaders: Iterable[Any], states: dict[str, Any]) -> None:
    generators.restore(states["process"])
    for generator, state in zip(_generators_of(loaders), states["own"]):
        generator.set_state(state)


def _generators_of(loaders: Iterable[Any]) -> list[Any]:
    owners = [each for loader in loaders for each in (loader, getattr(loader, "sampler", None))]
    found = (getattr(each, "generator", None) for each in owners)
    return [each for each in found if hasattr(each, "get_state")]


def has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def draw_as_a_new_iterator(loader: Any) -> None:
    """Persistent workers get their seed once, just before the sampler draws its own for the first time."""
    iter(sys.modules["torch.utils.data"].DataLoader((), generator=loader.generator))


def may_skip_unloaded(loader: Any, batches: int) -> bool:
    """Whether to skip in the sampler, which is quick."""
    data = sys.modules["torch.utils.data"]
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return loader.batch_sampler is not None and (not loader.num_workers or batches > _MOST_BATCHES_TO_LOAD)


@contextlib.contextmanager
def skipping(loader: Any, batches: int) -> Iterator[None]:
    """An iterator that is made of the loader in this block leaves out the first batches."""
    if not batches:
        yield
        return
    sampler = loader.batch_sampler
    # A DataLoader refuses to have its sampler set.
    vars(loader)["batch_sampler"] = _Skipping(sampler, batches)
    try:
        yield
    finally:
        vars(loader)["batch_sampler"] = sampler


class _Skipping:
    def __init__(self, sampler: Any, batches: int) -> None:
        self._sampler = sampler
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._batches, None)

    def __len__(self) -> int:
        return len(self._sampler)
