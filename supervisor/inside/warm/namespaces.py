"""Noticing what is replaced in the libraries that are loaded: in modules, their classes, objects and tables."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType

from ..compat.cpython import memory
from ..compat.cpython.logs import FILTERS_VERSION
from ..compat.cpython.process_state import LAZY_GLOBALS
from . import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

MODULE, CLASS, OBJECT, TABLE = "module", "class", "object", "table"
#: The value of a name that is not there.
ABSENT = object()
# These make their attributes when asked, and must keep them: tables elsewhere hold them by identity.
_CACHES = ("torch.ops", "torch.classes")
# Each has a rule of its own in `conflicts`, or is worked out at its first use and is the same whoever asks.
_LEFT_OUT = {
    **LAZY_GLOBALS,
    "tqdm": ("monitor",),
    "sys": ("argv", "path", "meta_path", "last_type", "last_value", "last_traceback", "last_exc"),
    "warnings": ("filters", FILTERS_VERSION),
}
_BOOKKEEPING = ("__warningregistry__", "__slotnames__", "__annotations__")
#: Counters are compared this many at a time.
_CHUNK = 64


class Namespace:
    """A dict of names, or a table whose contents we do not follow."""

    __slots__ = ("_baseline", "contents", "kind", "module", "name", "owner", "position")

    def __init__(self, kind: str, module: str, name: str, owner: Any, contents: Any, position: int) -> None:
        self.kind = kind
        self.module = module
        #: What the module calls it. Empty for the module itself.
        self.name = name
        self.owner = owner
        self.contents = contents
        self.position = position
        # A tuple until it is needed: that takes a third of a dict's memory, and most namespaces never change.
        self._baseline: Any = () if kind == TABLE else (*contents, *contents.values())

    @property
    def baseline(self) -> dict[str, object]:
        if type(self._baseline) is tuple:
            half = len(self._baseline) // 2
            self._baseline = dict(zip(self._baseline[:half], self._baseline[half:]))
        return self._baseline  # type: ignore[no-any-return]

    def differing_keys(self) -> list[str]:
        if self.kind == TABLE:
            return [""]
        now, baseline = self.contents.copy(), self.baseline
        keys = [key for key, value in now.items() if baseline.get(key, ABSENT) is not value]
        left_out = (*_BOOKKEEPING, *_LEFT_OUT.get(libraries.top_package(self.module), ()))
        return [key for key in (*keys, *baseline.keys() - now.keys()) if type(key) is str and key not in left_out]

    def value(self, key: str) -> object:
        return self.contents if self.kind == TABLE else self.contents.get(key, ABSENT)


class Namespaces:
    """Finds changed names. It holds no value that the script has made, so the script's objects are freed as usual."""

    def __init__(self, with_data: bool) -> None:
        #: Also follow objects and tables. The standard library's are nearly all caches.
        self._with_data = with_data
        self._spaces: list[Namespace] = []
        self._containers: list[object] = []
        self._places, self._counters = memory.numbers(), memory.numbers()
        #: Reads the first counters, those that `prepare` has put in order.
        self._read_prepared: Callable[[], Any] = memory.numbers
        self._known: set[object] = set()
        self._differing: dict[Namespace, list[str]] = {}

    def add(self, name: str, module: object) -> None:
        if name in _CACHES or not (namespace := libraries.namespace_of(module)):
            return
        first = len(self._spaces)
        self._add(MODULE, name, "", module, namespace)
        for key, value in list(namespace.items()):
            kind = type(value)
            if kind is FunctionType or kind is str:
                continue
            if issubclass(kind, type):
                if memory.is_heap_type(value):
                    self._add_class(name, key, value)
            # `sys.modules` has rules of its own in `conflicts`, under whatever name a library holds it.
            elif self._with_data and key != "__builtins__" and value is not sys.modules:
                self._add_data(name, key, value)
        self._counters += memory.read_counters(self._places[first:], self._containers[first:])

    def prepare(self) -> None:
        """In the template. Ordered by address, the counters can be read in one call."""
        if not memory.has_counters:
            return
        # A table that has several names has one place, so all but one of them go last.
        by_place = {place: position for position, place in enumerate(self._places)}
        order = [by_place[place] for place in sorted(by_place)]
        order += sorted(set(range(len(self._spaces))).difference(order))
        self._spaces, self._containers = [self._spaces[at] for at in order], [self._containers[at] for at in order]
        self._places = memory.numbers(self._places[at] for at in order)
        self._counters = memory.numbers(self._counters[at] for at in order)
        for position, space in enumerate(self._spaces):
            space.position = position
        self._read_prepared = memory.reader_of(self._places[: len(by_place)])

    def differences(self) -> list[tuple[Namespace, str]]:
        """The names that are not as in the baseline."""
        counters = self._read_prepared()
        counters += memory.read_counters(self._places[len(counters) :], self._containers[len(counters) :])
        for first in range(0, len(counters), _CHUNK):
            if counters[first : first + _CHUNK] != self._counters[first : first + _CHUNK]:
                for position in range(first, min(first + _CHUNK, len(counters))):
                    if counters[position] != self._counters[position]:
                        space = self._spaces[position]
                        self._differing[space] = space.differing_keys()
        self._counters = counters
        return [(space, key) for space, keys in self._differing.items() for key in keys]

    def accept(self, but: Mapping[tuple[Namespace, str], int]) -> list[tuple[Namespace, str, object, object]]:
        """Make the current values the baseline, except for names whose values have these ids. Returns the changes."""
        accepted = []
        for space, key in self.differences():
            new = space.value(key)
            if but.get((space, key)) != id(new):
                accepted.append((space, key, space.baseline.get(key, ABSENT), new))
                self._differing[space].remove(key)
                if space.kind != TABLE:
                    _store(space.baseline, key, new)
        self._differing = {space: keys for space, keys in self._differing.items() if keys}
        return accepted

    def write(self, space: Namespace, key: str, value: object) -> None:
        """Set a name, and its baseline."""
        position = slice(space.position, space.position + 1)
        where = self._places[position], self._containers[position]
        was_read = memory.read_counters(*where) == self._counters[position]
        _store(space.baseline, key, value)
        if space.kind != CLASS:
            _store(space.contents, key, value)
        elif value is not ABSENT:
            # Through the class, because Python caches what it has looked up there.
            type.__setattr__(space.owner, key, value)
        elif key in space.contents:
            type.__delattr__(space.owner, key)
        if was_read and space not in self._differing:
            self._counters[position] = memory.read_counters(*where)

    def release(self) -> None:
        for held in (self._spaces, self._containers, self._differing):
            held.clear()
        self._read_prepared = memory.numbers
        self._places, self._counters = memory.numbers(), memory.numbers()

    def _add_class(self, module: str, name: str, kind: type) -> None:
        contents = memory.dict_of_class(kind)
        home = contents.get("__module__", module)
        if type(home) is str and libraries.top_package(home).lstrip("_") == libraries.top_package(module).lstrip("_"):
            self._add(CLASS, module, name, kind, contents)

    def _add_data(self, module: str, name: str, value: object) -> None:
        kind = type(value)
        if issubclass(kind, (dict, list, set)):
            self._add(TABLE, module, name, value, value)
        elif kind.__dictoffset__ and not issubclass(kind, ModuleType) and _is_from(module, kind):
            try:
                self._add(OBJECT, module, name, value, object.__getattribute__(value, "__dict__"))
            except AttributeError:
                return

    def _add(self, kind: str, module: str, name: str, owner: object, contents: object) -> None:
        # A table is read by any of its names, so it is followed under each.
        key = (id(contents), name) if kind == TABLE else id(contents)
        if key not in self._known and (kind == TABLE or type(contents) is dict):
            self._known.add(key)
            self._spaces.append(Namespace(kind, module, name, owner, contents, len(self._spaces)))
            self._containers.append(contents)
            self._places.append(memory.counter_of(contents))


def _is_from(module: str, kind: type) -> bool:
    home = getattr(kind, "__module__", "")
    return type(home) is str and libraries.top_package(home) == libraries.top_package(module)


def _store(mapping: dict[str, object], key: str, value: object) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value
