"""Loading the template's libraries: the script's leading imports, visible, and the learnt layers, hidden."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ..channel import FUNCTION_VARIABLE
from ..compat.torch.state import GENERATED_MODULE
from . import fork_safety, libraries, review
from .baseline import Baseline, environment
from .conflicts import VARIES, ConflictFinder, differing_variables
from .effects import set_variable
from .hidden import HiddenLayers
from .history import Entry, ImportHistory, is_current
from .layers import ImportGraph, Layer, pack_keys
from .leading import LeadingImports
from .recorder import Recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_INITIALIZES_CUDA = "it initializes CUDA when it is imported"
#: CUDA stays initialized, so each import that does it is found only by starting over. This many are found singly.
_MOST_CUDA_IMPORTS = 4


class StartOver(Exception):
    """Nothing can be unimported, so the template has to start again with what it has found out."""


class Preloader:
    """Its methods are called with `sys.path` as the script will have it."""

    def __init__(self, config: dict[str, Any], history: ImportHistory) -> None:
        self.history = history
        self.visible, self.graph = ImportGraph(), ImportGraph()
        self._config = config
        self._varying: list[str] = config["varying"]
        self._leading = LeadingImports(config["script"], config["module"], {*libraries.KNOWN, *self.wanted})
        self._stopped_at: list[str] = []
        if config["arguments_vary"]:
            self._leading.end_at(0, "the ranks' arguments differ")
        elif limit := history.findings.leading_limit:
            self._stopped_at = [name for name, _ in self._leading.imports[limit[0] :][:1]]
            self._leading.end_at(limit[0], f"{limit[1]} cannot be preloaded: {limit[2]}")
        self._loaded: list[Entry] = []
        self._checked_start_id = b""

    @property
    def wanted(self) -> list[str]:
        return [libraries.top_package(name) for name in self._config["preload"]]

    @property
    def looked_through(self) -> frozenset[str]:
        """The packages that cannot be preloaded, and whose own imports the ranks are to note."""
        left_out = (*self._stopped_at, *(name for name in self.history.findings.excluded if "." not in name))
        return libraries.LIGHTNING.intersection(map(libraries.top_package, left_out))

    def why_useless(self) -> str | None:
        """Why a rank would gain nothing from this template."""
        names = [name for name, _ in (*self._leading.imports, *self._entries())]
        if self._config["insist"] or self.wanted or not libraries.HEAVY.isdisjoint(map(libraries.top_package, names)):
            return None
        if self.looked_through and self._config["may_hide"]:
            return None
        for entry, (layer, reason) in self.history.findings.excluded.items():
            if libraries.top_package(entry) in libraries.HEAVY:
                return f"{layer} cannot be preloaded: {reason}"
        if FUNCTION_VARIABLE in os.environ:
            return "the function's imports are not known yet"
        return self._leading.ended_by

    def left_out(self) -> dict[str, str]:
        findings = self.history.findings
        return dict([*findings.excluded.values(), *([findings.leading_limit[1:]] if findings.leading_limit else [])])

    def load_leading(self) -> None:
        for position, (name, statement) in enumerate(self._leading.imports):
            recorder = Recorder(self.visible, name)
            recorder.run(statement)
            self.visible.layers += recorder.layers
            self.visible.imports.clear()
            for layer, reason in self._problems(recorder.layers):
                self._limit_leading(position, layer.name, reason)
            if _has_initialized_cuda(recorder.layers):
                self._limit_leading(position, name, _INITIALIZES_CUDA)
        # Only now, since a library may have added to the path.
        self.conflict_finder = ConflictFinder(self.graph, sys.path, self._varying)
        self._leading_conflict_finder = ConflictFinder(self.visible, sys.path, self._varying)
        self._leading_sought = self.visible.sought_on_path(self.visible.modules, self.visible.layers)
        self.baseline = Baseline()
        self.hidden = HiddenLayers(self.graph, self.baseline, self.conflict_finder)
        self._environment = environment()

    def learn(self) -> None:
        """Load the entries that are new, and review them all against the reports."""
        findings = self.history.findings
        rejected: dict[str, tuple[str, str]] = {}
        if new := [entry for entry in self._entries() if entry not in self._loaded]:
            self.hidden.show_all()
            for position, entry in enumerate(new):
                known_layers = len(self.graph.layers)
                rejected |= self._load(entry)
                if _has_initialized_cuda(self.graph.layers[known_layers:]):
                    rejected |= self._rejected_for_cuda([name for name, _ in new[position:]])
                    break
            self._set_environment({})
            self.hidden.hide_all(name for name, _ in self._loaded)
        rejected |= self._rejected_entries()
        for by_name in (sys.modules, self.baseline.modules):
            pack_keys(by_name)
        self.baseline.prepare()
        findings.stamps = self._stamps() | findings.stamps
        if rejected:
            findings.excluded = rejected | findings.excluded
            findings.forget_used_names()
        self.history.save()
        if rejected:
            raise StartOver

    def check_files(self, start_id: bytes | None) -> None:
        """Start over if the script has been edited since the last attempt, or a package installed.

        Processes that start together have one `start_id`, and share one check of the installed files.
        """
        stamps = self._leading.stamps | self.history.users_files()
        if start_id and start_id != self._checked_start_id:
            stamps, self._checked_start_id = stamps | self.history.findings.stamps, start_id
        path = list(map(os.path.abspath, sys.path))
        conflict = self._leading_conflict_finder.path_conflict(self._leading_sought, self.visible.layers, path)
        if conflict or not is_current(stamps):
            self.history.forget_findings()
            raise StartOver

    def is_changed_by(self, variables: dict[str, str]) -> bool:
        """Whether a library would have loaded differently with these variables. Optional submodules do not count."""
        layers = [*self.visible.layers, *(layer for layer in self.graph.layers if "." not in layer.entry)]
        for layer in layers:
            differing = differing_variables(layer, variables)
            if any(self.conflict_finder.variable_conflicts(layer, differing, variables, layers)):
                return True
        return False

    def release_main(self) -> None:
        for modules in (self.baseline.modules, self.visible.modules, self.graph.modules):
            for name in ("__main__", "__mp_main__"):
                modules.pop(name, None)

    def release(self) -> None:
        """Drop our references, so that Python finalizes the modules in its usual order."""
        self.hidden.release()
        self.baseline.release()
        for graph in (self.visible, self.graph):
            graph.clear()

    def _entries(self) -> list[Entry]:
        return self.history.entries(self._config["preload"]) if self._config["may_hide"] else []

    def _limit_leading(self, position: int, layer: str, reason: str) -> None:
        findings = self.history.findings
        findings.leading_limit, findings.stamps = (position, layer, reason), self._stamps()
        findings.forget_used_names()
        self.history.save()
        raise StartOver

    def _load(self, entry: Entry) -> dict[str, tuple[str, str]]:
        """Returns {entry: (layer, reason)} if the entry cannot be preloaded, and otherwise nothing."""
        findings, position = self.history.findings, len(self._loaded)
        is_known = findings.entries[position : position + 1] == [entry]
        self._loaded.append(entry)
        self._set_environment(entry[1])
        recorder = Recorder(self.graph, entry[0], self.baseline, profile=not is_known)
        recorder.run()
        layers = recorder.layers
        self.graph.layers += layers
        if not is_known:
            findings.entries[position:] = [entry]
            findings.words[position:] = [[(each.name, each.used_names, each.not_loaded) for each in layers]]
        elif [each.name for each in layers] != [name for name, *_ in findings.words[position]]:
            findings.forget_used_names()
            raise StartOver
        for layer, (_, used_names, not_loaded) in zip(layers, findings.words[position]):
            layer.used_names, layer.not_loaded = used_names, not_loaded
        return next(({entry[0]: (layer.name, reason)} for layer, reason in self._problems(layers)), {})

    def _rejected_for_cuda(self, names: list[str]) -> dict[str, tuple[str, str]]:
        """`names`: the entry that has initialized CUDA, and those that are still to be loaded."""
        found = sum(reason == _INITIALIZES_CUDA for _, reason in self.history.findings.excluded.values())
        later = names[1:] if found + 1 >= _MOST_CUDA_IMPORTS else []
        rejected = {name: (name, "several imports before it initialize CUDA") for name in later}
        return {names[0]: (names[0], _INITIALIZES_CUDA)} | rejected

    def _problems(self, layers: list[Layer]) -> Iterator[tuple[Layer, str]]:
        for layer in layers[::-1]:
            if layer.problem:
                yield layer, layer.problem
            for name, (_, writer) in layer.variables.items():
                if name in self._varying and not writer:
                    yield layer, f"it reads {name} when it is imported, and that differs between processes"

    def _rejected_entries(self) -> dict[str, tuple[str, str]]:
        """The entries that need a layer which has a problem or a conflict."""
        graph, reports = self.graph, self.history.reports
        at_start = self._environment | dict.fromkeys(self._varying, VARIES)
        conflicts = dict(self._problems(graph.layers))
        for layer, reason in review.conflicts_in(reports, graph, self.conflict_finder, at_start):
            conflicts.setdefault(layer, reason)
        found: dict[str, tuple[str, str]] = {}
        for name, _ in self._loaded if conflicts else ():
            for layer in graph.layers_of(graph.closure(name, ())) if name in graph.modules else ():
                if layer in conflicts:
                    found.setdefault(name, (layer.name, str(conflicts[layer])))
        return found

    def _set_environment(self, variables: dict[str, str | None]) -> None:
        wanted, now = self._environment | variables, environment()
        for name in wanted.keys() | now.keys():
            if wanted.get(name) != now.get(name):
                set_variable(name, wanted.get(name))

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = map(libraries.file_of, [*self.visible.modules.values(), *self.graph.modules.values()])
        paths = {*filter(None, files), *filter(libraries.is_installed, sys.path)} - self.history.findings.stamps.keys()
        installed = {path: libraries.stamp_of(path) for path in paths if GENERATED_MODULE not in path}
        return installed | self._leading.stamps | self.history.users_files()


def _has_initialized_cuda(new_layers: list[Layer]) -> bool:
    """Asking takes a fork, which is saved after an import that has loaded no library."""
    return any(each.members and not each.is_standard for each in new_layers) and fork_safety.has_touched_cuda()
