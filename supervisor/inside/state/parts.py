"""The objects that are given to `keep_state`, each with its own way to be read, compared and restored."""

from __future__ import annotations

import copy
import sys

from ..compat.other_libraries import has_iterator
from . import arrays
from .arrays import CannotKeep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping
    from typing import Any


class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    #: Its tensors are made on the CPU, since it moves them itself.
    places_tensors = False
    #: `is_sure_to_load` can be true.
    may_load_in_place = False
    #: NaNs in it are no sign that training has gone wrong.
    may_hold_nans = False

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def state(self) -> Any:
        return self.thing.state_dict()

    def snapshot(self) -> Any:
        """A state that `load` does not change, for putting it back."""
        return _copied(self.state())

    def signature(self) -> dict[str, str]:
        """What has to be the same in a script that resumes, at its call of `keep_state`."""
        return {"": f"a {type(self.thing).__name__}"}

    def tensors(self) -> Iterable[Any]:
        """Those of its tensors that can be listed with no side effect."""
        return ()

    def is_sure_to_load(self, state: Any) -> bool:
        """If so, it also copies what it needs, and keeps no tensor of `state`."""
        return False

    def load(self, state: Any) -> None:
        self.thing.load_state_dict(state)


class Loader(Part):
    """torchdata's StatefulDataLoader. Its own state leaves out the epoch by which a sampler shuffles."""

    def state(self) -> Any:
        # Asking a loader that has no iterator would make one, and so draw a seed earlier than the script does.
        own = self.thing.state_dict() if has_iterator(self.thing) else None
        return {"own": own, "pending": self.thing.next_iter_state, "epochs": [each.epoch for each in self._shufflers()]}

    def load(self, state: Any) -> None:
        for each, epoch in zip(self._shufflers(), state["epochs"]):
            each.set_epoch(epoch)
        self.thing.load_state_dict(state["own"] or {})
        if state["own"] is not None:
            # This makes its next iterator, which draws a seed. The generators are restored after that.
            self.thing.state_dict()
        else:
            self.thing.next_iter_state = state["pending"]

    def _shufflers(self) -> list[Any]:
        loader = self.thing
        found = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.dataset
        return [each for each in found if hasattr(each, "set_epoch") and hasattr(each, "epoch")]


class Module(Part):
    places_tensors = may_load_in_place = True

    def signature(self) -> dict[str, str]:
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in self.thing.modules()):
            raise CannotKeep("FullyShardedDataParallel gathers its state from all ranks; use fully_shard")
        return _shapes_in(self.state())

    def tensors(self) -> Iterable[Any]:
        return [*self.thing.parameters(), *self.thing.buffers()]

    def is_sure_to_load(self, state: Any) -> bool:
        has_only_tensors = all(_is_tensor(each) and not key.endswith("extra_state") for key, each in state.items())
        return has_only_tensors and _shapes_in(state) == _shapes_in(self.state())

    def load(self, state: Any) -> None:
        # The module's own dictionary has the versions of its layers attached.
        own = self.state()
        own.clear()
        own.update(state)
        self.thing.load_state_dict(own)


class Optimizer(Part):
    places_tensors = True

    def snapshot(self) -> Any:
        """Loading replaces its tensors, and does not write to them."""
        return self.state()

    def signature(self) -> dict[str, str]:
        return super().signature() | _shapes_in([group["params"] for group in self.thing.param_groups])

    def tensors(self) -> list[Any]:
        return [each for group in self.thing.param_groups for each in group["params"]]

    def load(self, state: Any) -> None:
        self.thing.load_state_dict(state)
        # torch casts the state to its parameter's type, which loses the precision of a float32 copy.
        numbers = (number for group in state.get("param_groups", ()) for number in group["params"])
        for number, parameter in zip(numbers, self.tensors()):
            for name, kept in state["state"].get(number, {}).items():
                loaded = self.thing.state[parameter].get(name)
                if _is_tensor(kept) and _is_tensor(loaded) and kept.dtype != loaded.dtype:
                    self.thing.state[parameter][name] = kept.to(loaded.device)


class Data(Part):
    """A tensor, an array, or a dictionary or list of values. It is restored in place."""

    may_load_in_place = True

    def state(self) -> Any:
        return self.thing

    def signature(self) -> dict[str, str]:
        return _shapes_in(self.thing)

    def tensors(self) -> Iterable[Any]:
        return [value for _, value in _leaves(self.thing) if _is_tensor(value)]

    def is_sure_to_load(self, state: Any) -> bool:
        return _is_tensor(self.thing) and _shapes_in(state) == _shapes_in(self.thing)

    def load(self, state: Any) -> None:
        if _restored(self.thing, state) is not self.thing:
            raise CannotKeep("its shape had changed during training")


class Generator(Part):
    """One of torch's, NumPy's or Python's random generators."""

    def state(self) -> Any:
        thing = self.thing
        if hasattr(thing, "bit_generator"):
            return thing.bit_generator.state
        return thing.get_state() if hasattr(thing, "get_state") else thing.getstate()

    def load(self, state: Any) -> None:
        thing = self.thing
        if hasattr(thing, "bit_generator"):
            thing.bit_generator.state = state
        else:
            (thing.set_state if hasattr(thing, "get_state") else thing.setstate)(state)


def parts_of(objects: Mapping[str, Any]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for name, thing in objects.items():
        members = dict(_members(thing))
        if isinstance(thing, Part):
            parts[name] = thing
        elif members and all(_kind_of(each) not in (None, Data) for each in members.values()):
            parts |= parts_of({f"{name}.{key}": each for key, each in members.items()})
        elif kind := _kind_of(thing):
            parts[name] = kind(thing)
        elif thing is not None:
            raise TypeError(
                f"keep_state cannot restore {name}, which is a {type(thing).__name__}, in place. "
                "Put it in a dict, or give it state_dict and load_state_dict"
            )
    return parts


def _kind_of(thing: Any) -> type[Part] | None:
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(thing, (torch.nn.Module, torch.optim.Optimizer)):
        return Module if isinstance(thing, torch.nn.Module) else Optimizer
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return Loader if any(each.__name__ == "StatefulDataLoader" for each in type(thing).__mro__) else Part
    if isinstance(thing, (dict, list)) or _is_tensor(thing) or _is_array(thing):
        return Data
    return Generator if any(hasattr(thing, name) for name in ("bit_generator", "set_state", "setstate")) else None


def _restored(live: Any, kept: Any) -> Any:
    """`live` with the contents of `kept` where it can take them, and otherwise `kept`."""
    if _is_tensor(live) and _is_tensor(kept) and arrays.describe(live) == arrays.describe(kept):
        live.copy_(kept)
    elif _is_array(live) and _is_array(kept) and (live.shape, live.dtype) == (kept.shape, kept.dtype):
        live[...] = kept
    elif isinstance(live, dict) and isinstance(kept, dict):
        contents = {key: _restored(live.get(key), each) for key, each in kept.items()}
        live.clear()
        live.update(contents)
    elif isinstance(live, list) and isinstance(kept, list):
        live[:] = [*map(_restored, live, kept), *kept[len(live) :]]
    elif type(live) is type(kept) is tuple:
        return (*map(_restored, live, kept), *kept[len(live) :])
    else:
        return kept
    return live


def _copied(value: Any) -> Any:
    if _is_tensor(value):
        return value if arrays.describe(value) == "lazy" else value.clone()
    if isinstance(value, (dict, list)):
        twin = copy.copy(value)
        for key, each in _members(value):
            twin[key] = _copied(each)
        return twin
    return value.copy() if _is_array(value) else tuple(map(_copied, value)) if type(value) is tuple else value


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, value
    for key, each in _members(value):
        yield from _leaves(each, f"{path}.{key}")


def _shapes_in(value: Any) -> dict[str, str]:
    found = ((path, each) for path, each in _leaves(value) if _is_tensor(each) or _is_array(each))
    return {path: arrays.describe(each) if _is_tensor(each) else f"{each.dtype} {each.shape}" for path, each in found}


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)
