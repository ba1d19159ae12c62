"""The names in the code that ran during an import. An import cannot have read a name that is not among them."""

from __future__ import annotations

import re
from types import CodeType

from ..compat.cpython import bytecode
from ..compat.cpython.importing import IMPORTLIB_FILES
from ..patching import OUR_FOLDER

# What importlib reads has its own rules in `conflicts`.
_LEFT_OUT = (OUR_FOLDER, IMPORTLIB_FILES)
_UP_TO_THE_PACKAGE = re.compile(".*/(site|dist)-packages/")
_LONGEST_NAME = 80


class UsedNames:
    def __init__(self) -> None:
        self._profiler = bytecode.Profiler()

    def resume(self) -> None:
        self._profiler.enable(subcalls=False, builtins=False)

    def pause(self) -> None:
        self._profiler.disable()

    def collect(self) -> tuple[str, set[str]]:
        """The names, each between newlines, and the keys that were looked up in `sys.modules`.

        Each package whose code ran is among the names, as `<package>`.
        """
        names: set[str] = set()
        modules: set[str] = set()
        for entry in self._profiler.getstats():
            code = entry.code
            if isinstance(code, CodeType) and not code.co_filename.startswith(_LEFT_OUT):
                # A special method is called without being named.
                names.update(code.co_names, [code.co_name], _strings_in(code.co_consts))
                names.add(f"<{_UP_TO_THE_PACKAGE.sub('', code.co_filename).partition('/')[0].removesuffix('.py')}>")
                if "modules" in code.co_names:
                    modules |= bytecode.keys_looked_up_in_modules(code)
        return "\n".join(["", *names, ""]), modules


def _strings_in(constants: tuple[object, ...]) -> list[str]:
    found = []
    for each in constants:
        if isinstance(each, (tuple, frozenset)):
            found += _strings_in(tuple(each))
        elif isinstance(each, str) and len(each) <= _LONGEST_NAME and each.isascii() and " " not in each:
            found += each.split(".")
    return found


def assigns_global(namespace: dict[str, object], name: str) -> bool:
    """Whether one of a module's own functions or methods assigns this name of the module."""
    classes = [each for each in namespace.values() if issubclass(type(each), type)]
    for value in [*namespace.values(), *(each for kind in classes for each in vars(kind).values())]:
        while type(value).__name__ in bytecode.FUNCTION_TYPES:
            code = getattr(value, "__code__", None)
            if code and name in code.co_names and bytecode.stores_global(code, name):
                return True
            value = getattr(value, "__wrapped__", None) or getattr(value, "__func__", None)
    return False
