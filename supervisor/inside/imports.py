"""Acting on a module when the script imports it. The probe imports no framework itself.

The hook is inside importlib and not on `sys.meta_path`, so finders and loaders are as they would be without us.
"""

from __future__ import annotations

import os
import sys

from .compat.cpython import importing
from .patching import OUR_FOLDER, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Observer:
    """Is notified of each module whose code is run, and of each that is not found."""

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
_is_installed = False


def before_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once before the module is imported, or now if it already is."""
    if name in sys.modules:
        try_call(action)
    else:
        _before.setdefault(name, []).append(action)


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` each time that the module's code has run, and now if it is already imported."""
    _after.setdefault(name, []).append(action)
    if name in sys.modules:
        try_call(action, sys.modules[name])


def about_to_import(name: str) -> None:
    for action in _before.pop(name, ()):
        try_call(action)


def install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    load, find = getattr(importing.bootstrap, importing.LOAD), getattr(importing.bootstrap, importing.FIND)

    def load_module(spec: ModuleSpec) -> object:
        module = supply(spec) if supply else None
        if module is not None:
            return module
        about_to_import(spec.name)
        notified, loaded = observer, False
        notified.begin(spec)
        try:
            module = load(spec)
            loaded = True
            for action in _after.get(spec.name, ()):
                try_call(action, module)
        finally:
            notified.end(spec, loaded)
        return module

    def find_spec(name: str, path: object, target: object = None) -> object:
        spec = find(name, path, target)
        if name == "rankwarden" and not (spec and spec.origin):
            # Lets a script call our functions in an interpreter where rankwarden is not installed.
            package = os.path.normpath(os.path.join(OUR_FOLDER, "..", "__init__.py"))
            return importing.external.spec_from_file_location(name, package)
        if spec is None:
            observer.missed(name)
        return spec

    importing.replace_in_importlib(importing.LOAD, load_module)
    importing.replace_in_importlib(importing.FIND, find_spec)
