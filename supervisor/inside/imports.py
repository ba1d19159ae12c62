"""Acting on a module when the script imports it. The probe imports no framework itself."""

from __future__ import annotations

import os
import sys

from .disguise import OUR_FOLDER, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_before: dict[str, Callable[[], None]] = {}
_after: dict[str, Callable[[Any], None]] = {}


def before_import(name: str, action: Callable[[], None]) -> None:
    _before[name] = action


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        quietly(action, sys.modules[name])
    else:
        _after[name] = action


def about_to_import(name: str) -> None:
    if action := _before.pop(name, None):
        quietly(action)


def imported(name: str, module: ModuleType) -> None:
    if action := _after.pop(name, None):
        quietly(action, module)


class Watcher:
    """First on `sys.meta_path`. It leaves the finding to the others."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _before and name not in _after and name != "rankwarden":
            return None
        later = sys.meta_path[[finder is self for finder in sys.meta_path].index(True) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if name == "rankwarden":
            return spec if spec and spec.origin else _own_spec()
        if spec and spec.loader:
            about_to_import(name)
            if name in _after and not isinstance(spec.loader, type):
                quietly(_tell_when_loaded, spec.loader)
        return spec


def _tell_when_loaded(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        execute(module)
        imported(module.__name__, module)

    loader.exec_module = exec_module


def _own_spec() -> ModuleSpec | None:
    """Lets a script call our functions in an interpreter where rankwarden is not installed."""
    from importlib.util import spec_from_file_location

    return spec_from_file_location("rankwarden", os.path.normpath(os.path.join(OUR_FOLDER, "..", "__init__.py")))
