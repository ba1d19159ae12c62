"""The end of a warm process.

The template freezes its objects so that the collector does not unshare their pages. Python would never finalize
those, nor anything that they hold, so they are thawed before it begins, and it then does all that it does for
`python script.py`. With torch loaded that takes about a second, nearly all of it spent freeing the libraries.

When a restart or a loader is waiting, Python first finalizes the script's own objects. If it can then be shown that
nothing is left that would act at its end, the libraries are not freed. If it cannot, they are thawed after all.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from stat import S_ISREG
from types import FunctionType, ModuleType

from .. import listener
from ..compat.cpython import FINALIZER_TABLE, bytecode, finalization
from ..compat.cpython.process_state import c_io
from ..compat.cpython.threads import count_other_threads
from ..compat.torch.state import UNREGISTER_OPERATORS
from . import fitness, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .contents import Contents

_libc = ctypes.CDLL(None)
_give_back_memory = getattr(_libc, "malloc_trim", bool)
_CAN_SKIP = hasattr(_libc, "on_exit") and hasattr(_libc, "fcloseall")
_ONLY_CLOSE_A_DESCRIPTOR = (("socket", "socket"), ("multiprocessing.connection", "Connection"))
_LAST_MODULE = "_rankwarden_probe.last"
_MOST_TO_THAW, _WORTH_FREEZING = 100_000, 20
_held: list[object] = []


class Frozen:
    """The libraries' objects."""

    def __init__(self) -> None:
        #: Whether the process is ending, and something waits for that.
        self.is_in_a_hurry: Callable[[], bool] = bool
        self._put_off: list[Callable[[], object]] = []
        self._has_finalizers = False
        self._shared_libraries: set[str] = set()
        self._modules: set[int] = set()
        # While a rank imports a library
        self._scripts_objects: set[int] | None = None
        self._mapped: set[str] = set()

    def freeze(self, hidden: Mapping[str, object]) -> None:
        """In the template, where every object is a library's."""
        modules = {**sys.modules, **hidden}
        self._put_off_unregistering(modules)
        self._freeze(gc.get_objects(), modules.values())
        self._shared_libraries = fitness.shared_libraries()
        _give_back_memory(0)

    def thaw_main(self) -> None:
        """In a fork. The script's globals go into a dict that was made before the freeze."""
        finalization.unfreeze([sys.modules["__main__"], vars(sys.modules["__main__"])])
        gc.enable()

    def before_import(self) -> None:
        """In a rank, which loads a library itself until the template has learnt to."""
        if gc.isenabled() and not _has_threads():
            # Ids, because holding the objects would break a tuple that the script is still building.
            self._scripts_objects, self._mapped = set(map(id, gc.get_objects())), fitness.shared_libraries()
            gc.disable()

    def after_import(self, modules: list[object]) -> None:
        """`modules`: all that it has loaded, or none if the user's code had a part in it."""
        ids, self._scripts_objects = self._scripts_objects, None
        if ids is None:
            return
        try:
            if len(modules) >= _WORTH_FREEZING and len(ids) < _MOST_TO_THAW and not _has_threads():
                # Oldest first, which is the order in which Python finalizes a cycle.
                objects = [*gc.get_objects(2), *gc.get_objects(1), *gc.get_objects(0)]
                self._freeze([each for each in objects if id(each) not in ids], modules)
                finalization.unfreeze([each for each in objects if id(each) in ids])
                objects.clear()  # It has itself among them.
                self._put_off_unregistering(sys.modules)
            if modules:
                self._shared_libraries |= fitness.shared_libraries() - self._mapped
        finally:
            gc.enable()

    def finish(self, contents: Contents) -> None:
        """Call after the last exit hook."""
        if _CAN_SKIP and self.is_in_a_hurry() and not self._has_finalizers and not self._has_own_native_code():
            contents.release_main()
            # Python collects what it can, and then empties the modules that are left, newest first.
            last = sys.modules[_LAST_MODULE] = ModuleType(_LAST_MODULE)
            vars(last)["decision"] = _Decision(self._modules, lambda: self._thaw_all(contents), weakref.ref(last))
            _held.append(last)
        else:
            self._thaw_all(contents)

    def _thaw_all(self, contents: Contents) -> None:
        while self._put_off:
            self._put_off.pop(0)()
        contents.release()
        gc.unfreeze()

    def _put_off_unregistering(self, modules: Mapping[str, object]) -> None:
        """An exit hook of torch's takes its operators out of its own tables, which is part of freeing it."""

        def put_off(function: Callable[..., object], *arguments: object) -> None:
            if self.is_in_a_hurry():
                self._put_off.append(functools.partial(function, *arguments))
            else:
                function(*arguments)

        finalize = getattr(modules.get("weakref"), "finalize", None)
        for entry in getattr(finalize, FINALIZER_TABLE, {}).values():
            if getattr(entry.func, "__name__", "") == UNREGISTER_OPERATORS:
                entry.func = functools.partial(put_off, entry.func)

    def _freeze(self, objects: list[object], modules: Iterable[object]) -> None:
        self._has_finalizers |= bool(_those_that_would_act(objects))
        self._modules |= set(map(id, modules)) - {id(sys.modules["__main__"])}
        gc.freeze()

    def _has_own_native_code(self) -> bool:
        """It may have an exit handler in C."""
        new = fitness.shared_libraries() - self._shared_libraries
        return not all(map(_belongs_to_a_known_library, new)) or any(
            issubclass(kind, finalization.NativeFunction) for kind in set(map(type, gc.get_objects()))
        )


def _belongs_to_a_known_library(file: str) -> bool:
    """A pool worker, for one, loads NumPy's generators for itself."""
    return (
        libraries.is_standard(file) or libraries.top(file.partition("-packages/")[2].split("/")[0]) in libraries.KNOWN
    )


def _has_threads() -> bool:
    return count_other_threads() > listener.running


class _Decision:
    """Its end comes when the script's own objects have had theirs, and before any library is emptied."""

    def __init__(self, frozen: set[int], thaw: Callable[[], None], module: weakref.ref[ModuleType]) -> None:
        self._frozen, self._thaw, self._module = frozen, thaw, module

    def __del__(self) -> None:
        objects = gc.get_objects()
        modules = finalization.find_modules_to_clear(objects, self._module)
        left = _those_that_would_act(objects)
        if modules is None or not all(map(_is_of_a_known_library, left)) or _has_file_open_for_writing():
            del objects, left
            self._thaw()
            gc.collect()
            return
        for each in left:
            finalization.call_finalizer(each)
        finalization.skip_clearing(modules, self._frozen)
        # The C library runs these newest first, and gives `_exit` the real status.
        for function in (_libc._exit, _libc.fcloseall):
            _libc.on_exit(function, None)


def _those_that_would_act(objects: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if _has_finalizer(kind)} - {_Decision}
    return [each for each in objects if type(each) in kinds and _would_act(each)] if kinds else []


def _is_of_a_known_library(thing: Any) -> bool:
    """Such as a progress bar or a data set. Their finalizers do not depend on the order in which they run."""
    return libraries.top(getattr(type(thing).__del__, "__module__", "")) in (*libraries.KNOWN, "filelock")


def _has_finalizer(kind: type) -> bool:
    finalizer = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    if type(finalizer) is FunctionType:
        # One that calls nothing only lets go of other objects, and those are looked at themselves.
        return bytecode.makes_calls(finalizer.__code__)
    return finalizer is not None


def _would_act(thing: Any) -> bool:
    """Of an object that has a finalizer."""
    if gc.is_finalized(thing):
        return False
    if (type(thing).__module__, type(thing).__name__) in _ONLY_CLOSE_A_DESCRIPTOR:
        return False
    if type(thing) in finalization.GENERATOR_TYPES:
        frame = finalization.suspended_frame(thing)
        return frame is not None and bytecode.may_run_on_close(frame.f_code)
    if finalization.has_file_finalizer(type(thing)):
        # Python flushes the standard streams itself, and the others have nothing to lose unless they can write.
        try:
            return bool(
                thing.writable() and not isinstance(thing, (c_io.StringIO, c_io.BytesIO)) and thing.fileno() > 2
            )
        except ValueError:
            return not _is_closed(thing)
        except Exception:
            return True
    return True


def _is_closed(file: Any) -> bool:
    try:
        return bool(file.closed)
    except ValueError:
        return True  # Detached.


def _has_file_open_for_writing() -> bool:
    """Native code, HDF5 for one, may flush it only at the very end."""
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:
        try:
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:
            continue  # That of the listing itself.
        if S_ISREG(status.st_mode) and status.st_nlink and flags & (os.O_WRONLY | os.O_RDWR):
            return True
    return False
