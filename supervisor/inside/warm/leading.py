"""The imports that lead a script. Nothing of the user's runs before them, so loading them early changes nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection

from ..compat.cpython.bytecode import c_ast
from ..compat.cpython.importing import FIND, bootstrap
from ..compat.cpython.logs import FIRST_FILTERS
from . import libraries

_LARGEST_SOURCE = 4 * 2**20
_FROM_RUNPY = ("<frozen runpy>", 1, "runpy")


class _EndOfLeadingImports(Exception):
    """The next statement cannot safely be run early. The text says why."""


class LeadingImports:
    """Call with `sys.path` as the script will have it."""

    def __init__(self, script: str | None, module: str | None, known: Collection[str]) -> None:
        #: Each is a module, and a statement that imports it from the same file and line as the script does.
        self.imports: list[tuple[str, Callable[[], object]]] = []
        #: Why the leading imports end where they do.
        self.ended_by = "the script names no heavy library at its top"
        self.stamps: dict[str, tuple[int, int]] = {}
        self._known = known
        try:
            self._refuse_customization()
            if module:
                self._import(module, (), _FROM_RUNPY)
                self._import(f"{module}.__main__", (), _FROM_RUNPY)
            elif script:
                self._read(os.path.abspath(script), "__main__", "")
        except _EndOfLeadingImports as end:
            self.ended_by = str(end)

    def end_at(self, position: int, reason: str) -> None:
        self.imports, self.ended_by = self.imports[:position], reason

    def _refuse_customization(self) -> None:
        """Python runs these after the fork, and before it puts the script's folder on the path."""
        for name in ("sitecustomize", "usercustomize"):
            spec = libraries.PATH_FINDER.find_spec(name, sys.path[1:])
            if spec and not libraries.is_standard(libraries.location_of(spec)):
                raise _EndOfLeadingImports(f"{spec.origin} runs first")

    def _read(self, file: str, module: str, package: str) -> None:
        if file in self.stamps:
            raise _EndOfLeadingImports(f"{file} imports itself")
        self.stamps[file] = libraries.stamp_of(file)
        for position, statement in enumerate(_parse(file)):
            if isinstance(statement, c_ast.Import):
                for alias in statement.names:
                    self._import(alias.name, (), (file, statement.lineno, module))
            elif isinstance(statement, c_ast.ImportFrom):
                above = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
                if statement.level and package.count(".") + bool(package) < statement.level:
                    raise _EndOfLeadingImports(f"{file}:{statement.lineno} is outside its package")
                name = ".".join(filter(None, (above, statement.module)))
                self._import(name, tuple(alias.name for alias in statement.names), (file, statement.lineno, module))
            elif position or not (isinstance(statement, c_ast.Expr) and isinstance(statement.value, c_ast.Constant)):
                raise _EndOfLeadingImports(f"{file}:{statement.lineno} runs first")

    def _import(self, name: str, taken: tuple[str, ...], where: tuple[str, int, str]) -> None:
        package = libraries.top_package(name)
        if package == "rankwarden":
            return  # It does nothing that a library can see.
        spec = sys.modules[package].__spec__ if package in sys.modules else getattr(bootstrap, FIND)(package, None)
        place = libraries.location_of(spec) if spec else ""
        if libraries.is_standard(place) or (libraries.is_installed(place) and package in self._known):
            if where is _FROM_RUNPY:
                raise _EndOfLeadingImports(f"{name} is itself the program")
            self.imports.append((name, _statement(name, taken, *where)))
            return
        if not libraries.is_users(place):
            raise _EndOfLeadingImports(f"{package} is imported first, and is not known to be safe to preload")
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            if not spec or not libraries.is_loaded_plainly(spec) or not (spec.origin or ".py").endswith(".py"):
                raise _EndOfLeadingImports(f"{name} is imported first")
            folders = spec.submodule_search_locations
            if spec.origin:
                is_main = where is _FROM_RUNPY and not folders
                self._read(
                    spec.origin,
                    "__main__" if is_main else ".".join(parts[:depth]),
                    ".".join(parts[: depth if folders else depth - 1]),
                )
            if depth < len(parts):
                spec = libraries.PATH_FINDER.find_spec(parts[depth], list(folders)) if folders else None
        if taken and folders:
            raise _EndOfLeadingImports(f"names are taken from {name} first")


def _statement(name: str, taken: tuple[str, ...], file: str, line: int, module: str) -> Callable[[], object]:
    """Whether an import's warning is shown depends on the file and line of the statement, so both are kept."""
    text = "\n" * (line - 1) + (f"from {name} import {', '.join(taken)}" if taken else f"import {name}")
    return lambda: exec(compile(text, file, "exec", dont_inherit=True), {"__name__": module, "__file__": file})


def _parse(file: str) -> list[c_ast.stmt]:
    # The rank gives the warnings when it compiles the file.
    FIRST_FILTERS.insert(0, ("ignore", None, Warning, None, 0))
    try:
        with open(file, "rb") as source:
            text = source.read(_LARGEST_SOURCE + 1)
        if len(text) > _LARGEST_SOURCE:
            raise _EndOfLeadingImports(f"{file} is too large to read ahead")
        tree = compile(text, file, "exec", c_ast.PyCF_ONLY_AST, dont_inherit=True)
        # Some errors, such as a `return` outside a function, show only now, and then no import would run.
        assert isinstance(tree, c_ast.Module)
        compile(tree, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, RecursionError):
        raise _EndOfLeadingImports(f"{file} cannot be read ahead") from None
    finally:
        del FIRST_FILTERS[0]
    return tree.body
