"""Finding what a hidden layer has done to the rest of the process, by comparing before and after."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ..compat.cpython.logs import ALL_HANDLERS, FIRST_FILTERS
from . import libraries, loggers, settings, used_names
from .baseline import Baseline, is_submodule
from .effects import ListEntry, LoggerChange, ModuleSwap, NameWrite, NewLogger
from .layers import ImportGraph, Layer
from .namespaces import ABSENT, CLASS, MODULE, Namespace, Namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LOGGER_FIELDS = ("level", "propagate", "disabled", "handlers", "filters")
# Only native code sees a putenv, and the script's own `os.environ` is unchanged.
_HARMLESS_SETTINGS = ("the environment, by putenv", settings.CONTEXT_VARIABLE)


class EffectFinder:
    def __init__(self, baseline: Baseline, graph: ImportGraph) -> None:
        self._baseline = baseline
        self._graph = graph
        baseline.accept_all()
        self._lists = {name: list(entries) for name, entries in _lists().items()}
        self._loggers = {name: (loggers.state_of(each), _fields(each)) for name, each in loggers.current().items()}
        self._settings = settings.read()
        self._writes: dict[tuple[Layer, Namespace, str], NameWrite] = {}

    def attribute_to(self, layer: Layer, with_installed: bool, is_hook: Callable[[object], bool]) -> None:
        """Add all changes since the last call to the layer. A standard module changes no installed library."""
        for group in [self._baseline.standard, *[self._baseline.installed] * with_installed]:
            for change in group.accept({}):
                if not is_hook(change[-1]):
                    self._note_write(layer, group, *change)
        if with_installed:
            self._note_swaps(layer)
        self._note_lists(layer)
        self._note_loggers(layer)

    def finish(self, layer: Layer) -> None:
        """Drop the effects that the layer has reverted itself, and those that cannot be undone."""
        lists = _lists()
        layer.effects = [
            each
            for each in layer.effects
            if not (isinstance(each, NameWrite) and (each.old is each.new or not _can_be_undone(each)))
            if not (isinstance(each, ListEntry) and each.entry not in lists[each.list_name])
        ]

    def changed_setting(self) -> str | None:
        changed = (name for name, value in settings.read().items() if self._settings.get(name, value) != value)
        return next((name for name in changed if not name.startswith(_HARMLESS_SETTINGS)), None)

    def _note_write(
        self, layer: Layer, group: Namespaces, space: Namespace, key: str, old: object, new: object
    ) -> None:
        if is_submodule(space, key, new):
            self._graph.bindings[f"{space.module}.{key}"] = NameWrite(group, space, key, old, new)
        elif space.kind in (MODULE, CLASS):
            if settings.is_simple(new):
                layer.left[space.module, key] = repr(new)
            if write := self._writes.get((layer, space, key)):
                write.new = new
            else:
                self._writes[layer, space, key] = write = NameWrite(group, space, key, old, new)
                layer.effects.append(write)

    def _note_swaps(self, layer: Layer) -> None:
        for name in self._baseline.swapped():
            layer.effects.append(ModuleSwap(name, self._baseline.modules[name], sys.modules[name]))
            layer.imported.add(name)
            self._baseline.add([name])

    def _note_lists(self, layer: Layer) -> None:
        for name, entries in _lists().items():
            before, self._lists[name] = self._lists.get(name, []), list(entries)
            if entries != before:
                first_old = next((index for index, each in enumerate(entries) if each in before), 0)
                layer.effects += [ListEntry(name, entries, each, True) for each in entries[:first_old][::-1]]
                layer.effects += [
                    ListEntry(name, entries, each, False) for each in entries[first_old:] if each not in before
                ]

    def _note_loggers(self, layer: Layer) -> None:
        for name, logger in loggers.current().items():
            state, known = loggers.state_of(logger), self._loggers.get(name)
            if known and known[0] == state:
                continue
            self._loggers[name] = state, (fields := _fields(logger))
            if known:
                changed = [key for key in fields if fields[key] != known[1][key]]
                old, new = ({key: each[key] for key in changed} for each in (known[1], fields))
                layer.effects.append(LoggerChange(logger, old, new))
                layer.loggers.add(name)
            elif name != loggers.ROOT:
                layer.effects.append(NewLogger(logger))
                layer.loggers.add(name)


def _lists() -> dict[str, list[Any]]:
    # `dictConfig` closes every handler that there is.
    handlers = libraries.namespace_of(sys.modules.get("logging")).get(ALL_HANDLERS, [])
    of_sys = {name: getattr(sys, name) for name in ("path", "meta_path", "path_hooks")}
    return of_sys | {"filters": FIRST_FILTERS, "handlers": handlers}


def _fields(logger: Any) -> dict[str, Any]:
    values = {key: getattr(logger, key) for key in _LOGGER_FIELDS}
    return {key: list(value) if type(value) is list else value for key, value in values.items()}


def _can_be_undone(write: NameWrite) -> bool:
    """False for a module's or class's own state, such as a counter: it must match tables that are not undone."""
    if write.space.kind == CLASS:
        return not any(settings.is_simple(each) for each in (write.old, write.new)) and _is_code(write.new)
    if write.old is None and type(write.new) is str:
        return True  # Worked out at its first use, as `tempfile.tempdir` is.
    return write.old is ABSENT or not used_names.assigns_global(libraries.namespace_of(write.space.owner), write.key)


def _is_code(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")
