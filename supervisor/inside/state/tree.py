"""A nested state as JSON and a list of arrays. Nothing is pickled, so loading it can run no code.

Plain values stand for themselves. Everything else is a list that begins with a tag.
"""

from __future__ import annotations

import collections
import importlib
import pathlib
import sys

from . import arrays
from .arrays import Array, CannotKeep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

_PLAIN = frozenset((type(None), bool, int, float, str))
_SEQUENCES: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {each.__name__: each for each in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, list, set, dict)}


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._names: set[str] = set()
        #: The names of the tensors so far, by their memory. Tied weights are copied once.
        self._tensors: dict[object, str] = {}
        self._torch: Any = sys.modules.get("torch")
        self._numpy: Any = sys.modules.get("numpy")

    def encode(self, value: Any, path: str) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if self._torch and isinstance(value, self._torch.Tensor):
            return self._tensor(value, path)
        if kind is _MAPPINGS.get(kind.__name__):
            return [kind.__name__, *self._mapping(value, path)]
        if kind is _SEQUENCES.get(kind.__name__):
            return [kind.__name__, self._items(value, path)]
        return self._rare(value, path)

    def _items(self, values: Collection[object], path: str) -> list[object]:
        if _PLAIN.issuperset(map(type, values)):
            return list(values)
        return [self.encode(each, f"{path}.{index}") for index, each in enumerate(values)]

    def _mapping(self, mapping: Any, path: str) -> list[object]:
        return [self._items(mapping, path), [self.encode(each, f"{path}.{key}") for key, each in mapping.items()]]

    def _tensor(self, tensor: Any, path: str) -> object:
        local, details = arrays.take_apart(tensor, path)
        memory = local.data_ptr(), local.device, local.dtype, local.shape, local.stride()
        if memory not in self._tensors:
            self._tensors[memory] = self._add(arrays.of_tensor(local, self._unique(path)))
        return ["tensor", self._tensors[memory], details]

    def _rare(self, value: Any, path: str) -> object:
        kind, torch, numpy = type(value), self._torch, self._numpy
        if kind is bytes:
            return ["bytes", self._add(arrays.of_bytes(value, self._unique(path)))]
        if kind is collections.deque:
            return ["deque", self._items(value, path), value.maxlen]
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", *self._mapping(value, path), value.default_factory.__name__]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        if torch and kind in (torch.Size, torch.dtype, torch.device):
            return [kind.__name__, list(value) if kind is torch.Size else str(value)]
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufcSU":
            name = self._add(arrays.of_numpy(value, self._unique(path)))
            return ["ndarray" if kind is numpy.ndarray else "scalar", name, value.dtype.str, list(value.shape)]
        raise CannotKeep(f"{path} is a {kind.__name__}, which only pickle could store")

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def _add(self, array: Array) -> str:
        self.arrays.append(array)
        return array.name


def decode(node: Any, data_of: Callable[[str], memoryview], tensor_of: Callable[[str, Any], object]) -> Any:
    def items(nodes: list[Any]) -> list[Any]:
        return [decode(each, data_of, tensor_of) if type(each) is list else each for each in nodes]

    if type(node) is not list:
        return node
    tag, first, *rest = node
    if tag == "tensor":
        return tensor_of(first, rest[0])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items(first))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(zip(items(first), items(rest[0]))))
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[rest[1]], zip(items(first), items(rest[0])))
    if tag == "deque":
        return collections.deque(items(first), rest[0])
    if tag in ("ndarray", "scalar"):
        array = importlib.import_module("numpy").frombuffer(bytearray(data_of(first)), rest[0]).reshape(rest[1])
        return array if tag == "ndarray" else array[()]
    simple: dict[str, Callable[[], object]] = {
        "bytes": lambda: bytes(data_of(first)),
        "range": lambda: range(first, *rest),
        "path": lambda: pathlib.Path(first),
        "Size": lambda: sys.modules["torch"].Size(first),
        "device": lambda: sys.modules["torch"].device(first),
        "dtype": lambda: arrays.torch_dtype(first),
    }
    return simple[tag]()


def tensors_in(node: Any) -> list[tuple[str, Any]]:
    """The name and details of each."""
    found: list[tuple[str, Any]] = []
    if type(node) is list and node[0] == "tensor":
        found.append((node[1], node[2]))
    elif type(node) is list and node[0] in (*_SEQUENCES, *_MAPPINGS, "defaultdict", "deque"):
        found += [each for part in node[1:] if type(part) is list for item in part for each in tensors_in(item)]
    return found
