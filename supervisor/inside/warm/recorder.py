"""Making an import in the template, and noting what each of its layers reads and does."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType

from .. import imports
from . import entropy, fork_safety, libraries
from .baseline import Baseline, environment
from .call_hooks import Spies
from .capture import Capture
from .effect_finder import Traces
from .effects import HeldBack, write_output
from .layers import Graph, Layer
from .used_names import Words

#: By package: all that its layers can reach, leading ones too.
_reach: dict[str, set[str]] = {}


class _UsersCode(BaseException):
    """No Exception, so that the library does not take it for a module that is missing."""


class Recorder(imports.Observer):
    """For one import. With a baseline, the import is one that will be hidden."""

    def __init__(self, graph: Graph, entry: str, baseline: Baseline | None = None, profile: bool = False) -> None:
        self.layers: list[Layer] = []
        self.new_modules: list[str] = []
        self._graph = graph
        self._entry = entry
        self._baseline = baseline
        self._profile = profile
        self._environment = environment()
        self._capture = Capture()
        self.terminals = self._capture.terminals
        self._fitness = fork_safety.Fitness()
        self._generators = entropy.SharedGenerators()
        self._spies = Spies(self)
        self._traces: Traces | None = None
        self._words: dict[Layer, Words] = {}
        self._seen = set(sys.modules)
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
        self._spies.install(hiding=self._baseline is not None)
        self._traces = Traces(self._baseline, self._graph) if self._baseline else None
        # It gets what is done outside any module's code, as by a lazy package that is asked for a name.
        outermost = self._push(self._entry, is_standard=False)
        previous, imports.observer = imports.observer, self
        try:
            statement() if statement else __import__(self._entry)
        except _UsersCode as found:
            outermost.unfit = f"it imports {found}, which is not an installed library"
        except BaseException as error:
            outermost.unfit = f"importing it failed with {error!r}"
        imports.observer = previous
        self._pop()
        self._spies.remove()
        self._renew_generators()
        outermost.unfit = outermost.unfit or self._trouble_of_the_whole()
        self._capture.close()

    def begin(self, spec: ModuleSpec) -> None:
        if libraries.is_probe(spec.name):
            return
        place = libraries.place_of(spec)
        if libraries.is_users(place):
            self.layer.unfit = f"it imports {place}, which is not an installed library"
            raise _UsersCode(place)
        if len(self._modules) == 1 or libraries.top(spec.name) != libraries.top(self.layer.name):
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
            self._spies.on_loaded(name, hiding=self._baseline is not None)
            if renew := entropy.RENEWALS.get(name):
                self.layer.effects.append(HeldBack(functools.partial(renew, sys.modules[name])))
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

    def _add_member(self, name: str, imported: dict[str, None]) -> None:
        self._seen.add(name)
        self.new_modules.append(name)
        self.layer.members.append(name)
        self._graph.modules[name], self._graph.layer_of[name] = sys.modules[name], self.layer
        self._graph.imports[name] = imported

    def _push(self, name: str, is_standard: bool) -> Layer:
        if self._open:
            self._leave(look_at_installed=not is_standard)
        self._open.append(layer := Layer(name, self._entry, is_standard, self._environment))
        self.layers.append(layer)
        if self._profile:
            self._words[layer] = Words()
            self._words[layer].resume()
        return layer

    def _pop(self) -> None:
        layer = self.layer
        self._leave(look_at_installed=not layer.is_standard)
        self._add_unloaded_members()
        if self._profile:
            layer.words, layer.not_loaded = self._words.pop(layer).collect()
        if self._traces and self._baseline:
            self._traces.finish(layer)
            self._baseline.add(name for name in layer.members if name in sys.modules)
        packages = {libraries.top(name) for name in (layer.name, *layer.imported)}
        layer.packages = packages.union(*(_reach.get(package, ()) for package in packages))
        _reach.setdefault(libraries.top(layer.name), set()).update(layer.packages)
        layer.not_loaded -= sys.modules.keys()
        layer.missed -= sys.modules.keys()
        self._open.pop()
        if self._open and self._profile:
            self._words[self.layer].resume()

    def _leave(self, look_at_installed: bool) -> None:
        """Another layer is about to run."""
        layer = self.layer
        if self._profile:
            self._words[layer].pause()
        for output in self._capture.take():
            layer.has_output = True
            layer.effects.append(HeldBack(functools.partial(write_output, *output)))
        if self._loaded_extension:
            layer.native_files += self._fitness.new_shared_libraries()
            self._loaded_extension = False
        if look_at_installed:
            layer.unfit = self._fitness.trouble() or layer.unfit
        if self._traces:
            self._traces.put_down_to(layer, look_at_installed, self._spies.is_spy)

    def _add_unloaded_members(self) -> None:
        """Modules that a library has put in `sys.modules` itself go with their nearest package."""
        layer, loading = self.layer, {name for name, _ in self._modules[1:]}
        others = {libraries.top(each.name) for each in self._open[1:-1]} - {libraries.top(layer.name)}
        for name in sorted(sys.modules.keys() - self._seen - loading):
            if not layer.members or libraries.is_probe(name) or libraries.top(name) in others:
                continue
            owner = name
            while owner and self._graph.layer_of.get(owner) is not layer:
                owner = owner.rpartition(".")[0]
            owner = owner or (layer.name if layer.name in layer.members else layer.members[-1])
            self._add_member(name, {owner: None})
            self._graph.imports[owner][name] = None

    def _renew_generators(self) -> None:
        for generator, state, layer, module in self._spies.generators:
            if generator.getstate() != state and module not in entropy.RENEWALS:
                layer.unfit = f"{module} draws random numbers when it is imported"
            renewal = HeldBack(generator.seed)
            renewal.order = -1
            layer.effects.append(renewal)

    def _trouble_of_the_whole(self) -> str | None:
        for library in self._generators.used():
            return f"it uses the global generator of {library} when it is imported"
        if self._traces and (setting := self._traces.changed_setting()):
            return f"it changes {setting} when it is imported"
        if self._fitness.has_new_shared_memory():
            return "it makes a semaphore or shared memory when it is imported"
        return "it starts a process" if fork_safety.has_children() else None
