"""The end of a warm process.

Normally the frozen objects are unfrozen, and Python then does all that it does for `python script.py`. With torch
loaded that takes about a second, nearly all of it spent freeing the libraries.

When a restart or a loader is waiting, Python first finalizes the script's own objects. If nothing is then left that
would act at exit, the libraries are not freed. Otherwise they are unfrozen and freed after all.

Python's last work is to free its own tables, such as that of all names. That too is skipped, if the status is certain.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import os
import sys
import weakref
from collections.abc import Callable
from stat import S_ISREG
from types import FunctionType, ModuleType

from .. import outcome
from ..compat.cpython import finalization
from . import fork_safety, libraries
from .finalizers import still_to_finalize
from .freezing import FrozenObjects
from .preloader import Preloader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_libc = ctypes.CDLL(None)
# This also looks them up before the freeze. A ctypes function that is made later counts as the script's native code.
_CAN_SKIP = all(hasattr(_libc, name) for name in ("on_exit", "fcloseall", "exit"))
_LAST_MODULE = "_rankwarden_probe.last"
_kept_alive: list[object] = []


def prepare(frozen: FrozenObjects, preloader: Preloader) -> None:
    """Call after the last exit hook."""

    def unfreeze() -> None:
        frozen.run_postponed()
        preloader.release()
        gc.unfreeze()

    if _CAN_SKIP and frozen.is_exit_awaited() and not frozen.has_finalizers and not _has_own_native_code(frozen):
        preloader.release_main()
        # Python collects what it can, and then clears the modules that are left, newest first.
        last = sys.modules[_LAST_MODULE] = ModuleType(_LAST_MODULE)
        vars(last)["decision"] = _DecideWhenFreed(frozen.module_ids, unfreeze, weakref.ref(last), _will_exit_with_1())
        _kept_alive.append(last)
    else:
        unfreeze()


class _DecideWhenFreed:
    """Python frees this after the script's own objects, and before it clears any library's module."""

    def __init__(
        self, frozen: set[int], unfreeze: Callable[[], None], module: weakref.ref[ModuleType], exits_with_1: bool
    ) -> None:
        self._frozen, self._unfreeze, self._module = frozen, unfreeze, module
        self._exits_with_1 = exits_with_1

    def __del__(self) -> None:
        objects = gc.get_objects()
        modules = finalization.find_modules_to_clear(objects, self._module)
        left = still_to_finalize(objects, ignoring=_DecideWhenFreed)
        if modules is None or not all(map(_is_of_a_known_library, left)) or _has_file_open_for_writing():
            del objects, left
            self._unfreeze()
            gc.collect()
            return
        for each in left:
            finalization.call_finalizer(each)
        _flush_output(objects)
        finalization.skip_clearing(modules, self._frozen)
        # The C library runs these newest first, and gives `_exit` the real status.
        for function in (_libc._exit, _libc.fcloseall):
            _libc.on_exit(function, None)
        if self._exits_with_1:
            os.register_at_fork(after_in_child=_ExitWhenFreed())


class _ExitWhenFreed:
    """Python frees its fork hooks once it has cleared every module and thread, and flushed the standard streams."""

    def __init__(self) -> None:
        # The built-in names are gone by then, and this module's may be.
        self._collect, self._exit = gc.collect, _libc.exit

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        self._collect()
        self._exit(1)


def _flush_output(objects: list[Any]) -> None:
    """Python writes what destructors have printed only as it frees the stream, and a library may hold that."""
    kinds = {kind for kind in set(map(type, objects)) if finalization.is_file_type(kind)}
    streams = [each for each in objects if type(each) in kinds] if kinds else []
    for stream in (*streams, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream and stream.fileno() in (1, 2):
                stream.flush()


def _will_exit_with_1() -> bool:
    """True after an uncaught error, if no code of the script's has had a chance to choose another status."""
    if not (outcome.raised and isinstance(getattr(sys, "last_value", None), Exception)):
        return False
    hook: Any = getattr(sys, "excepthook", None)
    # `init_process_group` wraps the hook that it finds.
    while type(hook) is FunctionType and hook.__module__ == "torch.distributed.distributed_c10d":
        hook = next((cell.cell_contents for cell in hook.__closure__ or () if callable(cell.cell_contents)), None)
    if hook is not sys.__excepthook__ or outcome.requested_code is not None or sys.flags.inspect:
        return False
    # Python exits with 120 if it cannot flush these.
    streams: list[Any] = [sys.stdout, sys.stderr]
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return False
    try:
        for stream in streams:
            stream.flush()
    except (AttributeError, OSError, ValueError):
        return False
    return True


def _has_own_native_code(frozen: FrozenObjects) -> bool:
    """Native code that the script has loaded may have an exit handler in C."""
    new = fork_safety.shared_libraries() - frozen.shared_libraries
    return not all(map(_belongs_to_a_known_library, new)) or any(
        issubclass(kind, finalization.NativeFunction) for kind in set(map(type, gc.get_objects()))
    )


def _belongs_to_a_known_library(file: str) -> bool:
    """For example, a pool worker loads NumPy's generators itself."""
    return (
        libraries.is_standard(file)
        or libraries.top_package(file.partition("-packages/")[2].split("/")[0]) in libraries.KNOWN
    )


def _is_of_a_known_library(thing: Any) -> bool:
    """Such as a progress bar or a data set. Their finalizers do not depend on the order in which they run."""
    return libraries.top_package(getattr(type(thing).__del__, "__module__", "")) in (*libraries.KNOWN, "filelock")


def _has_file_open_for_writing() -> bool:
    """Native code, HDF5 for one, may flush it only at the very end."""
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2}:
        try:
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:
            continue  # The descriptor that `listdir` used.
        if S_ISREG(status.st_mode) and status.st_nlink and flags & (os.O_WRONLY | os.O_RDWR):
            return True
    return False
