"""What the template holds: the script's leading imports, in sight, and the layers that it has learnt, hidden."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ..compat.torch.state import GENERATED_MODULE
from . import fork_safety, libraries, review
from .baseline import Baseline, environment
from .conflicts import VARIES, Judge, differing_variables
from .effects import set_variable
from .hidden import Hidden
from .history import Entry, Notes, is_current
from .layers import Graph, Layer, pack_keys
from .leading import Leading
from .recorder import Recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class StartOver(Exception):
    """Nothing can be unimported, so the template has to start again with what it has found out."""


class Contents:
    """Its methods are called with `sys.path` as the script will have it."""

    def __init__(self, config: dict[str, Any], notes: Notes) -> None:
        self.notes = notes
        self.in_sight, self.graph = Graph(), Graph()
        self._config = config
        self._varying: list[str] = config["varying"]
        self._leading = Leading(config["script"], config["module"], {*libraries.KNOWN, *self.wanted})
        if config["arguments_vary"]:
            self._leading.end_at(0, "the ranks' arguments differ")
        elif limit := notes.findings.leading_limit:
            self._leading.end_at(limit[0], f"{limit[1]} cannot be preloaded: {limit[2]}")
        self._loaded: list[Entry] = []
        self._looked_for = b""

    @property
    def wanted(self) -> list[str]:
        return [libraries.top(name) for name in self._config["preload"]]

    def why_pointless(self) -> str | None:
        """Why a rank would gain nothing from this template."""
        names = [name for name, _ in (*self._leading.imports, *self._entries())]
        if self._config["insist"] or self.wanted or not libraries.HEAVY.isdisjoint(map(libraries.top, names)):
            return None
        for entry, (layer, reason) in self.notes.findings.excluded.items():
            if libraries.top(entry) in libraries.HEAVY:
                return f"{layer} cannot be preloaded: {reason}"
        return self._leading.ended_by

    def left_out(self) -> dict[str, str]:
        findings = self.notes.findings
        return dict([*findings.excluded.values(), *([findings.leading_limit[1:]] if findings.leading_limit else [])])

    def load_leading(self) -> None:
        for position, (name, statement) in enumerate(self._leading.imports):
            recorder = Recorder(self.in_sight, name)
            recorder.run(statement)
            self.in_sight.layers += recorder.layers
            self.in_sight.imports.clear()
            for layer, reason in self._unfit(recorder.layers):
                self._limit_leading(position, layer.name, reason)
        if fork_safety.has_touched_cuda():
            self._limit_leading(0, "torch", "an import initializes CUDA")
        # Only now, since a library may have added to the path.
        self.judge = Judge(self.graph, sys.path, self._varying)
        self._judge_of_leading = Judge(self.in_sight, sys.path, self._varying)
        self.baseline = Baseline()
        self.hidden = Hidden(self.graph, self.baseline, self.judge)
        self._environment = environment()

    def learn(self) -> None:
        """Load the entries that are new, and review them all against the reports."""
        findings = self.notes.findings
        unfit: dict[str, tuple[str, str]] = {}
        if new := [entry for entry in self._entries() if entry not in self._loaded]:
            self.hidden.show_all()
            for entry in new:
                unfit |= self._load(entry)
            self._set_environment({})
            if fork_safety.has_touched_cuda():
                unfit |= {name: (name, "an import initializes CUDA") for name, _ in new}
            self.hidden.hide_all(name for name, _ in self._loaded)
        unfit |= self._turned_down()
        for by_name in (sys.modules, self.baseline.modules):
            pack_keys(by_name)
        findings.stamps = self._stamps() | findings.stamps
        if unfit:
            findings.excluded = unfit | findings.excluded
            findings.forget_words()
        self.notes.save()
        if unfit:
            raise StartOver

    def check_files(self, occasion: bytes | None) -> None:
        """The script may have been edited since the last attempt, or a package installed.

        Processes that start together come with one `occasion`, and share one look at the installed files.
        """
        stamps = self._leading.stamps | self.notes.users_files()
        if occasion and occasion != self._looked_for:
            stamps, self._looked_for = stamps | self.notes.findings.stamps, occasion
        path = list(map(os.path.abspath, sys.path))
        modules, layers = list(self.in_sight.modules), self.in_sight.layers
        if not is_current(stamps) or self._judge_of_leading.to_path(modules, layers, path):
            self.notes.forget_findings()
            raise StartOver

    def is_changed_by(self, variables: dict[str, str]) -> bool:
        """Whether a library itself would have loaded differently in this environment. Its parts may not be needed."""
        layers = [*self.in_sight.layers, *(layer for layer in self.graph.layers if "." not in layer.entry)]
        for layer in layers:
            differing = differing_variables(layer, variables)
            if any(self.judge.to_variables(layer, differing, variables, layers)):
                return True
        return False

    def release_main(self) -> None:
        for modules in (self.baseline.modules, self.in_sight.modules, self.graph.modules):
            for name in ("__main__", "__mp_main__"):
                modules.pop(name, None)

    def release(self) -> None:
        """Python ends a module that nobody holds sooner than one that is held."""
        self.hidden.release()
        self.baseline.release()
        for graph in (self.in_sight, self.graph):
            graph.clear()

    def _entries(self) -> list[Entry]:
        return self.notes.entries(self._config["preload"]) if self._config["may_hide"] else []

    def _limit_leading(self, position: int, layer: str, reason: str) -> None:
        findings = self.notes.findings
        findings.leading_limit, findings.stamps = (position, layer, reason), self._stamps()
        findings.forget_words()
        self.notes.save()
        raise StartOver

    def _load(self, entry: Entry) -> dict[str, tuple[str, str]]:
        """Returns why it cannot stay, if it cannot."""
        findings, position = self.notes.findings, len(self._loaded)
        is_known = findings.entries[position : position + 1] == [entry]
        self._loaded.append(entry)
        self._set_environment(entry[1])
        recorder = Recorder(self.graph, entry[0], self.baseline, profile=not is_known)
        recorder.run()
        layers = recorder.layers
        self.graph.layers += layers
        if not is_known:
            findings.entries[position:] = [entry]
            findings.words[position:] = [[(each.name, each.words, each.not_loaded) for each in layers]]
        elif [each.name for each in layers] != [name for name, *_ in findings.words[position]]:
            findings.forget_words()
            raise StartOver
        for layer, (_, words, not_loaded) in zip(layers, findings.words[position]):
            layer.words, layer.not_loaded = words, not_loaded
        return next(({entry[0]: (layer.name, reason)} for layer, reason in self._unfit(layers)), {})

    def _unfit(self, layers: list[Layer]) -> Iterator[tuple[Layer, str]]:
        for layer in layers[::-1]:
            if layer.unfit:
                yield layer, layer.unfit
            for name, (_, writer) in layer.variables.items():
                if name in self._varying and not writer:
                    yield layer, f"it reads {name} when it is imported, and that differs between processes"

    def _turned_down(self) -> dict[str, tuple[str, str]]:
        """The entries that rest on a layer to which there is an objection."""
        graph, reports = self.graph, self.notes.reports
        at_start = self._environment | dict.fromkeys(self._varying, VARIES)
        objections = dict(self._unfit(graph.layers))
        for layer, reason in review.objections_of(reports, graph, self.judge, at_start):
            objections.setdefault(layer, reason)
        found: dict[str, tuple[str, str]] = {}
        for name, _ in self._loaded if objections else ():
            for layer in graph.layers_of(graph.closure(name, ())) if name in graph.modules else ():
                if layer in objections:
                    found.setdefault(name, (layer.name, str(objections[layer])))
        return found

    def _set_environment(self, variables: dict[str, str | None]) -> None:
        wanted, now = self._environment | variables, environment()
        for name in wanted.keys() | now.keys():
            if wanted.get(name) != now.get(name):
                set_variable(name, wanted.get(name))

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = map(libraries.file_of, [*self.in_sight.modules.values(), *self.graph.modules.values()])
        paths = {*filter(None, files), *filter(libraries.is_installed, sys.path)} - self.notes.findings.stamps.keys()
        installed = {path: libraries.stamp_of(path) for path in paths if GENERATED_MODULE not in path}
        return installed | self._leading.stamps | self.notes.users_files()
