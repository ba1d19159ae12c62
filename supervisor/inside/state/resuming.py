"""Resuming from a slot: on every rank, or on none.

The ranks vote twice. First each checks its state. Then each loads the parts that could fail to load, and can
still put those back. Only then are the rest, which are most of the bytes, loaded in place.
"""

from __future__ import annotations

import contextlib
import json
import math

from .. import channel
from . import arrays, generators, slot_format, tree
from . import table as t
from .arrays import CannotKeep
from .contents import GENERATORS, GRADIENTS, Contents
from .group import Group
from .slot import Slot
from .view import CHECKED, LOADED, SUPERSEDED, UNFIT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: How long the other ranks may take to reach their `keep_state`. It is below NCCL's timeout.
_ARRIVAL_LIMIT = 300.0


def resume(contents: Contents, slot: Slot, group: Group, offer: Any, own_step: int) -> int:
    """Returns 0 if the state has been restored, and otherwise the group's refusal."""
    step, kept = offer["resume"], _Kept(contents)

    def refuse(refusal: int, reason: str) -> None:
        group.row[t.REFUSAL] = refusal
        channel.send("state_refused", reason=reason[:2000], superseded=refusal == SUPERSEDED)

    def attempt(action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            refuse(UNFIT, str(error) if isinstance(error, CannotKeep) else f"{type(error).__name__}: {error}")

    def vote(stage: int, limit: float) -> bool:
        group.row[t.STAGE] = stage
        group.announce()
        return group.wait_until(lambda view: view.stage >= stage or group.wishes()[2], limit)

    if own_step >= step:
        refuse(SUPERSEDED, f"the script is at step {own_step} already")
    elif offer["problem"]:
        refuse(UNFIT, offer["problem"])
    else:
        attempt(lambda: kept.check(slot, offer))
    if not vote(CHECKED, _ARRIVAL_LIMIT):
        refuse(UNFIT, f"not every rank called keep_state within {_ARRIVAL_LIMIT:g} s")
    if refusal := max(group.row[t.REFUSAL], group.view().refusal, UNFIT * group.wishes()[2]):
        vote(LOADED, 0)
        return refusal
    attempt(kept.load_what_may_fail)
    vote(LOADED, math.inf)
    if group.view().refusal or group.view().stage < LOADED:
        kept.put_back()
        return UNFIT
    kept.load_the_rest()
    return 0


class _Kept:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._data: dict[str, memoryview] = {}
        self._trees: dict[str, Any] = {}
        self._examples: dict[str, Any] = {}
        #: The states of the parts that are sure to load. Their tensors are in the slot.
        self._sure: dict[str, Any] = {}
        self._before: dict[str, Any] = {}
        self._generators_before: dict[str, Any] = {}

    def check(self, slot: Slot, offer: Any) -> None:
        metadata, self._data = slot.read()
        if metadata.get("version") != slot_format.VERSION:
            raise CannotKeep(f"this release cannot read version {metadata.get('version')} of the format")
        if [metadata[name] for name in ("rank", "step")] != [str(offer["rank"]), str(offer["resume"])]:
            raise CannotKeep(f"its file is that of rank {metadata['rank']} at step {metadata['step']}")
        self._trees, parts = json.loads(metadata["trees"]), self._contents.parts
        if (names := sorted(self._trees.keys() - {GENERATORS, GRADIENTS})) != sorted(parts):
            raise CannotKeep(f"it has {', '.join(names)}, and the script has {', '.join(sorted(parts))}")
        _compare(json.loads(metadata["signature"]), self._contents.signature)
        living = (each for part in parts.values() for each in part.tensors() if arrays.is_distributed(each))
        self._examples = {arrays.sharding_of(each): each for each in living}
        for name, part in parts.items():
            if not part.may_hold_nans:
                self._check_for_nans(name)
            if part.may_load_in_place and part.is_sure_to_load(state := self._decode(name, is_copied=False)):
                self._sure[name] = state

    def _check_for_nans(self, name: str) -> None:
        """A tensor that the script itself starts with NaNs in may have them."""
        spoilt = {
            each for each, details in tree.tensors_in(self._trees[name]) if arrays.has_nan(self._view(each, details))
        }
        if spoilt:
            (living := tree.Encoder()).encode(self._contents.parts[name].state(), name)
            tensors = (each for each in living.arrays if type(each.source) is not bytes)
            spoilt -= {each.name for each in tensors if arrays.has_nan(each.source)}
        if spoilt:
            raise CannotKeep(f"{min(spoilt)} holds NaNs")

    def load_what_may_fail(self) -> None:
        self._generators_before = generators.capture()
        for name, part in self._contents.parts.items():
            if name not in self._sure:
                self._before[name] = part.snapshot()
                try:
                    part.load(self._decode(name))
                except Exception as error:
                    # It may be unable to load any state, even its own.
                    with contextlib.suppress(Exception):
                        part.load(self._before.pop(name))
                    raise CannotKeep(f"{name} cannot load it: {error}") from None

    def put_back(self) -> None:
        for name, state in self._before.items():
            self._contents.parts[name].load(state)
        generators.restore(self._generators_before)

    def load_the_rest(self) -> None:
        for name, state in self._sure.items():
            self._contents.parts[name].load(state)
        self._contents.restore_gradients(self._decode(GRADIENTS))
        generators.restore(self._decode(GENERATORS))

    def _view(self, name: str, details: Any) -> Any:
        return arrays.view_of(self._data[name], arrays.torch_dtype(details["dtype"]), details["shape"])

    def _decode(self, name: str, is_copied: bool = True) -> Any:
        part = self._contents.parts.get(name)

        def tensor_of(array: str, details: Any) -> object:
            local = self._view(array, details)
            if is_copied:
                local = arrays.copy_of(local, details, details["device"] if part and not part.places_tensors else "cpu")
            return arrays.put_together(local, details, self._examples)

        return tree.decode(self._trees[name], self._data.__getitem__, tensor_of)


def _compare(kept: dict[str, str], now: dict[str, str]) -> None:
    for path in {**kept, **now}:
        if kept.get(path) != now.get(path):
            raise CannotKeep(f"{path} was {kept.get(path, 'absent')}, and is {now.get(path, 'absent')} now")
