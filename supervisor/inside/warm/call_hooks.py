"""Wrapping functions while the template imports, to record calls that a later comparison could not find."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType

from ..compat.cpython import importing
from ..compat.cpython.frames import get_frame
from ..compat.cpython.importing import as_importlib
from ..compat.cpython.logs import FIRST_FILTERS
from ..compat.cpython.process_state import RANDOMS_URANDOM, raw_variables
from ..compat.torch.state import MODULE_GENERATOR
from ..patching import is_ours
from . import entropy, libraries, loggers
from .effects import Deferred, VariableWrite
from .layers import Layer
from .namespaces import ABSENT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, Protocol

    class Recorder(Protocol):
        """What the hooks use of `recorder.Recorder`, which owns them."""

        new_modules: list[str]
        terminals: list[int]

        @property
        def layer(self) -> Layer: ...

        @property
        def module(self) -> str: ...

        def note_import(self, name: str, taken: Iterable[str]) -> None: ...

        def will_rank_repeat(self, frame: FrameType) -> bool: ...


#: The names under which a module may have imported one of the wrapped functions.
_IMPORTED_BY_NAME = (
    *("urandom", RANDOMS_URANDOM, "getpid", "mkdir", "isatty"),
    *("register", importing.IMPORT_BY_NAME, "basicConfig"),
)


class CallHooks:
    """For one import of the template's."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._replaced: list[tuple[Any, str, object, object]] = []
        self._writers: dict[str, Layer] = {}
        self._walk: list[object] = []
        #: Each `random.Random` that was seeded from the system, its state then, and the layer and module that did it.
        self.generators: list[tuple[Any, object, Layer, str]] = []

    def install(self, hiding: bool) -> None:
        self._on_environment()
        self._on_process()
        self._on_imports()
        if hiding:
            FIRST_FILTERS.insert(0, _warning_filter(self._recorder))
            self._replace(atexit, "register", self._defer_exit_hook)
        for name in ("random", "logging"):
            if name in sys.modules:
                self.on_loaded(name, hiding)

    def on_loaded(self, name: str, hiding: bool) -> None:
        if name == "random":
            self._on_random(sys.modules[name])
        elif name == "logging" and hiding:
            self._on_logging(sys.modules[name])

    def remove(self) -> None:
        FIRST_FILTERS[:] = [each for each in FIRST_FILTERS if not isinstance(each[1], _Matcher)]
        originals = {id(hook): original for _, _, original, hook in self._replaced}
        for owner, name, original, hook in self._replaced:
            if vars(owner).get(name) is hook:
                delattr(owner, name) if original is ABSENT else setattr(owner, name, original)
        # A module that ran `from os import urandom` still holds our wrapper.
        for module in self._recorder.new_modules:
            namespace = libraries.namespace_of(sys.modules.get(module))
            for name in _IMPORTED_BY_NAME:
                if id(namespace.get(name)) in originals:
                    namespace[name] = originals[id(namespace[name])]
        self._replaced.clear()

    def is_hook(self, value: object) -> bool:
        return any(value is hook for *_, hook in self._replaced)

    @property
    def _layer(self) -> Layer:
        return self._recorder.layer

    def _replace(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """The hook's first argument is the original. After `remove`, a leftover wrapper only calls the original."""
        original = getattr(owner, name)

        @as_importlib
        def call(*arguments: object, **keywords: object) -> object:
            return hook(original, *arguments, **keywords) if self._replaced else original(*arguments, **keywords)

        self._replaced.append((owner, name, vars(owner).get(name, ABSENT), call))
        setattr(owner, name, call)

    def _on_environment(self) -> None:
        def read(original: Any, mapping: Any, key: Any) -> object:
            if self._walk and self._walk[-1] == key:
                self._walk.pop()
            elif isinstance(key, (str, bytes)) and not self._recorder.will_rank_repeat(get_frame()):
                name, value = os.fsdecode(key), raw_variables(mapping).get(os.fsencode(key))
                found = None if value is None else os.fsdecode(value)
                self._layer.variables.setdefault(name, (found, self._writers.get(name)))
            return original(mapping, key)

        def write(original: Any, mapping: Any, key: Any, *value: Any) -> None:
            original(mapping, key, *value)
            name, new = os.fsdecode(key), os.fsdecode(*value) if value else None
            self._writers[name], self._layer.written[name] = self._layer, new
            self._layer.effects.append(VariableWrite(name, new))

        def walk(original: Any, mapping: Any) -> Iterator[object]:
            self._layer.walks_environment = True
            keys = list(original(mapping))
            self._walk = keys[::-1]
            return iter(keys)

        for name, hook in (("__getitem__", read), ("__setitem__", write), ("__delitem__", write), ("__iter__", walk)):
            self._replace(type(os.environ), name, hook)

    def _on_process(self) -> None:
        def getpid(original: Any) -> object:
            if (caller := _calling_package(get_frame())) and caller not in entropy.FORK_AWARE_PACKAGES:
                self._layer.problem = f"{self._recorder.module} asks for the process's id when it is imported"
            return original()

        def mkdir(original: Any, *arguments: object, **keywords: object) -> object:
            if _calling_package(get_frame()) == "tempfile" and MODULE_GENERATOR not in self._recorder.module:
                self._layer.problem = f"{self._recorder.module} makes a temporary folder when it is imported"
            return original(*arguments, **keywords)

        self._replace(os, "urandom", self._urandom)
        for hook in (getpid, mkdir):
            self._replace(os, hook.__name__, hook)
        # Our output is being captured in a file, so answer for the real one, which a rank will have.
        terminals = self._recorder.terminals
        self._replace(os, "isatty", lambda original, descriptor: descriptor in terminals or original(descriptor))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if descriptor in terminals:
                self._replace(stream, "isatty", lambda original: True)

    def _urandom(self, original: Any, size: int) -> object:
        if self._recorder.module not in entropy.REDO_IN_RANK:
            self._layer.problem = f"{self._recorder.module} draws random bytes when it is imported"
        return original(size)

    def _on_random(self, random: ModuleType) -> None:
        def seed(original: Any, generator: Any, a: object = None, *arguments: object, **keywords: object) -> None:
            original(generator, a, *arguments, **keywords)
            self.generators[:] = [each for each in self.generators if each[0] is not generator]
            if a is None and not _is_called_from("tempfile", get_frame()):
                self.generators.append((generator, generator.getstate(), self._layer, self._recorder.module))

        self._replace(random.Random, "seed", seed)
        # `secrets` and NumPy draw through this name.
        if not self.is_hook(vars(random)[RANDOMS_URANDOM]):
            self._replace(random, RANDOMS_URANDOM, self._urandom)

    def _on_logging(self, logging: ModuleType) -> None:
        def get(original: Any, manager: object, name: str) -> object:
            self._layer.loggers.add(name)
            return original(manager, name)

        def note_level(original: Any, logger: Any, *level: int) -> object:
            answer, decider = original(logger, *level), logger
            while decider.parent and not decider.level:
                decider = decider.parent
            name, deciding = (each.name if each.parent else loggers.ROOT for each in (logger, decider))
            if level:
                self._layer.log_calls.add((name, level[0], deciding, answer))
            elif _calling_package(get_frame()) != "logging":
                self._layer.log_calls.add((name, sys.maxsize, deciding, False))
            return answer

        def has_handlers(original: Any, logger: Any) -> object:
            self._layer.log_calls.add(
                (logger.name if logger.parent else loggers.ROOT, sys.maxsize, loggers.ROOT, False)
            )
            return original(logger)

        def configure(original: Any, **options: object) -> None:
            self._layer.loggers.add(loggers.ROOT)
            original(**options)

        self._replace(logging.Logger, "hasHandlers", has_handlers)
        self._replace(logging, "basicConfig", configure)
        self._replace(logging.Manager, "getLogger", get)
        self._replace(logging.Logger, "isEnabledFor", note_level)
        self._replace(logging.Logger, "getEffectiveLevel", note_level)

    def _on_imports(self) -> None:
        @as_importlib
        def statement(original: Any, name: str, *arguments: Any, **keywords: Any) -> object:
            module = original(name, *arguments, **keywords)
            given = dict(zip(("globals", "locals", "fromlist", "level"), arguments), **keywords)
            if given.get("level"):
                name = importing.resolve_name(name, importing.package_of(given["globals"]), given["level"])
            self._recorder.note_import(name, given.get("fromlist") or ())
            return module

        @as_importlib
        def by_name(original: Any, name: str, package: str | None = None, level: int = 0) -> object:
            module = original(name, package, level)
            self._recorder.note_import(importing.resolve_name(name, package, level) if level else name, ())
            return module

        self._replace(builtins, "__import__", statement)
        self._replace(importing.bootstrap, importing.IMPORT_BY_NAME, by_name)

    def _defer_exit_hook(self, original: Any, exit_hook: Any, /, *arguments: object, **keywords: object) -> object:
        """A module that was loaded earlier registers at once: `weakref` has one hook for all its users."""
        if _calling_package(get_frame()) not in ("", libraries.top_package(self._layer.name)):
            return original(exit_hook, *arguments, **keywords)
        self._layer.effects.append(Deferred(lambda: atexit.register(exit_hook, *arguments, **keywords)))
        return exit_hook


class _Matcher:
    """Used as a warning filter's pattern. It matches everything, and records the text."""

    pattern = text = ""

    def match(self, text: str) -> bool:
        self.text = text
        return True


def _warning_filter(recorder: Recorder) -> tuple[object, ...]:
    """A filter that matches nothing, and records the warnings that a filter of the script's would be tried on."""
    message, module = _Matcher(), _Matcher()

    class Asked(type):
        def __subclasscheck__(cls, category: type) -> bool:
            recorder.layer.warnings.append(
                (message.text, tuple(each.__name__ for each in category.__mro__), module.text)
            )
            if libraries.is_probe(module.text):
                recorder.layer.problem = "it gives a warning in the name of whoever imports it"
            return False

    return "default", message, Asked("Asked", (Warning,), {}), module, 0


def _callers(frame: FrameType | None) -> Iterator[str]:
    """The packages on the stack, innermost first, as far as the import in progress."""
    while frame and frame.f_code.co_name != importing.RUN_MODULE_CODE:
        name = frame.f_globals.get("__name__", "")
        if not is_ours(frame) and not libraries.is_probe(name):
            yield libraries.top_package(name)
        frame = frame.f_back


def _calling_package(frame: FrameType) -> str:
    return next(_callers(frame), "")


def _is_called_from(package: str, frame: FrameType) -> bool:
    return package in _callers(frame)
