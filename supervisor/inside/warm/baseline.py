"""The process as its imports alone would have left it, and what the script has changed in that."""

from __future__ import annotations

import os
import sys
from types import FunctionType, MethodType

from ..compat.cpython.logs import FIRST_FILTERS
from ..patching import OUR_FOLDER
from . import libraries, loggers, settings
from .namespaces import ABSENT, CLASS, MODULE, TABLE, Namespace, Namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable
    from typing import Any

    #: The installed package, if it is in one; module; the class or object in it; name; the repr of a simple value;
    #: and what is known of a function that has taken another's place.
    Name = tuple[str, str, str, str, str | None, str]

#: Kinds of replacement: the user's code replaces a library's; or a library replaces a method of its own class,
#: as torch wraps an optimizer's `step`.
USERS_PATCH, OWN_METHOD = "user", "own"


class Changes:
    """Plain data, so that a rank can send it to the template."""

    def __init__(self) -> None:
        #: None for one that was removed.
        self.variables: dict[str, str | None] = {}
        self.path: list[str] = []
        #: In `sys.modules`, and not put there by a plain import of a library; or taken out of it.
        self.modules: list[str] = []
        self.names: list[Name] = []
        self.settings: list[str] = []
        #: Those that were made or changed, with their levels.
        self.loggers: dict[str, int] = {}
        #: Action, message pattern, category, module pattern.
        self.filters: list[tuple[str, str, str, str]] = []

    def without(self, other: Changes) -> Changes:
        """Of names, loggers and filters, those that the other does not have."""
        rest = Changes.of(vars(self))
        rest.names = [each for each in self.names if each not in other.names]
        rest.loggers = dict(sorted(self.loggers.items() - other.loggers.items()))
        rest.filters = [each for each in self.filters if each not in other.filters]
        return rest

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Changes:
        changes = cls()
        vars(changes).update(fields)
        return changes


class Snapshot:
    """What the script had changed when an import began. Any further change by its end was made by the import."""

    def __init__(self, baseline: Baseline, with_installed: bool, modules: Collection[str] | None = None) -> None:
        """`modules`: all that the import will ask for, where that is known."""
        self.with_installed, self.modules = with_installed, modules
        self.names = {each: id(each[0].value(each[1])) for each in baseline.differing_names(with_installed)}
        self.swapped = baseline.swapped(modules)
        self.settings = settings.read()
        self.loggers = {name: loggers.state_of(each) for name, each in loggers.current().items()}
        self.filters = list(filters())


class Baseline:
    def __init__(self) -> None:
        self.standard, self.installed = Namespaces(with_data=False), Namespaces(with_data=True)
        self.modules: dict[str, object] = {}
        self.environment = environment()
        self.settings = settings.read()
        self.loggers: dict[str, loggers.State] = {}
        self.filters: list[Any] = []
        self.add(name for name, module in sys.modules.items() if not libraries.is_users(libraries.file_of(module)))
        self.accept_all()

    def add(self, names: Iterable[str]) -> None:
        """Start following these modules of libraries, which have just been loaded."""
        for name in list(names):
            module = self.modules[name] = sys.modules[name]
            if libraries.namespace_of(module).get("__name__") != "__main__" and not libraries.is_probe(name):
                self.group_of(name).add(name, module)

    def prepare(self) -> None:
        """In the template, once it has loaded what it will."""
        self.standard.prepare()
        self.installed.prepare()

    def swapped(self, among: Collection[str] | None = None) -> list[str]:
        """The modules that have been replaced in `sys.modules`."""
        known = self.modules
        names = list(known) if among is None else filter(known.__contains__, among)
        return [name for name in names if sys.modules.get(name, known[name]) is not known[name]]

    def group_of(self, name: str) -> Namespaces:
        return self.installed if _is_in_installed_package(name) else self.standard

    def differing_names(self, with_installed: bool) -> list[tuple[Namespace, str]]:
        return self.standard.differences() + (self.installed.differences() if with_installed else [])

    def changes(self, snapshot: Snapshot) -> Changes:
        changes, now = Changes(), environment()
        changes.variables = {name: now.get(name) for name, _ in sorted(now.items() ^ self.environment.items())}
        changes.path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        odd = sys.modules.keys() ^ self.modules.keys()
        changes.modules = sorted(
            name for name in (*odd, *snapshot.swapped) if type(name) is str and not libraries.is_probe(name)
        )
        changes.names = sorted(
            filter(None, (_describe(space, key) for space, key in snapshot.names if space.module in sys.modules)),
            key=str,
        )
        changes.settings = [
            name for name, value in snapshot.settings.items() if self.settings.get(name, ABSENT) != value
        ]
        changes.loggers = {
            name: state[0] for name, state in snapshot.loggers.items() if self.loggers.get(name) != state
        }
        changes.filters = [_describe_filter(*each) for each in snapshot.filters if each not in self.filters]
        if any(each not in snapshot.filters for each in self.filters):
            changes.filters.append(("default", "", "Warning", ""))
        return changes

    def accept(self, snapshot: Snapshot) -> None:
        """After an import: add the changes since the snapshot to the baseline, as the script did not make them."""
        self.standard.accept(snapshot.names)
        if snapshot.with_installed:
            self.installed.accept(snapshot.names)
            self.add(name for name in self.swapped(snapshot.modules) if name not in snapshot.swapped)
        for name, value in settings.read().items():
            if snapshot.settings.get(name, ABSENT) != value:
                self.settings[name] = value
        for name, logger in loggers.current().items():
            if self.loggers.get(name) == snapshot.loggers.get(name):
                self.loggers[name] = loggers.state_of(logger)
        self.filters += [each for each in filters() if each not in snapshot.filters]

    def accept_all(self) -> None:
        self.standard.accept({})
        self.installed.accept({})
        self.environment, self.settings, self.filters = environment(), settings.read(), list(filters())
        self.loggers = {name: loggers.state_of(each) for name, each in loggers.current().items()}

    def release(self) -> None:
        """Drop our references, so that Python finalizes the modules in its usual order."""
        self.standard.release()
        self.installed.release()
        self.modules.clear()


def environment() -> dict[str, str]:
    """The variables, read without the methods of `os.environ`, which the recorder wraps."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in settings.VARIABLES.copy().items()}


def filters() -> list[Any]:
    found: list[Any] = libraries.namespace_of(sys.modules.get("warnings")).get("filters", FIRST_FILTERS)
    return found


def is_submodule(space: Namespace, key: str, value: object) -> bool:
    """Whether the value is a submodule that importlib has set on its package."""
    return space.kind == MODULE and value is sys.modules.get(f"{space.module}.{key}", space)


def _is_in_installed_package(module: str) -> bool:
    return any(
        libraries.is_installed(libraries.file_of(sys.modules.get(each)))
        for each in (libraries.top_package(module), module)
    )


def _describe(space: Namespace, key: str) -> Name | None:
    package = libraries.top_package(space.module) if _is_in_installed_package(space.module) else ""
    if space.kind == TABLE:
        return package, space.module, "", space.name, None, ""
    value = space.value(key)
    is_new, is_users = key not in space.baseline, _is_users_code(value)
    is_cached = is_new and space.kind == MODULE and hasattr(type(space.owner), "__getattr__") and not is_users
    if is_cached or is_submodule(space, key, value):
        return None
    simple = repr(value) if settings.is_simple(value) else None
    is_own_method = space.kind == CLASS and type(value) is FunctionType and _package_of(value) == package
    how = OWN_METHOD if is_own_method else USERS_PATCH if is_users and not is_new else ""
    return package, space.module, space.name, key, simple, how


def _package_of(function: Any) -> str:
    return libraries.top_package(str(function.__globals__.get("__name__")))


def _is_users_code(value: object) -> bool:
    kind = type(value)
    if kind is MethodType or kind is staticmethod or kind is classmethod:
        return _is_users_code(value.__func__)  # type: ignore[attr-defined]
    if type(value) is FunctionType:
        file = value.__code__.co_filename
    else:
        home = getattr(value if issubclass(kind, type) else kind, "__module__", None)
        file = libraries.file_of(sys.modules.get(home)) if type(home) is str else ""
    return libraries.is_users(file) and not file.startswith(OUR_FOLDER)


def _describe_filter(action: str, message: Any, category: type, module: Any, line: int) -> tuple[str, str, str, str]:
    message, module = (getattr(each, "pattern", each) or "" for each in (message, module))
    return action, message, category.__name__, module
