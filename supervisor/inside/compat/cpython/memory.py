"""The memory layout of Python's objects, and of C's environment.

Touching a Python object writes its reference count, which costs a forked rank a copy of the page.
Reading a counter inside the object does not, and is quick enough to do for every library at every import.
"""

from __future__ import annotations

import gc
import sys

from .importing import import_unlisted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

_WORD = 8
_HEAP_TYPE = 1 << 9
_array = import_unlisted("array").array
#: The index of the 8-byte word that changes with the object: a dict's version, a list's length, a set's length.
_COUNTER = {dict: 3, list: 2, set: 3}


def _open() -> tuple[Any, Any, int]:
    """All of memory as words from address 8, the type of a C string, and the address of C's `environ`."""
    native = import_unlisted("_ctypes")
    kinds: list[Any] = [type("Native", (native._SimpleCData,), {"_type_": code}) for code in "Bz"]
    byte, text = kinds
    words = memoryview((byte * 2**60).from_address(_WORD)).cast("B").cast("Q")
    return words, text, native.dlsym(native.dlopen(None), "environ")


try:
    _words, _Text, _environ = _open()
except (ImportError, OverflowError):
    _words = None


def counter_of(container: object) -> int:
    """The position of the container's counter, for `read_counters`."""
    kind = next(kind for kind in _COUNTER if issubclass(type(container), kind))
    return id(container) // _WORD - 1 + _COUNTER[kind]


def _counters_move() -> bool:
    """Python 3.14 has no version in a dict."""
    if _words is None or sys.implementation.name != "cpython":
        return False
    mapping, sequence, members = {"a": 1}, [1], {1}
    places = [counter_of(each) for each in (mapping, sequence, members)]
    before = [_words[place] for place in places]
    mapping["a"] = 2
    sequence.append(2)
    members.add(2)
    return all(_words[place] != old for place, old in zip(places, before))


has_counters = _counters_move()


def read_counters(places: Sequence[int], containers: Sequence[Any]) -> Any:
    """One number for each container, which changes when the container does."""
    return numbers(map(_words.__getitem__, places) if has_counters else map(_summary, containers))


def reader_of(places: Sequence[int]) -> Callable[[], Any]:
    """As `read_counters` for places that rise, and several times as quick. Only if `has_counters`."""
    gaps = (_WORD * (place - before - 1) for before, place in zip((-1, *places), places))
    unpack = import_unlisted("_struct").Struct("=" + "".join(f"{gap}xQ" for gap in gaps)).unpack_from
    return lambda: numbers(unpack(_words))


def numbers(values: Iterable[int] = ()) -> Any:
    return _array("Q", values)


def _summary(container: Any) -> int:
    return abs(hash(tuple(map(id, dict.values(container))))) if isinstance(container, dict) else len(container)


def is_heap_type(kind: type) -> bool:
    """Only such a class can have its attributes replaced."""
    return bool(kind.__flags__ & _HEAP_TYPE)


def dict_of_class(kind: type) -> Any:
    """The real dict, where `vars` gives a read-only view. It runs no code of a metaclass."""
    (contents,) = gc.get_referents(vars(type)["__dict__"].__get__(kind))
    return contents


def native_environment() -> set[bytes]:
    """As C's `getenv` sees it. `os.putenv` changes this and not `os.environ`."""
    entries = set()
    address = _words[_environ // _WORD - 1] if _words is not None else 0
    while address and (entry := _Text.from_address(address).value) is not None:
        entries.add(entry)
        address += _WORD
    return entries
