"""In the caller: pickling a function with its arguments, and unpickling the ranks' values."""

import contextlib
import functools
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import cloudpickle

from ..inside.warm import libraries
from . import in_rank
from .call_folder import Report
from .errors import LaunchError, LostValue

#: cloudpickle has one list, for all threads, of the modules that go by value.
_BY_VALUE_LOCK = threading.Lock()


class Call:
    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        named: object = function
        while isinstance(named, functools.partial):
            named = named.func
        self.name = str(getattr(named, "__name__", type(named).__name__)).strip("<>")
        self.module = str(getattr(named, "__module__", None))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise LaunchError(f"{self.name} is a generator function, so a call would run none of its code")
        #: Heavy libraries that a rank will import before any of the user's code runs.
        self.leading_imports: list[str] = []
        self._pending: tuple[object, ...] = function, tuple(args)
        self._classes: list[type] = []

    def write(self, file: IO[bytes]) -> None:
        """Call it once. It lets go of the arguments, which may be large."""
        pickler, pending, self._pending = _CallPickler(file), self._pending, ()
        try:
            with _by_value_unless_importable(self.module):
                # First, since a module that the function needs may parse them as it is imported.
                pickler.dump(sys.argv)
                pickler.dump(pending)
                self._classes = list(pickler.classes)
                pickler.dump((self._classes, dict(pickler.names), dict(pickler.sources)))
        except Exception as error:
            raise LaunchError(
                f"{self.name} cannot be sent to the ranks: {error}. Its arguments must be picklable, and so must the "
                "outer and global variables that it uses. Make such an object inside the function instead."
            ) from error
        files = (libraries.file_of(sys.modules.get(name)) for name in pickler.modules - {"rankwarden"})
        if not any(libraries.is_users(each) for each in files):
            self.leading_imports = sorted(pickler.modules & libraries.HEAVY)

    def value_of(self, report: Report, data: bytes) -> object:
        if report.problem:
            return LostValue(report.problem)
        try:
            return _ValueUnpickler(data, self._classes).load() if data else None
        except Exception as error:
            return LostValue(f"the value of rank {report.rank} cannot be unpickled: {type(error).__name__}: {error}")


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what goes into the pickle."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        #: Those that go by value.
        self.classes: list[type] = []
        #: The classes and functions of `__main__`.
        self.names: dict[str, object] = {}
        #: The lines of code that is in no file, such as a notebook's cell.
        self.sources: dict[str, list[str]] = {}
        #: The top-level modules that unpickling imports.
        self.modules: set[str] = set()

    def reducer_override(self, obj: object) -> object:
        reduced = super().reducer_override(obj)
        if isinstance(obj, types.ModuleType):
            self.modules.add(libraries.top_package(obj.__name__))
        elif isinstance(obj, types.CodeType):
            if obj.co_filename not in self.sources and not os.path.exists(obj.co_filename):
                self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
            # cloudpickle drops the file's name, which tracebacks and `inspect.getsource` need.
            return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, type | types.FunctionType):
            if reduced is NotImplemented:
                self.modules.add(libraries.top_package(obj.__module__ or ""))
                return reduced
            if isinstance(obj, type):
                self.classes.append(obj)
            if vars(sys.modules["__main__"]).get(name := obj.__name__) is obj:
                self.names[name] = obj
        return reduced


class _ValueUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: Sequence[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        return self._classes.__getitem__ if found is in_rank.callers_class else found


@contextlib.contextmanager
def _by_value_unless_importable(name: str) -> Iterator[None]:
    """A rank cannot import a module that was loaded from a path, as pytest may load a test's."""
    if name == "__main__" or name not in sys.modules or _is_importable(name):
        yield
        return
    with _BY_VALUE_LOCK:
        is_registered = name in cloudpickle.list_registry_pickle_by_value()
        cloudpickle.register_pickle_by_value(module := sys.modules[name])
        try:
            yield
        finally:
            if not is_registered:
                cloudpickle.unregister_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    parent = name.rpartition(".")[0]
    path = getattr(sys.modules.get(parent), "__path__", None)
    if parent and (path is None or not _is_importable(parent)):
        return False
    return any(finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))
