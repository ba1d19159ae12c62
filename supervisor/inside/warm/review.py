"""Checking the template's layers against the ranks' reports of the same imports."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping

from . import libraries
from .baseline import Changes
from .conflicts import ConflictFinder, ProcessState
from .layers import ImportGraph, Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _ModulesLoadedBy:
    """The first `count` modules that a rank loaded."""

    def __init__(self, positions: Mapping[str, int], count: int) -> None:
        self._positions, self._count = positions, count

    def __contains__(self, name: Any) -> bool:
        return self._positions.get(name, self._count) < self._count


def conflicts_in(
    reports: Iterable[Mapping[str, Any]],
    graph: ImportGraph,
    conflict_finder: ConflictFinder,
    environment: Mapping[str, str],
) -> Iterator[tuple[Layer, str]]:
    """`environment`: as a rank starts with it, with `VARIES` for the values that differ between ranks."""
    for report in reports:
        names = list(report["modules"])
        positions = {name: position for position, name in enumerate(names)}
        # Sightings are in the order in which the imports ended, so these come from libraries already complete.
        repeated: list[Changes] = []
        for sighting in report["sightings"]:
            if (name := sighting["name"]) not in graph.modules:
                continue
            if "trouble" in sighting:
                yield graph.layer_of[name], sighting["trouble"]
                continue
            changes, present = Changes.of(sighting["changes"]), _ModulesLoadedBy(positions, sighting["before"])
            changes = functools.reduce(Changes.without, repeated, changes)
            if "made" in sighting:
                repeated.append(Changes.of(sighting["made"]))
            modules = graph.closure(name, present)
            if found := conflict_finder.first_conflict(
                modules, ProcessState(changes, changed(environment, changes), present)
            ):
                yield found
            elif sighting["after"] is not None:
                loaded = {each: report["modules"][each] for each in names[sighting["before"] : sighting["after"]]}
                yield from _differences(graph, name, modules, loaded)


def changed(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes.variables}.items() if value is not None}


def _differences(
    graph: ImportGraph, entry: str, ours: list[str], theirs: Mapping[str, str]
) -> Iterator[tuple[Layer, str]]:
    """Differences between the modules that one import loaded here and in a rank."""
    for name in ours:
        if name not in theirs:
            yield graph.layer_of[entry], f"it imports {name} here, and did not in the script"
    for name, file in theirs.items():
        if name not in graph.modules and name not in sys.modules and not libraries.is_probe(name):
            yield graph.layer_of[entry], f"it imported {name} in the script, and does not here"
        elif (
            file and name != "__mp_main__" and name in graph.modules and file != libraries.file_of(graph.modules[name])
        ):
            yield graph.layer_of[name], f"the script found {name} at {file}"
