"""What an import does to the process outside its own modules. The template undoes it, and a rank does it again."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable

from ..compat.cpython import logs
from . import baseline
from .namespaces import Namespace, Namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_numbers = itertools.count()


class Effect:
    #: True if it was not carried out in the template, so there is nothing to undo.
    is_deferred = False

    def __init__(self) -> None:
        self.order = next(_numbers)

    def do(self) -> None:
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError


class Deferred(Effect):
    is_deferred = True

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self._action = action

    def do(self) -> None:
        self._action()


class NameWrite(Effect):
    def __init__(self, group: Namespaces, space: Namespace, key: str, old: object, new: object) -> None:
        super().__init__()
        self.group, self.space, self.key, self.old, self.new = group, space, key, old, new

    def do(self) -> None:
        self.group.write(self.space, self.key, self.new)

    def undo(self) -> None:
        self.group.write(self.space, self.key, self.old)


class ModuleSwap(Effect):
    """The replacement of an earlier layer's module in `sys.modules`. Transformers replaces its own package."""

    def __init__(self, name: str, old: Any, new: Any) -> None:
        super().__init__()
        self._name, self._old, self._new = name, old, new

    def do(self) -> None:
        sys.modules[self._name] = self._new

    def undo(self) -> None:
        sys.modules[self._name] = self._old


class VariableWrite(Effect):
    """The template sets the whole environment before each import, so this has nothing to undo."""

    is_deferred = True

    def __init__(self, name: str, value: str | None) -> None:
        super().__init__()
        self.name, self.value = name, value

    def do(self) -> None:
        set_variable(self.name, self.value)


class ListEntry(Effect):
    """An entry added to `sys.path`, `sys.meta_path`, `sys.path_hooks`, the warning filters or logging's handlers."""

    def __init__(self, list_name: str, entries: list[Any], entry: object, in_front: bool) -> None:
        super().__init__()
        self._entries = entries
        self.list_name, self.entry, self._in_front = list_name, entry, in_front

    def do(self) -> None:
        entries = self._list()
        if self.list_name == "filters":
            if self.entry in entries and not self._in_front:
                return
            self.undo()
        entries.insert(0 if self._in_front else len(entries), self.entry)

    def undo(self) -> None:
        if self.entry in (entries := self._list()):
            entries.remove(self.entry)
        if self.list_name == "filters":
            logs.note_filters_changed()

    def _list(self) -> list[Any]:
        """The script may have put a new list in the place of the one that the template had."""
        return baseline.filters() if self.list_name == "filters" else getattr(sys, self.list_name, self._entries)


class LoggerChange(Effect):
    """A change to a logger that already existed."""

    def __init__(self, logger: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
        super().__init__()
        self._logger, self._old, self._new = logger, old, new

    def do(self) -> None:
        self._set(self._new)

    def undo(self) -> None:
        self._set(self._old)

    def _set(self, fields: dict[str, Any]) -> None:
        vars(self._logger).update({key: list(value) if type(value) is list else value for key, value in fields.items()})
        logs.clear_level_caches(self._logger.manager)


class NewLogger(Effect):
    """`undo` does nothing, because `HiddenLayers` removes all new loggers at once."""

    def __init__(self, logger: Any) -> None:
        super().__init__()
        self.logger = logger

    def do(self) -> None:
        logs.add_logger(self.logger)

    def undo(self) -> None:
        pass


def in_order(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda each: each.order)


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def write_output(descriptor: int, data: bytes) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    while data:
        data = data[os.write(descriptor, data) :]
