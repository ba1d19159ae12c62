"""Whether what a script has changed could make a layer load differently than it did in the template.

The template asks this of what the first attempt saw, and a warm rank asks again of what it sees itself.
"""

from __future__ import annotations

import functools
import mmap
import os
import re
from collections.abc import Collection, Container, Iterator, Mapping

from ..compat.cpython.importing import is_importlib
from ..compat.torch.distributed import DEFAULT_GROUP_ATTRIBUTE
from . import libraries, loggers, settings
from .baseline import OWN_METHOD, USERS_PATCH, Changes
from .layers import ImportGraph, Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: Stands for the value of a variable that differs between processes.
VARIES = "\0"
# Python itself uses these for every import.
_USED_BY_ALL = ("__import__", "__build_class__", "__path__", "path_hooks")


class PossibleConflict(str):
    """The text of a conflict that may change how a layer loads. A plain `str` is one that certainly does."""


class ProcessState:
    """A process that is about to import something."""

    def __init__(self, changes: Changes, environment: Mapping[str, str], present: Container[str]) -> None:
        self.changes = changes
        self.environment = environment
        self.present = present


class ConflictFinder:
    def __init__(self, graph: ImportGraph, path: list[str], varying: Collection[str]) -> None:
        self._graph = graph
        self._varying = varying
        #: The folders on the template's path, with their stamps.
        self._folders = {folder: libraries.stamp_of(folder) for folder in map(os.path.abspath, path)}

    def first_conflict(self, modules: list[str], process: ProcessState) -> tuple[Layer, str] | None:
        """The layer and the reason, if these modules cannot be shown together. Certain conflicts come first."""
        layers = self._graph.layers_of(modules)
        differing = functools.cache(lambda layer: differing_variables(layer, process.environment))
        by_entry = {layer.entry: layer for layer in layers}
        possible = None
        for layer in layers:
            variables = differing(by_entry[layer.entry])
            for reasons in (
                self.variable_conflicts(layer, variables, process.environment, layers),
                _module_conflicts(layer, process, self._graph.layer_of),
                _name_conflicts(layer, process.changes),
                _setting_conflicts(layer, process.changes),
                _logging_conflicts(layer, process.changes),
                _warning_conflicts(layer, process.changes),
            ):
                for reason in reasons:
                    if not isinstance(reason, PossibleConflict):
                        return layer, reason
                    possible = possible or (layer, reason)
        return self.path_conflict(self._graph.sought_on_path(modules, layers), layers, process.changes.path) or possible

    def variable_conflicts(
        self, layer: Layer, differing: Collection[str], environment: Mapping[str, str], together: Collection[Layer]
    ) -> Iterator[str]:
        for name, (value, writer) in layer.variables.items():
            # A pool worker inherits what the same import has set in its rank.
            if environment.get(name) not in (value, layer.written.get(name, value)) and writer not in together:
                why = "differs between processes" if environment.get(name) == VARIES else "has another value here"
                yield f"it reads {name} when it is imported, and that {why}"
        for name in differing:
            is_launchers = name in self._varying and not libraries.is_read_natively(name)
            if not is_launchers and name not in layer.variables and _may_read(layer, name):
                yield PossibleConflict(f"it may read {name} when it is imported, and that has another value here")

    def path_conflict(self, sought: dict[str, Layer], layers: list[Layer], path: list[str]) -> tuple[Layer, str] | None:
        to_look_up = set()
        if [folder for folder in dict.fromkeys(path) if folder in self._folders] != list(self._folders):
            to_look_up = set(sought)
        for folder in path:
            if self._folders.get(folder) == libraries.stamp_of(folder):
                continue
            entries = _entries_of(folder)
            to_look_up |= set(sought) if entries is None else sought.keys() & map(libraries.top_package, entries)
            if folder not in self._folders and any(each.endswith(("dist-info", "egg-info")) for each in entries or ()):
                for layer in layers:
                    if layer.uses("entry_points") or layer.uses("packages_distributions"):
                        return layer, f"it lists the installed packages, and {folder} has more of them"
        for name in sorted(to_look_up):
            expected: Any = libraries.namespace_of(self._graph.modules.get(name)).get("__spec__")
            if expected and expected.origin in ("built-in", "frozen"):
                continue
            found = libraries.PATH_FINDER.find_spec(name, path)
            # A folder with no __init__.py loses to a module later on the path, and a library could not use it.
            if (found and found.origin) != (expected and expected.origin) and (found or expected.has_location):
                return sought[name], f"{name} is at {found.origin}" if found else f"{name} is not on the path"
        return None


def differing_variables(layer: Layer, environment: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in layer.environment.items() ^ environment.items()})


def _may_read(layer: Layer, variable: str) -> bool:
    """Whether it may read the variable in a way that the recorder cannot see."""
    if layer.walks_environment and variable.partition("_")[0] + "_" in layer.used_names:
        return True
    if libraries.is_read_when_used(variable):
        return False
    if libraries.is_tritons(variable):
        return layer.builds_on("triton")
    if libraries.is_read_natively(variable):
        return bool(layer.native_files) or libraries.top_package(layer.name) == "torch"
    return any(_file_has(file, variable) for file in layer.native_files)


@functools.cache
def _file_has(path: str, variable: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(os.fsencode(variable) + b"\0") >= 0
    except (OSError, ValueError):
        return True


def _entries_of(folder: str) -> list[str] | None:
    """None for an archive, which could hold anything."""
    try:
        return os.listdir(folder)
    except NotADirectoryError:
        return None
    except OSError:
        return []


def _module_conflicts(layer: Layer, process: ProcessState, layer_of: Mapping[str, Layer]) -> Iterator[str]:
    for name in process.changes.modules:
        if (name in layer.imported or layer_of.get(name) is layer) and name != "__main__":
            yield f"it imports {name}, and the script has its own"
    for name in layer.missed | layer.not_loaded:
        if name in process.present:
            yield PossibleConflict(f"it asks for {name}, which only the script has loaded")


def _name_conflicts(layer: Layer, changes: Changes) -> Iterator[str]:
    for package, module, owner, name, value, how in changes.names:
        if package and not layer.builds_on(package):
            continue
        # A private attribute of a class, such as tqdm's lock, is read only by its own package's code.
        if package and owner and name[0] == "_" != name[-1] and how != USERS_PATCH and not layer.uses(f"<{package}>"):
            continue
        if how == OWN_METHOD and not layer.uses(owner):
            continue
        # Some of torch's functions have the default group as a default argument. If they are loaded before there is
        # one, they get None, which means the same group.
        if (module, owner, name) == DEFAULT_GROUP_ATTRIBUTE and libraries.top_package(layer.name) == "torch":
            continue
        if value is not None and layer.left.get((module, name)) == value:
            continue
        is_read = layer.uses(name) or (module in layer.starred and not owner and not name.startswith("_"))
        is_for_all = name in _USED_BY_ALL or is_importlib(module)
        is_printed_to = module == "sys" and name in ("stdout", "stderr") and layer.has_output
        # A library may find a patch under a name that it has computed.
        is_in_reach = how == USERS_PATCH and package
        if is_read or is_for_all or is_printed_to or is_in_reach:
            reason = f"{'.'.join(filter(None, (module, owner, name)))} is changed before it is imported"
            yield reason if is_read and how == USERS_PATCH else PossibleConflict(reason)


def _setting_conflicts(layer: Layer, changes: Changes) -> Iterator[str]:
    for setting in changes.settings:
        readers = settings.readers_of(setting)
        # torch imports parts of itself inside its own `no_grad`.
        if setting == settings.GRAD_MODE and libraries.top_package(layer.name) == "torch":
            continue
        if (
            settings.ANY_CODE in readers
            or (settings.NATIVE_CODE in readers and layer.native_files)
            or (settings.TORCH_CODE in readers and layer.builds_on("torch"))
            or any(map(layer.uses, readers))
        ):
            yield PossibleConflict(f"the script changes {setting} before it is imported")


def _logging_conflicts(layer: Layer, changes: Changes) -> Iterator[str]:
    for name, level in changes.loggers.items():
        if name in layer.loggers:
            yield PossibleConflict(f"the script sets up the logger {name or 'root'!r} before it is imported")
        for logger, call_level, decider, logged in layer.log_calls:
            if _is_under(logger, name) and (logged or (_is_under(name, decider) and level <= call_level)):
                yield PossibleConflict(
                    f"it logs to {logger or 'root'!r} when it is imported, and the script has set that up"
                )


def _is_under(logger: str, other: str) -> bool:
    return other == loggers.ROOT or f"{logger}.".startswith(f"{other}.")


def _warning_conflicts(layer: Layer, changes: Changes) -> Iterator[str]:
    for text, categories, module in layer.warnings:
        for action, message, category, source in changes.filters:
            applies = category in categories and re.match(message, text, re.IGNORECASE) and re.match(source, module)
            if applies and (action != "ignore" or layer.has_output):
                yield PossibleConflict(
                    f"it gives a {categories[0]} when it is imported, and the script has a filter for that"
                )
            if applies:
                break
