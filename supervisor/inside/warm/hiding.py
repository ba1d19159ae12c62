"""Keeping preloaded libraries out of sight until the script imports them."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from .. import channel, imports, listener, teardown
from ..disguise import is_ours, quietly, replace
from . import libraries
from .preload import Preloaded, file_of

_NAMES_A_MESSAGE = 1000


class Hidden:
    """A finder. It also notes the modules that were missing, for the template to learn."""

    def __init__(self, preloaded: Preloaded) -> None:
        self._preloaded = preloaded
        self._environment = dict(os.environ)
        self._cpus = os.sched_getaffinity(0)
        self._missed: list[str] = []
        self._misses_at_last_tick = 0
        self._packages: dict[str, dict[str, ModuleType]] = {}
        modules = preloaded.new_modules
        installed = {libraries.top(name) for name, module in modules.items() if libraries.is_installed(file_of(module))}
        for name, module in modules.items():
            if (
                (package := libraries.top(name)) in installed
                and package in modules
                and not package.startswith("_rankwarden")
            ):
                self._packages.setdefault(package, {})[name] = module

    def install(self) -> None:
        for modules in self._packages.values():
            for name in modules:
                del sys.modules[name]
        self._environment, self._cpus = dict(os.environ), os.sched_getaffinity(0)
        sys.meta_path.insert(1, self)
        listener.on_tick.append(self._report_when_settled)
        teardown.steps["sink"].append(self._report_missed)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._packages:
            if libraries.top(name) in libraries.SAFE:
                self._missed.append(name)
            return None
        original: ModuleSpec | None = self._packages[name][name].__spec__
        found = PathFinder.find_spec(name)
        if found and original and found.origin != original.origin:
            # The script has put another copy ahead on sys.path.
            del self._packages[name]
            return None
        spec = copy.copy(found or original or ModuleSpec(name, None))
        spec.loader = _Revealer(self, spec.loader)  # type: ignore[assignment]
        return spec

    def reveal(self, package: str) -> None:
        """Show a package, and if it is a library that we preloaded, what came in with it."""
        if (modules := self._packages.pop(package, None)) is None:
            return
        preloaded = self._preloaded
        for name in self.changed_for([package]):
            self._report_mismatch(name, package)
        imports.about_to_import(package)
        sys.modules.update(
            {name: module for name, module in modules.items() if name == package or name not in sys.modules}
        )
        if package in preloaded.pulled_in:
            bases = ["numpy", "torch"] if package in libraries.HEAVY else ["numpy"] * (package != "PIL")
            others = {each for root in (*bases, package) for each in preloaded.pulled_in.get(root, ())}
            for other in [*bases, *sorted(others)]:
                self.reveal(other)
        for name, value in preloaded.writes.get(package, {}).items():
            if os.environ.get(name) == self._environment.get(name):
                os.environ[name] = self._environment[name] = value
        for action, message, category, module, line in reversed(preloaded.filters.get(package, ())):
            warnings._add_filter(action, message, category, module, line, append=False)  # type: ignore[attr-defined]
        if package == "torch":
            quietly(self._after_torch)

    def changed_for(self, packages: Iterable[str]) -> list[str]:
        """The variables that these would now read differently."""
        changed = {
            name for name in {*os.environ, *self._environment} if os.environ.get(name) != self._environment.get(name)
        }
        matter = {
            name
            for package in packages
            for name in changed
            if name in self._preloaded.reads.get(package, ())
            or (package in ("numpy", "torch") and libraries.is_read_natively(name))
        }
        return sorted(matter)

    @property
    def packages(self) -> list[str]:
        return list(self._packages)

    def _after_torch(self) -> None:
        if os.sched_getaffinity(0) != self._cpus and "OMP_NUM_THREADS" not in os.environ:
            self._report_mismatch("its CPU affinity", "torch")
        if (threads := os.environ.get("OMP_NUM_THREADS")) != self._environment.get("OMP_NUM_THREADS") and threads:
            sys.modules["torch"].set_num_threads(int(threads))
        putenv, late = os.putenv, self._preloaded.late_reads

        def watched_putenv(name: Any, value: Any) -> None:
            putenv(name, value)
            variable = os.fsdecode(name)
            if variable in late and late[variable] != os.fsdecode(value) and _is_users(sys._getframe()):
                self._report_mismatch(variable, libraries.DYNAMO)

        replace(os, "putenv", watched_putenv)

    def _report_mismatch(self, what: str, library: str) -> None:
        channel.send("mismatch", what=what, library=library)

    def _report_when_settled(self) -> None:
        if len(self._missed) == self._misses_at_last_tick:
            self._report_missed()
        self._misses_at_last_tick = len(self._missed)

    def _report_missed(self) -> None:
        while self._missed:
            names, self._missed[:_NAMES_A_MESSAGE] = self._missed[:_NAMES_A_MESSAGE], []
            channel.send("imported", names=[name for name in names if name in sys.modules])


def _is_users(frame: FrameType | None) -> bool:
    while frame and (is_ours(frame) or libraries.is_standard(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame is not None and not libraries.is_installed(frame.f_code.co_filename)


class _Revealer:
    """Python makes an empty module, and then returns whatever we leave in its place in `sys.modules`."""

    def __init__(self, hidden: Hidden, real_loader: object) -> None:
        self._hidden = hidden
        self._real_loader = real_loader

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._hidden.reveal(module.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_loader, name)
