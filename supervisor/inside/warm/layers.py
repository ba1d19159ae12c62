"""What the template has loaded, in layers: a layer is one import's modules of one package."""

from __future__ import annotations

from collections.abc import Container, Iterable

from .effects import Effect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Layer:
    def __init__(self, name: str, entry: str, is_standard: bool, environment: dict[str, str]) -> None:
        self.name = name
        #: The import that the template was making.
        self.entry = entry
        self.is_standard = is_standard
        self.members: list[str] = []
        self.effects: list[Effect] = []
        #: Why a process that has loaded it must not be forked, or must not hide it.
        self.problem: str | None = None

        # What it could see
        self.environment = environment
        #: The variables that it read, with what it found and which layer of the same entry had put that there.
        self.variables: dict[str, tuple[str | None, Layer | None]] = {}
        self.written: dict[str, str | None] = {}
        self.walks_environment = False
        #: Every name and short string in the code that ran, each between newlines.
        self.used_names = ""
        #: The modules that it imported, and those from which it imported everything.
        self.imported: set[str] = set()
        #: Its own package, and all that it imports, directly or not.
        self.packages: set[str] = set()
        self.starred: set[str] = set()
        #: Modules that it looked for and did not find: on the path, and in `sys.modules`.
        self.missed: set[str] = set()
        self.not_loaded: set[str] = set()
        self.native_files: list[str] = []
        self.loggers: set[str] = set()
        #: Logger and level that it would have logged at; the logger whose level decided; whether it did log.
        self.log_calls: set[tuple[str, int, str, bool]] = set()
        #: Text, the names of the category and its bases, and module.
        self.warnings: list[tuple[str, tuple[str, ...], str]] = []
        self.has_output = False
        #: The reprs of the simple values that it left in other modules, by module and name.
        self.left: dict[tuple[str, str], str] = {}

    def uses(self, name: str) -> bool:
        return f"\n{name}\n" in self.used_names

    def builds_on(self, package: str) -> bool:
        return package in self.packages


class ImportGraph:
    """Which module imports which."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.modules: dict[str, object] = {}
        self.layer_of: dict[str, Layer] = {}
        self.imports: dict[str, dict[str, None]] = {}
        #: By module: the effect that sets it as an attribute of a package from another layer.
        self.bindings: dict[str, Effect] = {}
        #: By module: a line of it that a rank runs again. Its layer may be shown before the module itself is.
        self.repeats: dict[str, Effect] = {}
        self._walks: dict[str, list[str]] = {}

    def prepare(self, entries: Iterable[str]) -> None:
        """Walking the graph in a rank would copy its pages, so the usual walks are made once, here."""
        self._walks = {}
        walks = {name: self.closure(name, ()) for name in entries if name in self.imports}
        for by_name in (self.modules, self.layer_of):
            pack_keys(by_name)
        for layer in self.layers:
            layer.imported = set("\0".join(layer.imported).split("\0"))
        packed = {name: name for name in self.modules}
        self._walks = {name: [packed[each] for each in walk] for name, walk in walks.items()}

    def closure(self, name: str, present: Container[str]) -> list[str]:
        """The modules that importing this one would load, in the order in which they would be finished."""
        if name in self._walks:
            return [each for each in self._walks[name] if each not in present or each == name]
        found: list[str] = []
        seen = {name}
        stack = [(name, iter(self.imports[name]))]
        while stack:
            for other in stack[-1][1]:
                if other not in seen and other in self.imports and other not in present:
                    seen.add(other)
                    stack.append((other, iter(self.imports[other])))
                    break
            else:
                found.append(stack.pop()[0])
        return found

    def clear(self) -> None:
        for layer in self.layers:
            layer.effects.clear()
        self.modules.clear()
        self.bindings.clear()
        self.repeats.clear()

    def sought_on_path(self, modules: Iterable[str], layers: list[Layer]) -> dict[str, Layer]:
        """The top-level names that importing these modules looks for, whether it finds them or not."""
        found = {name: self.layer_of[name] for name in modules if "." not in name}
        return found | {name: layer for layer in layers for name in layer.missed if "." not in name}

    def layers_of(self, names: list[str]) -> list[Layer]:
        return list(dict.fromkeys(map(self.layer_of.__getitem__, names)))


def pack_keys(by_name: dict[str, Any]) -> None:
    """Replace the keys with copies that lie side by side. A rank that goes through them then copies a few pages."""
    names, values = "\0".join(by_name).split("\0"), list(by_name.values())
    by_name.clear()
    by_name.update(zip(names, values))
