"""Acting on a module when the script imports it. The probe imports no framework itself.

The hook is inside importlib and not on `sys.meta_path`, so finders and loaders are as they would be without us.
"""

from __future__ import annotations

import os
import sys

from .patching import OUR_FOLDER, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

bootstrap: Any = sys.modules["_frozen_importlib"]


class Observer:
    """Is told of each module that is really loaded."""

    def begin(self, spec: ModuleSpec) -> None:
        """Its code is about to run."""

    def end(self, spec: ModuleSpec, loaded: bool) -> None:
        """Its code has run, or has raised."""

    def missed(self, name: str) -> None:
        """No finder knows this name."""


observer = Observer()
#: Gives the module if the template has loaded it already, and None if it is to be loaded now.
supply: Callable[[ModuleSpec], ModuleType | None] | None = None
_before: dict[str, list[Callable[[], None]]] = {}
_after: dict[str, list[Callable[[Any], None]]] = {}


def before_import(name: str, action: Callable[[], None]) -> None:
    """Once, and at once if the module is there already."""
    if name in sys.modules:
        quietly(action)
    else:
        _before.setdefault(name, []).append(action)


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Each time that its code has run."""
    _after.setdefault(name, []).append(action)
    if name in sys.modules:
        quietly(action, sys.modules[name])


def about_to_import(name: str) -> None:
    for action in _before.pop(name, ()):
        quietly(action)


def as_importlib(function: Function) -> Function:
    """Python leaves importlib's frames out of tracebacks and of a warning's stack level. It knows them by file name."""
    function.__code__ = function.__code__.replace(co_filename=bootstrap._find_and_load.__code__.co_filename)
    return function


def install() -> None:
    load, find = bootstrap._load_unlocked, bootstrap._find_spec

    @as_importlib
    def _load_unlocked(spec: ModuleSpec) -> object:
        module = supply(spec) if supply else None
        if module is not None:
            return module
        about_to_import(spec.name)
        told, loaded = observer, False
        told.begin(spec)
        try:
            module = load(spec)
            loaded = True
            for action in _after.get(spec.name, ()):
                quietly(action, module)
        finally:
            told.end(spec, loaded)
        return module

    @as_importlib
    def _find_spec(name: str, path: object, target: object = None) -> object:
        spec = find(name, path, target)
        if name == "rankwarden" and not (spec and spec.origin):
            # Lets a script call our functions in an interpreter where rankwarden is not installed.
            package = os.path.normpath(os.path.join(OUR_FOLDER, "..", "__init__.py"))
            return sys.modules["_frozen_importlib_external"].spec_from_file_location(name, package)
        if spec is None:
            observer.missed(name)
        return spec

    bootstrap._load_unlocked, bootstrap._find_spec = _load_unlocked, _find_spec
    if "importlib.util" in sys.modules:
        vars(sys.modules["importlib.util"])["_find_spec"] = _find_spec


def privately(name: str) -> Any:
    """Import a module for our own use, and leave `sys.modules` as it was but for our own modules."""
    before = set(sys.modules)
    __import__(name)
    module = sys.modules[name]
    for added in sys.modules.keys() - before:
        if not added.startswith("_rankwarden_probe"):
            del sys.modules[added]
    return module
