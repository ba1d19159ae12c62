"""Keeping layers out of `sys.modules` until the script imports them, and showing one only if it has no conflict."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec

from .. import imports
from ..compat.cpython.logs import LOGGING_LOCK
from ..compat.cpython.threads import RLock
from ..compat.torch.state import WORKER_MODULES
from ..patching import try_call
from . import libraries, loggers, settings
from .baseline import Baseline, Snapshot, environment
from .conflicts import ConflictFinder, PossibleConflict, ProcessState
from .effects import Effect, ModuleSwap, NewLogger, in_order
from .layers import ImportGraph, Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: multiprocessing and torch change these as a child starts, and no import that the rank has made depends on them.
_SET_IN_A_WORKER = ("sys.stdin", "multiprocessing.", "threading.", LOGGING_LOCK, WORKER_MODULES)


class HiddenLayers:
    def __init__(self, graph: ImportGraph, baseline: Baseline, conflict_finder: ConflictFinder) -> None:
        self._graph = graph
        self._baseline = baseline
        self._conflict_finder = conflict_finder
        #: Modules of the template's that this process has not been shown.
        self._hidden: set[str] = set()
        self._shown: set[str] = set()
        #: The layers whose effects are in force.
        self._done: set[Layer] = set()
        #: The entries of `sys.meta_path` that the template had, or that a layer adds.
        self._finders: list[object] = []
        self._lock = RLock()
        self.is_in_a_worker = False

    def hide_all(self, entries: Iterable[str]) -> None:
        """In the template."""
        graph, effects = self._graph, self._all_effects()
        self._finders = list(sys.meta_path)
        loggers.take_out([each.logger for each in effects if isinstance(each, NewLogger)])
        for effect in reversed(effects):
            effect.undo()
        for name in list(graph.modules):
            if name in sys.modules:
                # A library may have put something else in a module's place since.
                graph.modules[name] = sys.modules.pop(name)
            else:
                del graph.modules[name], graph.imports[name]
            self._baseline.modules.pop(name, None)
        self._graph.prepare(entries)
        self._hidden = set(graph.modules)
        self._baseline.accept_all()

    def show_all(self) -> None:
        """Call in the template, before it loads more."""
        self._hidden.clear()
        self._put_in(list(self._graph.modules))
        for effect in self._all_effects():
            effect.do()

    def start(self, on_mismatch: Callable[[Layer, str], None]) -> None:
        """In a rank. If `on_mismatch` returns, the layer is shown all the same."""
        self._rank = os.getpid()
        self._on_mismatch = on_mismatch
        imports.supply = self._supply

    def release(self) -> None:
        imports.supply = None
        self._done.clear()

    def _all_effects(self) -> list[Effect]:
        effects = [*(each for layer in self._graph.layers for each in layer.effects), *self._graph.bindings.values()]
        return in_order(each for each in effects if not each.is_deferred)

    def _supply(self, spec: ModuleSpec) -> Any:
        name = spec.name
        if name not in self._hidden:
            return None
        with self._lock:
            if name not in self._hidden:
                return sys.modules.get(name)  # Another thread has shown it meanwhile.
            if not self._is_the_same_file(spec):
                return None
            modules = self._graph.closure(name, sys.modules)
            layers = self._graph.layers_of(modules)
            layer, snapshot = self._graph.layer_of[name], None
            try:
                asked_for = {module for each in layers for module in each.imported}
                snapshot = Snapshot(self._baseline, not all(each.is_standard for each in layers), asked_for)
                conflict = self._find_conflict(spec, modules, snapshot)
            except Exception as error:
                conflict = layer, PossibleConflict(f"the check failed with {error!r}")
            if conflict and self._can_import_again(layer):
                self._hidden -= {*layer.members}
                return None
            if conflict:
                self._on_mismatch(*conflict)
            self._show(modules, layers)
            if snapshot:
                try_call(self._baseline.accept, snapshot)
        return sys.modules[name]

    def _is_the_same_file(self, spec: ModuleSpec) -> bool:
        ours = libraries.namespace_of(self._graph.modules[spec.name]).get("__spec__")
        return ours is None or ours.name != spec.name or ours.origin == spec.origin

    def _find_conflict(self, spec: ModuleSpec, modules: list[str], snapshot: Snapshot) -> tuple[Layer, str] | None:
        layer_of = self._graph.layer_of
        if not libraries.is_loaded_plainly(spec):
            return layer_of[spec.name], f"an import hook loads {spec.name}"
        for name in modules:
            if name not in self._hidden:
                return layer_of[name], f"{name} has been loaded afresh, or taken out of sys.modules"
        changes = self._baseline.changes(snapshot)
        if os.getpid() != self._rank or self.is_in_a_worker:
            changes.names = [each for each in changes.names if not f"{each[1]}.{each[3]}".startswith(_SET_IN_A_WORKER)]
            changes.settings = [each for each in changes.settings if each != settings.SIGNAL_HANDLERS]
        process = ProcessState(changes, environment(), sys.modules)
        imported_again = {name for name in self._graph.modules if name in sys.modules and name not in self._shown}
        for layer in self._graph.layers_of(modules):
            for name in sorted(imported_again & layer.imported):
                return layer, f"it imports {name}, which has been loaded afresh"
        return self._conflict_finder.first_conflict(modules, process) or self._import_hook_conflict(spec.name, modules)

    def _import_hook_conflict(self, entry: str, modules: list[str]) -> tuple[Layer, str] | None:
        """Ask the script's own finders about each module, as a cold import would. Python has asked about the entry."""
        last = max((index for index, each in enumerate(sys.meta_path) if each is libraries.PATH_FINDER), default=0)
        finders = [each for each in sys.meta_path[:last] if each not in self._finders and hasattr(each, "find_spec")]
        for name in reversed(modules) if finders else ():
            ours = libraries.namespace_of(self._graph.modules[name]).get("__spec__")
            if name == entry or ours is None or ours.name != name:
                continue
            package = name.rpartition(".")[0]
            path = libraries.namespace_of(sys.modules.get(package) or self._graph.modules.get(package)).get("__path__")
            for finder in finders:
                try:
                    spec = finder.find_spec(name, path, None)
                except Exception:
                    return self._graph.layer_of[name], f"an import hook refuses {name}"
                if spec and not (spec.origin == ours.origin and libraries.is_loaded_plainly(spec)):
                    return self._graph.layer_of[name], f"an import hook loads {name}"
        return None

    def _can_import_again(self, layer: Layer) -> bool:
        """True if it has left nothing behind: no native state, and nothing in another installed library's tables."""
        if layer.is_standard:
            return True
        outside = layer.imported.difference(layer.members)
        return not (layer in self._done or layer.native_files or any(map(self._is_installed, outside)))

    def _is_installed(self, name: str) -> bool:
        return libraries.is_installed(libraries.file_of(sys.modules.get(name) or self._graph.modules.get(name)))

    def _show(self, modules: list[str], layers: list[Layer]) -> None:
        fresh = [layer for layer in layers if layer not in self._done]
        bindings = filter(None, map(self._graph.bindings.get, modules))
        repeats = filter(None, map(self._graph.repeats.get, modules))
        effects = in_order([*(each for layer in fresh for each in layer.effects), *bindings, *repeats])
        self._done.update(fresh)
        self._hidden.difference_update(modules)
        self._shown.update(modules)
        for name in modules:
            imports.about_to_import(name)
        # Other threads take a module in `sys.modules` for complete, so first apply the effects that they could see.
        later = [each for each in effects if each.is_deferred or isinstance(each, ModuleSwap)]
        for effect in effects:
            if not (effect.is_deferred or isinstance(effect, ModuleSwap)):
                effect.do()
        self._put_in(modules)
        for effect in later:
            effect.do()

    def _put_in(self, names: list[str]) -> None:
        modules = {name: self._graph.modules[name] for name in names}
        sys.modules.update(modules)  # type: ignore[arg-type]
        self._baseline.modules.update(modules)
