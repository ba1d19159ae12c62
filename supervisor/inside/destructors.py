"""Whether a destructor of the script's may still use torch.distributed after our teardown, as under torchrun."""

from __future__ import annotations

import gc
import os
import sys
from types import FunctionType, GeneratorType, ModuleType

from . import exit_hooks
from .compat.cpython import FINALIZER_TABLE
from .patching import OUR_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any


def may_use_groups() -> bool:
    return any(_may_use_torch(code, names) for code, names in _still_to_run())


def may_use_rpc() -> bool:
    """Needs more evidence than `may_use_groups`, since an agent that is left running can abort the process."""
    relevant = (code for code, names in _still_to_run() if _may_use_torch(code, names))
    return any("rpc" in name.lower() or name in ("to_here", "remote") for code in relevant for name in code.co_names)


def _still_to_run() -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """The code and globals of destructors, of suspended generators, and of finalizers that we have postponed."""
    objects = gc.get_objects()
    kinds: set[type] = set(map(type, objects))
    functions = [vars(base).get("__del__") for kind in kinds for base in type.__getattribute__(kind, "__mro__")]
    if any(package == "weakref" for package, _ in exit_hooks.postponed):
        finalizers = list(getattr(sys.modules["weakref"].finalize, FINALIZER_TABLE).values())
        functions += [getattr(each.func, "__func__", each.func) for each in finalizers]
    yield from ((each.__code__, each.__globals__) for each in functions if type(each) is FunctionType)
    frames = (each.gi_frame for each in objects if type(each) is GeneratorType)
    yield from ((frame.f_code, frame.f_globals) for frame in frames if frame)


def _may_use_torch(code: CodeType, names: dict[str, Any]) -> bool:
    file = code.co_filename
    if str(names.get("__name__")).partition(".")[0] == "torch" or file.startswith((OUR_FOLDER, "<frozen")):
        return False
    if "-packages/" in file:
        modules = (each for each in list(names.values()) if type(each) is ModuleType)
        return any(each.__name__.partition(".")[0] == "torch" for each in modules)
    return not file.startswith(os.path.dirname(os.__file__) + os.sep)
