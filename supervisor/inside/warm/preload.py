"""Importing libraries in the template, noting what each one read, changed and left running."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

from ..disguise import is_ours
from . import libraries


class Unfit(Exception):
    """Importing this has made the process one that ranks must not be forked from."""


class Preloaded:
    """All by top-level package."""

    def __init__(self) -> None:
        #: The variables that it read as it was imported, with the values that it saw.
        self.reads: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
        #: Those read by parts that a cold process would import only later, if at all.
        self.late_reads: dict[str, str | None] = {}
        self.writes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.filters: defaultdict[str, list[Any]] = defaultdict(list)
        #: The other packages that came in with it.
        self.pulled_in: defaultdict[str, set[str]] = defaultdict(set)
        #: Optional imports that failed here, and might not in the script's folder.
        self.not_found: set[str] = set()
        self._at_start = set(sys.modules)

    @property
    def new_modules(self) -> dict[str, ModuleType]:
        return {name: module for name, module in sys.modules.items() if name not in self._at_start}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """We are last on `sys.meta_path` while importing, so nobody has found this one."""
        if path is None:
            self.not_found.add(name)

    def load(self, names: Sequence[str]) -> dict[str, str | None]:
        """Import these modules of one library. Returns the variables that were read."""
        root = libraries.top(names[0])
        is_late = root in sys.modules
        modules, filters, descriptors = set(sys.modules), list(warnings.filters), _descriptors()
        environment = dict(os.environ)
        for name, value in (write for writes in self.writes.values() for write in writes.items()):
            os.environ[name] = value
        as_left = dict(os.environ)
        sys.meta_path.append(self)
        try:
            with _Reads() as reads:
                for name in names:
                    _import(name)
        finally:
            sys.meta_path.remove(self)

        # What it did to the process is undone, to be done again when the script imports it.
        self.writes[root].update({name: value for name, value in os.environ.items() if as_left.get(name) != value})
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        self.filters[root][:0] = [each for each in warnings.filters if each not in filters]
        warnings.filters[:] = filters  # type: ignore[index]
        seen = {name: environment.get(name) for names_read in reads.values() for name in names_read}
        for package, names_read in reads.items():
            self.reads[package or root].update({name: seen[name] for name in names_read})
        if is_late:
            self.late_reads.update(seen)
        new = {name: module for name, module in sys.modules.items() if name not in modules}
        self.pulled_in[root].update(map(libraries.top, new))
        _require_fit(new, descriptors)
        return seen


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        # The job may have tried a submodule and done without it. If the library itself fails, the script must see that.
        if "." not in name:
            raise Unfit(f"importing it failed with {error!r}") from None


class _Reads:
    """Notes which package reads which variable. Walking through all of them is no reading."""

    def __enter__(self) -> defaultdict[str, set[str]]:
        reads: defaultdict[str, set[str]] = defaultdict(set)
        walk: deque[object] = deque()
        environ: Any = type(os.environ)
        self._original = get, iterate = environ.__getitem__, environ.__iter__

        def __getitem__(mapping: Any, name: Any) -> Any:
            if walk and walk[0] == name:
                walk.popleft()
            elif isinstance(name, (str, bytes)):
                reads[_calling_package(sys._getframe())].add(os.fsdecode(name))
            return get(mapping, name)

        def __iter__(mapping: Any) -> Iterator[Any]:
            walk.clear()
            walk.extend(iterate(mapping))
            return iter(list(walk))

        environ.__getitem__, environ.__iter__ = __getitem__, __iter__
        return reads

    def __exit__(self, *_: object) -> None:
        environ: Any = type(os.environ)
        environ.__getitem__, environ.__iter__ = self._original


def _calling_package(frame: FrameType | None) -> str:
    while frame and (is_ours(frame) or not libraries.is_installed(frame.f_code.co_filename)):
        frame = frame.f_back
    return libraries.top(frame.f_globals.get("__name__", "")) if frame else ""


def _descriptors() -> dict[str, str]:
    links = {}
    for number in os.listdir("/proc/self/fd"):
        try:
            links[number] = os.readlink(f"/proc/self/fd/{number}")
        except OSError:
            continue  # That of the listing itself.
    return links


def file_of(module: object) -> str:
    """Without waking a lazy module."""
    file = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) and os.path.isabs(file) else ""


def _require_fit(modules: dict[str, ModuleType], descriptors_before: dict[str, str]) -> None:
    for name, module in modules.items():
        file = file_of(module)
        generated = "/tmp" in file and name.startswith("_remote_module")
        if file and not (
            libraries.is_installed(file) or libraries.is_standard(file) or generated or name.startswith("_rankwarden")
        ):
            raise Unfit(f"it imports {file}, which is not an installed library")
    for _, target in _descriptors().items() - descriptors_before.items():
        if target not in ("/dev/null", "/dev/urandom") and ".so" not in os.path.basename(target):
            raise Unfit(f"it holds {target} open")
    # BLAS stops its threads for a fork, and only a child can tell whether CUDA has been touched.
    if (child := os.fork()) == 0:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        os._exit(int(bool(cuda and (cuda.is_initialized() or cuda._is_in_bad_fork()))))
    if os.waitpid(child, 0)[1]:
        raise Unfit("it initializes CUDA")
    if len(os.listdir("/proc/self/task")) > 1:
        raise Unfit("it starts threads")
