"""The garbage collector's C functions, and how Python finalizes objects and modules."""

from __future__ import annotations

import ctypes
import gc
import weakref
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, ModuleType

from .process_state import c_io

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any, NoReturn

_python = ctypes.PyDLL(None)
# Looked up now: a ctypes function that is made after the template's freeze counts as the script's native code.
_python.PyObject_CallFinalizer.restype = _python.Py_Exit.restype = None
_python.PyObject_GC_UnTrack.argtypes = _python.PyObject_GC_Track.argtypes = (ctypes.py_object,)

#: The base class of every ctypes function.
NativeFunction = vars(ctypes)["_CFuncPtr"]
#: By type: how the names of its attributes begin, as in `gi_frame`.
GENERATOR_TYPES = {GeneratorType: "gi", CoroutineType: "cr", AsyncGeneratorType: "ag"}


def unfreeze(objects: list[object]) -> None:
    """Undo `gc.freeze` for these objects only."""
    for each in filter(gc.is_tracked, objects):
        _python.PyObject_GC_UnTrack(each)
        _python.PyObject_GC_Track(each)


def call_finalizer(thing: object) -> None:
    """Run its `__del__` now. Python will not run it again."""
    _python.PyObject_CallFinalizer(ctypes.py_object(thing))


def exit_with(status: int) -> NoReturn:
    """Finalize Python and exit. For use inside `sitecustomize`, where SystemExit would count as a failure to start."""
    _python.Py_Exit(status)
    raise AssertionError


def suspended_frame(generator: Any) -> FrameType | None:
    """For one of `GENERATOR_TYPES`. None if it has not started, or has finished."""
    prefix = GENERATOR_TYPES[type(generator)]
    frame = getattr(generator, f"{prefix}_frame")
    return frame if frame is not None and getattr(generator, f"{prefix}_suspended", frame.f_lasti >= 0) else None


def is_file_type(kind: type) -> bool:
    return issubclass(kind, c_io._IOBase)


def has_file_finalizer(kind: Any) -> bool:
    """Whether the `__del__` of this class is that of `io`, which only closes the file."""
    return kind.__del__ is c_io._IOBase.__del__ or kind.__module__ == c_io.__name__


def find_modules_to_clear(objects: list[Any], newest: weakref.ref[ModuleType]) -> list[Any] | None:
    """While Python finalizes, it has a list of (name, weak reference) for all modules, and clears them from the end."""
    for candidate in objects:
        last = candidate[-1] if type(candidate) is list and candidate else None
        if type(last) is tuple and len(last) == 2 and last[1] is newest:
            return candidate  # type: ignore[no-any-return]
    return None


def skip_clearing(modules: list[Any], ids: Container[int]) -> None:
    """Change the list from `find_modules_to_clear`, so that Python takes the modules with these ids for freed."""
    freed = weakref.ref(ModuleType(""))
    modules[:-1] = [(name, freed if id(module()) in ids else module) for name, module in modules[:-1]]
