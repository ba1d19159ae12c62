"""Making an import in the template, and noting what each of its layers reads and does."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

from .. import imports
from . import entropy, fork_safety, libraries
from .baseline import Baseline, environment
from .call_hooks import CallHooks
from .capture import OutputCapture
from .effect_finder import EffectFinder
from .effects import Deferred, write_output
from .layers import ImportGraph, Layer
from .repeated_lines import USES_RANK, RepeatedLines
from .used_names import UsedNames

#: By package: every package that its layers import, directly or not. Leading imports count too.
_reachable_packages: dict[str, set[str]] = {}


class _UsersCode(BaseException):
    """Not an Exception, so that the library does not catch it and take the module for missing."""


class Recorder(imports.Observer):
    """For one import. With a baseline, the import is one that will be hidden."""

    def __init__(self, graph: ImportGraph, entry: str, baseline: Baseline | None = None, profile: bool = False) -> None:
        self.layers: list[Layer] = []
        self.new_modules: list[str] = []
        self._graph = graph
        self._entry = entry
        self._baseline = baseline
        self._profile = profile
        self._environment = environment()
        self._capture = OutputCapture()
        self.terminals = self._capture.terminals
        self._fork_safety = fork_safety.ForkSafety()
        self._generators = entropy.SharedGenerators()
        self._lines = RepeatedLines(self._generators, lambda: setattr(self.layer, "problem", USES_RANK))
        self._call_hooks = CallHooks(self)
        self._effect_finder: EffectFinder | None = None
        self._used_names: dict[Layer, UsedNames] = {}
        self._seen = set(sys.modules)
        #: By open layer: the modules that a layer around it had put in `sys.modules` before it began.
        self._made_before: dict[Layer, set[str]] = {}
        self._loaded_extension = False
        #: The layers and the modules that are being loaded, each module with those that it has imported so far.
        self._open: list[Layer] = []
        self._modules: list[tuple[str, dict[str, None]]] = [(entry, {})]

    @property
    def layer(self) -> Layer:
        return self._open[-1]

    @property
    def module(self) -> str:
        return self._modules[-1][0]

    def run(self, statement: Callable[[], object] | None = None) -> None:
        """`statement` makes the import as the script does."""
        self._call_hooks.install(hiding=self._baseline is not None)
        self._effect_finder = EffectFinder(self._baseline, self._graph) if self._baseline else None
        # This layer gets what happens outside any module's code, as when a lazy package is asked for a name.
        outermost = self._push(self._entry, is_standard=False)
        previous, imports.observer = imports.observer, self
        try:
            statement() if statement else __import__(self._entry)
        except _UsersCode as found:
            outermost.problem = f"it imports {found}, which is not an installed library"
        except BaseException as error:
            outermost.problem = f"importing it failed with {error!r}"
        imports.observer = previous
        self._pop()
        self._call_hooks.remove()
        self._reseed_generators_in_rank()
        kept_rank = self._lines.finish()
        outermost.problem = outermost.problem or kept_rank or self._process_wide_problem()
        self._capture.close()

    def begin(self, spec: ModuleSpec) -> None:
        if libraries.is_probe(spec.name):
            return
        place = libraries.location_of(spec)
        if libraries.is_users(place):
            self.layer.problem = f"it imports {place}, which is not an installed library"
            raise _UsersCode(place)
        if len(self._modules) == 1 or libraries.top_package(spec.name) != libraries.top_package(self.layer.name):
            self._push(spec.name, libraries.is_standard(place))
        self._modules.append((spec.name, dict.fromkeys(filter(None, [spec.name.rpartition(".")[0]]))))
        self._loaded_extension |= libraries.is_extension(spec) and not self.layer.is_standard

    def end(self, spec: ModuleSpec, loaded: bool) -> None:
        if libraries.is_probe(spec.name):
            return
        name, imported = self._modules.pop()
        self._loaded_extension |= libraries.is_extension(spec) and not self.layer.is_standard
        if loaded:
            self._add_member(name, imported)
            self._modules[-1][1][name] = None
            self._generators.note(name)
            self._call_hooks.on_loaded(name, hiding=self._baseline is not None)
            if repeat := self._lines.on_loaded(name):
                self._graph.repeats[name] = repeat
            if redo := entropy.REDO_IN_RANK.get(name):
                self.layer.effects.append(Deferred(functools.partial(redo, sys.modules[name])))
        else:
            self._modules[-1][1].update(imported)
            self.layer.missed.add(name)
        if self.layer.name == name and len(self._open) > 1:
            self._pop()

    def missed(self, name: str) -> None:
        self.layer.missed.add(name)

    def note_import(self, name: str, taken: Iterable[str]) -> None:
        found = [name, *(each for part in taken if (each := f"{name}.{part}") in sys.modules)]
        module = sys.modules.get(name)
        if "*" in taken:
            self.layer.starred.add(name)
        if type(module) is not ModuleType:
            # A lazy package keeps a name that it has fetched, and imports nothing the second time.
            values = (libraries.namespace_of(module).get(part) for part in taken)
            found += [each.__module__ for each in values if callable(each) and type(each.__module__) is str]
        self._modules[-1][1].update(dict.fromkeys(found))
        self.layer.imported.update(found)

    def will_rank_repeat(self, frame: FrameType) -> bool:
        return self._lines.is_noting_rank(self.module, frame)

    def _add_member(self, name: str, imported: dict[str, None]) -> None:
        self._seen.add(name)
        self.new_modules.append(name)
        self.layer.members.append(name)
        self._graph.modules[name], self._graph.layer_of[name] = sys.modules[name], self.layer
        self._graph.imports[name] = imported

    def _push(self, name: str, is_standard: bool) -> Layer:
        if self._open:
            self._pause_layer(with_installed=not is_standard)
        self._open.append(layer := Layer(name, self._entry, is_standard, self._environment))
        self.layers.append(layer)
        self._made_before[layer] = sys.modules.keys() - self._seen if is_standard else set()
        if self._profile:
            self._used_names[layer] = UsedNames()
            self._used_names[layer].resume()
        return layer

    def _pop(self) -> None:
        layer = self.layer
        self._pause_layer(with_installed=not layer.is_standard)
        self._add_unloaded_members()
        if self._profile:
            layer.used_names, layer.not_loaded = self._used_names.pop(layer).collect()
        if self._effect_finder and self._baseline:
            self._effect_finder.finish(layer)
            self._baseline.add(name for name in layer.members if name in sys.modules)
        packages = {libraries.top_package(name) for name in (layer.name, *layer.imported)}
        layer.packages = packages.union(*(_reachable_packages.get(package, ()) for package in packages))
        _reachable_packages.setdefault(libraries.top_package(layer.name), set()).update(layer.packages)
        layer.not_loaded -= sys.modules.keys()
        layer.missed -= sys.modules.keys()
        self._open.pop()
        if self._open and self._profile:
            self._used_names[self.layer].resume()

    def _pause_layer(self, with_installed: bool) -> None:
        """Assign what has happened so far to the current layer, because another is about to run."""
        layer = self.layer
        if self._profile:
            self._used_names[layer].pause()
        for output in self._capture.take():
            layer.has_output = True
            layer.effects.append(Deferred(functools.partial(write_output, *output)))
        if self._loaded_extension:
            layer.native_files += self._fork_safety.new_shared_libraries()
            self._loaded_extension = False
        if with_installed:
            layer.problem = self._fork_safety.new_problem() or layer.problem
        if self._effect_finder:
            self._effect_finder.attribute_to(layer, with_installed, self._call_hooks.is_hook)

    def _add_unloaded_members(self) -> None:
        """Modules that a library has put in `sys.modules` itself go with their nearest package."""
        layer, loading = self.layer, {name for name, _ in self._modules[1:]}
        others = {libraries.top_package(each.name) for each in self._open[1:-1]} - {libraries.top_package(layer.name)}
        for name in sorted(sys.modules.keys() - self._seen - loading - self._made_before.pop(layer)):
            if not layer.members or libraries.is_probe(name) or libraries.top_package(name) in others:
                continue
            owner = name
            while owner and self._graph.layer_of.get(owner) is not layer:
                owner = owner.rpartition(".")[0]
            owner = owner or (layer.name if layer.name in layer.members else layer.members[-1])
            self._add_member(name, {owner: None})
            self._graph.imports[owner][name] = None

    def _reseed_generators_in_rank(self) -> None:
        for generator, state, layer, module in self._call_hooks.generators:
            if generator.getstate() != state and module not in entropy.REDO_IN_RANK:
                layer.problem = f"{module} draws random numbers when it is imported"
            reseed = Deferred(generator.seed)
            reseed.order = -1
            layer.effects.append(reseed)

    def _process_wide_problem(self) -> str | None:
        for library in self._generators.used():
            return f"it uses the global generator of {library} when it is imported"
        if self._effect_finder and (setting := self._effect_finder.changed_setting()):
            return f"it changes {setting} when it is imported"
        if self._fork_safety.has_new_shared_memory():
            return "it makes a semaphore or shared memory when it is imported"
        return "it starts a process" if fork_safety.has_children() else None
