"""The inside of importlib."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

_BOOTSTRAP = "_frozen_importlib"
#: The two halves of importlib that are built into Python. `external` has the path finder and the file loaders.
bootstrap: Any = sys.modules[_BOOTSTRAP]
external: Any = sys.modules["_frozen_importlib_external"]
#: How the file names of both begin.
IMPORTLIB_FILES = "<frozen importlib._bootstrap"

#: Functions of `bootstrap`: one runs a module's spec, one asks the finders, and one is behind `import_module`.
LOAD, FIND, IMPORT_BY_NAME = "_load_unlocked", "_find_spec", "_gcd_import"
#: On the stack, this function is just outside the code of a module that is being imported.
RUN_MODULE_CODE = "_call_with_frames_removed"

# Only the template calls these two, so the probe must start even if they are missing.
#: (name, package, level) -> the absolute name of a relative import.
resolve_name: Any = getattr(bootstrap, "_resolve_name", None)
#: (a module's globals) -> the package that its relative imports start from.
package_of: Any = getattr(bootstrap, "_calc___package__", None)


def is_importlib(module: str) -> bool:
    return _BOOTSTRAP in module or module.startswith("importlib._boot")


def is_import_of(module: str, frame: FrameType) -> bool:
    """Whether it is the outermost frame of that module's import."""
    return frame.f_code.co_name == "_find_and_load" and frame.f_locals.get("name") == module


def as_importlib(function: Function) -> Function:
    """Give it importlib's file name, so that Python leaves its frames out of tracebacks and a warning's stack level."""
    function.__code__ = function.__code__.replace(co_filename=bootstrap._find_and_load.__code__.co_filename)
    return function


def replace_in_importlib(name: str, function: Callable[..., Any]) -> None:
    """Replace `LOAD` or `FIND`. Stack dumps show the replacement under the original's name."""
    as_importlib(function)
    function.__code__, function.__name__ = function.__code__.replace(co_name=name), name
    setattr(bootstrap, name, function)
    if name == FIND and "importlib.util" in sys.modules:
        vars(sys.modules["importlib.util"])[name] = function


def import_unlisted(name: str) -> Any:
    """Import a module for our own use. Of what that loads, only our own modules stay in `sys.modules`."""
    before = set(sys.modules)
    __import__(name)
    module = sys.modules[name]
    for added in sys.modules.keys() - before:
        if not added.startswith("_rankwarden_probe"):
            del sys.modules[added]
    return module
