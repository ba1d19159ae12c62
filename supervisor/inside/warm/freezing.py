"""Hiding the libraries' objects from the garbage collector, with `gc.freeze`.

A collection writes to every object that it visits, and each fork would then get its own copy of their pages.
Python never finalizes a frozen object, or anything that it holds, so `quick_exit` deals with them at the end.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Mapping

from .. import listener
from ..compat.cpython import FINALIZER_TABLE, finalization
from ..compat.cpython.threads import count_other_threads
from ..compat.torch.state import UNREGISTER_OPERATORS
from . import fork_safety, holes
from .finalizers import still_to_finalize

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", bool)
_MOST_TO_UNFREEZE, _FEWEST_MODULES_TO_FREEZE = 100_000, 20


class FrozenObjects:
    """The libraries' objects, which the collector skips."""

    def __init__(self) -> None:
        #: Whether the process is ending, and a restart or a loader is waiting for that.
        self.is_exit_awaited: Callable[[], bool] = bool
        self._postponed: list[Callable[[], object]] = []
        self.has_finalizers = False
        self.shared_libraries: set[str] = set()
        self.module_ids: set[int] = set()
        # While a rank imports a library
        self._script_object_ids: set[int] | None = None
        self._mapped: set[str] = set()

    def freeze(self, hidden: Mapping[str, object]) -> None:
        """In the template, where every object is a library's."""
        modules = {**sys.modules, **hidden}
        self._postpone_unregistering(modules)
        self._freeze(gc.get_objects(), modules.values())
        del modules
        self.shared_libraries = fork_safety.shared_libraries()
        # This empties Python's lists of free objects. They are scattered, and a fork would copy a page for each.
        gc.collect()
        holes.fill()
        _malloc_trim(0)

    def unfreeze_main(self) -> None:
        """Call in a fork. The script's globals go into a dict that was made, and so frozen, in the template."""
        finalization.unfreeze([sys.modules["__main__"], vars(sys.modules["__main__"])])
        gc.enable()

    def before_import(self) -> None:
        """Call before a rank imports a library that the template does not have yet. Its objects are frozen too."""
        if gc.isenabled() and not _has_threads():
            # Ids, because holding the objects would break a tuple that the script is still building.
            self._script_object_ids, self._mapped = set(map(id, gc.get_objects())), fork_safety.shared_libraries()
            gc.disable()

    def after_import(self, modules: list[object]) -> None:
        """`modules`: all that the import loaded. Empty if it failed or ran the user's code."""
        ids, self._script_object_ids = self._script_object_ids, None
        if ids is None:
            return
        try:
            if len(modules) >= _FEWEST_MODULES_TO_FREEZE and len(ids) < _MOST_TO_UNFREEZE and not _has_threads():
                # Oldest first, which is the order in which Python finalizes a cycle.
                objects = [*gc.get_objects(2), *gc.get_objects(1), *gc.get_objects(0)]
                self._freeze([each for each in objects if id(each) not in ids], modules)
                finalization.unfreeze([each for each in objects if id(each) in ids])
                objects.clear()  # The list contains itself.
                self._postpone_unregistering(sys.modules)
            if modules:
                self.shared_libraries |= fork_safety.shared_libraries() - self._mapped
        finally:
            gc.enable()

    def run_postponed(self) -> None:
        while self._postponed:
            self._postponed.pop(0)()

    def _postpone_unregistering(self, modules: Mapping[str, object]) -> None:
        """An exit hook of torch's unregisters its operators. That is needed only if torch is going to be freed."""

        def postpone(function: Callable[..., object], *arguments: object) -> None:
            if self.is_exit_awaited():
                self._postponed.append(functools.partial(function, *arguments))
            else:
                function(*arguments)

        finalize = getattr(modules.get("weakref"), "finalize", None)
        for entry in getattr(finalize, FINALIZER_TABLE, {}).values():
            if getattr(entry.func, "__name__", "") == UNREGISTER_OPERATORS:
                entry.func = functools.partial(postpone, entry.func)

    def _freeze(self, objects: list[object], modules: Iterable[object]) -> None:
        self.has_finalizers |= bool(still_to_finalize(objects))
        self.module_ids |= set(map(id, modules)) - {id(sys.modules["__main__"])}
        gc.freeze()


def _has_threads() -> bool:
    return count_other_threads() > listener.running
