"""Known lines of libraries that give each process its own value. A warm rank runs them again.

Lightning and TorchMetrics note the rank in `rank_zero_only.rank`. In the template that holds a stand-in, and an
import that uses or keeps it is not preloaded. Rich draws one number from the global generator of `random`.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType

from .. import saves
from ..compat.other_libraries import DRAWING_LINES, RANK_LINES
from . import libraries
from .effects import Deferred, Effect
from .entropy import SharedGenerators

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

USES_RANK = "it uses its rank when it is imported"
#: Each `rank_zero_only` that the template has loaded. Between imports they have no rank.
_decorators: set[Any] = set()


class _UnknownRank:
    """Answers as 0 does, and reports that it was asked."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self.on_use = on_use


def _reporting(method: str) -> Callable[..., object]:
    def call(rank: _UnknownRank, *arguments: object) -> object:
        rank.on_use()
        return getattr(0, method)(*arguments)

    return call


for _method in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "index", "repr", "format", "add", "radd"):
    setattr(_UnknownRank, f"__{_method}__", _reporting(f"__{_method}__"))


class RepeatedLines:
    """For one import of the template's."""

    def __init__(self, generators: SharedGenerators, on_use_of_rank: Callable[[], None]) -> None:
        self._generators = generators
        self._rank = _UnknownRank(on_use_of_rank)
        self._noted_rank: set[str] = set()
        for decorator in _decorators:
            decorator.rank = self._rank

    def is_noting_rank(self, module: str, frame: FrameType) -> bool:
        """Whether the module that is being loaded has come to its line of `RANK_LINES`."""
        if module not in RANK_LINES:
            return False
        top = next(each for each in saves.walk_stack(frame) if each.f_code.co_name == "<module>")
        if _lines_of(top.f_code.co_filename)[top.f_lineno - 1 : top.f_lineno] != [RANK_LINES[module]]:
            return False
        self._noted_rank.add(module)
        return True

    def on_loaded(self, module: str) -> Effect | None:
        """Returns what a rank has to do when it imports this module."""
        namespace = libraries.namespace_of(sys.modules[module])
        if module in self._noted_rank:
            line, decorator = RANK_LINES[module], namespace["rank_zero_only"]
            decorator.rank = self._rank
            _decorators.add(decorator)
        elif module in DRAWING_LINES and DRAWING_LINES[module][0] in _lines_of(namespace["__file__"]):
            line, bits = DRAWING_LINES[module]
            self._generators.allow_draw(bits)
        else:
            return None
        code = compile(line, namespace["__file__"], "exec", dont_inherit=True)
        return Deferred(lambda: exec(code, namespace))

    def finish(self) -> str | None:
        """Returns the problem, if the import has kept the stand-in or replaced it."""
        replaced = [each for each in _decorators if vars(each).pop("rank", None) is not self._rank]
        kept = weakref.ref(self._rank)
        del self._rank
        return USES_RANK if replaced or kept() is not None else None


def _lines_of(file: str) -> list[str]:
    try:
        with open(file, "rb") as source:
            return [line.decode(errors="replace") for line in source.read().splitlines()]
    except OSError:
        return []
