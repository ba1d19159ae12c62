"""Reading a script, without running it, for what it imports and what it does before that.

A library that is loaded already cannot react to a variable that the script sets for it. We have
to know that before the fork: afterwards the only cure would be to run the script's start twice.
"""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder

from . import libraries

#: Stands for a change whose target we cannot tell.
ANYTHING = "*"
_CHANGES_THE_PROCESS = frozenset(
    ("load_dotenv", "sched_setaffinity", "cpu_affinity", "patch_all", "monkey_patch", "setdlopenflags", "exec")
)
_WRITES_ONE = ("setdefault", "pop", "__setitem__", "putenv", "unsetenv")
_MOST_BYTES = 1_000_000
_MOST_INSTALLED_FILES = 30


class Scan:
    def __init__(self, path: Sequence[str]) -> None:
        #: The top-level names that the user's code imports, anywhere.
        self.imports: set[str] = set()
        #: The variables that it sets, anywhere, each with the place.
        self.writes: dict[str, str] = {}
        #: For a library that is imported as the script starts: what has been set by then.
        self.writes_before: dict[str, dict[str, str]] = {}
        self.needs_dynamo = False
        self.files: dict[str, int] = {}
        self._path = list(path)
        self._so_far: dict[str, str] = {}
        self._functions: dict[str, list[tuple[ast.AST, str, str]]] = {}
        self._later: list[tuple[ast.AST, str, str]] = []
        self._bytes = 0
        self._installed_files = 0

    @property
    def is_current(self) -> bool:
        return all(_changed_at(file) == changed for file, changed in self.files.items())

    def run(self, script: str | None, module: str | None) -> None:
        if module:
            self._import(module, running=True)
            self._import(f"{module}.__main__", running=True)
        elif script:
            self._read(os.path.join(script, "__main__.py") if os.path.isdir(script) else script, "", running=True)
        while self._later:
            function, file, package = self._later.pop()
            for node in ast.iter_child_nodes(function):
                self._visit(node, file, package, running=False)

    def _import(self, name: str, running: bool) -> None:
        root = libraries.top(name)
        if root in libraries.SAFE:
            if running:
                self.writes_before.setdefault(root, dict(self._so_far))
                if root in libraries.HEAVY:
                    self.writes_before.setdefault("numpy", dict(self._so_far))
            return
        path: Sequence[str] | None = self._path
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            # By its last name alone, or a namespace package would look for its parent in sys.modules.
            if not path or not (spec := PathFinder.find_spec(parts[depth - 1], list(path))):
                return
            path = spec.submodule_search_locations
            if spec.origin and spec.origin.endswith(".py") and not libraries.is_standard(spec.origin):
                self._read(spec.origin, ".".join(parts[: depth if path else depth - 1]), running)

    def _read(self, file: str, package: str, running: bool) -> None:
        matters = running and "torch" not in self.writes_before
        if file in self.files:
            return
        if libraries.is_installed(file) and self.files:
            self._installed_files += 1
            if not matters or self._installed_files > _MOST_INSTALLED_FILES:
                return
        self.files[file] = _changed_at(file)
        try:
            self._bytes += os.path.getsize(file)
            if self._bytes > _MOST_BYTES:
                raise ValueError
            with open(file, "rb") as source, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source.read())
            self._visit(tree, file, package, running)
        except (OSError, SyntaxError, ValueError, RecursionError):
            if matters:
                self._write(ANYTHING, file, running)

    def _visit(self, node: ast.AST, file: str, package: str, running: bool) -> None:
        """In the order in which it would run. `running`: it runs as the script starts, as far as we can tell."""
        is_users = not libraries.is_installed(file)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if is_users:
                self._functions.setdefault(node.name, []).append((node, file, package))
                self._later.append((node, file, package))
            return
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in _imported(node, package):
                if is_users or libraries.top(name) in libraries.HEAVY:
                    self.imports.add(libraries.top(name))
                self.needs_dynamo |= is_users and name.rpartition(".")[2] in libraries.NEEDS_DYNAMO
                self._import(name, running)
            return
        for variable in _written(node):
            self._write(variable, f"{file}:{getattr(node, 'lineno', 0)}", running)
        self.needs_dynamo |= is_users and isinstance(node, ast.Attribute) and node.attr in libraries.NEEDS_DYNAMO
        for child in ast.iter_child_nodes(node):
            self._visit(child, file, package, running)
        if running and isinstance(node, ast.Call):
            self._call(_last_name(node.func))

    def _call(self, name: str) -> None:
        """We go by the name alone, and take any class to be the one whose `__init__` we have seen."""
        for called in (name, "__init__") if name[:1].isupper() else (name,):
            for function, file, package in self._functions.pop(called, ()):
                for node in ast.iter_child_nodes(function):
                    self._visit(node, file, package, running=True)

    def _write(self, variable: str, place: str, running: bool) -> None:
        self.writes.setdefault(variable, place)
        if running:
            self._so_far.setdefault(variable, place)


def _changed_at(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


def _imported(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
        return
    above = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
    base = ".".join(filter(None, [*above, node.module]))
    yield from (f"{base}.{alias.name}" for alias in node.names if base)


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_environ(node: ast.AST) -> bool:
    return _last_name(node) in ("environ", "environb")


def _literal(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANYTHING


def _written(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Subscript) and _is_environ(node.value) and not isinstance(node.ctx, ast.Load):
        yield _literal(node.slice)
    elif isinstance(node, ast.Assign) and _is_environ(node.value):
        yield ANYTHING  # It goes on under another name.
    elif isinstance(node, ast.AugAssign) and _is_environ(node.target):
        yield ANYTHING
    elif isinstance(node, ast.Call):
        name = _last_name(node.func)
        on_environ = isinstance(node.func, ast.Attribute) and _is_environ(node.func.value)
        if name in _WRITES_ONE and (on_environ or name.endswith("env")):
            yield _literal(node.args[0] if node.args else None)
        elif name in ("update", "clear") and on_environ:
            yield from (keyword.arg or ANYTHING for keyword in node.keywords)
            for argument in node.args:
                yield from map(_literal, argument.keys) if isinstance(argument, ast.Dict) else [ANYTHING]
        elif name in _CHANGES_THE_PROCESS:
            yield ANYTHING
