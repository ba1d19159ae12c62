"""In a rank: noting each import that the template could have made, and what the script had changed by then."""

from __future__ import annotations

import marshal
import os
import sys
from time import monotonic

from .. import channel, imports, progress, saves, teardown, unwinding
from ..compat.cpython.frames import get_frame
from ..compat.cpython.threads import get_ident
from ..patching import is_ours, try_call
from ..stacks import anonymous_file
from . import libraries
from .baseline import Baseline, Changes, Snapshot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .freezing import FrozenObjects

#: An attempt may have to start again because of a layer, so only the imports of its start-up are learnt: those
#: before its first step, and in its first minute. Time spent in imports does not count.
START_UP = 60.0
_MOST_SIGHTINGS = 2000
_SETTINGS_FILES = (".cfg", ".conf", ".env", ".ini", ".json", ".toml", ".yaml", ".yml")


class _Import:
    def __init__(self, spec: ModuleSpec, first_inner: int) -> None:
        #: The sightings from here on are of imports that this one made.
        self.first_inner = first_inner
        self.began = monotonic()
        self.package = libraries.top_package(spec.name)
        self.sighting: dict[str, Any] | None = None
        #: Set if the template could repeat this import.
        self.snapshot: Snapshot | None = None


class Watcher(imports.Observer):
    def __init__(
        self,
        baseline: Baseline,
        wanted: Collection[str],
        rejected: Collection[str],
        frozen: FrozenObjects | None = None,
        looked_through: Collection[str] = (),
    ) -> None:
        """`wanted`: packages that the user has asked for. `rejected`: imports that the template will not preload."""
        self._baseline = baseline
        self._worth_a_report = {*libraries.HEAVY, *wanted}
        self._known = {*libraries.KNOWN, *wanted}.difference(looked_through)
        self._rejected = rejected
        self._frozen = frozen
        self._owner = os.getpid(), get_ident()
        self._until = monotonic() + START_UP
        self._stack: list[_Import] = []
        #: The outermost import in progress that the template could repeat.
        self._open: _Import | None = None
        #: Every module in the order of loading, with its file if it is a top-level one.
        self._modules: dict[str, str] = {}
        self._users: set[str] = set()
        self._sightings: list[dict[str, Any]] = []
        self._users_files: dict[str, tuple[int, int]] = {}

    def begin(self, spec: ModuleSpec) -> None:
        if self._owner == (os.getpid(), get_ident()):
            self._stack.append(current := _Import(spec, len(self._sightings)))
            if not libraries.is_probe(spec.name):
                try_call(self._begin, current, spec)

    def end(self, spec: ModuleSpec, loaded: bool) -> None:
        if self._owner == (os.getpid(), get_ident()):
            try_call(self._end, self._stack.pop(), spec, loaded)

    def _begin(self, current: _Import, spec: ModuleSpec) -> None:
        place = libraries.location_of(spec)
        is_users, is_plain = libraries.is_users(place), libraries.is_loaded_plainly(spec)
        if is_users or not is_plain:
            self._users.add(spec.name)
        if self._open and self._open.sighting:
            if spec.name in self._users:
                problem = f"it imports {place}, which is not an installed library"
                self._open.sighting["trouble"] = problem if is_users else f"an import hook loads {spec.name}"
            return
        if (
            monotonic() > self._until
            or progress.steps_made()
            or not unwinding.allowed
            or len(self._sightings) > _MOST_SIGHTINGS
        ):
            imports.observer = imports.Observer()
            return
        is_known, is_standard = current.package in self._known, libraries.is_standard(place)
        is_inner = len(self._stack) > 1 and self._stack[-2].package == current.package
        if spec.name in self._users or (is_inner and not is_known):
            return
        snapshot = Snapshot(self._baseline, with_installed=not is_standard)
        changes = vars(self._baseline.changes(snapshot))
        # A function may run early in one attempt and hours into the next, when starting again would cost those hours.
        is_entry = is_known and (current.package in self._worth_a_report or not _is_in_a_users_function())
        current.sighting = {
            "name": spec.name,
            "is_entry": is_entry,
            "before": self._count_modules(),
            "changes": changes,
        }
        if is_known or is_standard:
            current.snapshot, self._open = snapshot, current
        if is_known and self._frozen:
            self._frozen.before_import()

    def _end(self, current: _Import, spec: ModuleSpec, loaded: bool) -> None:
        if not current.sighting:
            return
        after = self._count_modules()
        in_progress = {each.package for each in self._stack} - {current.package}
        new = list(self._modules)[current.sighting["before"] :]
        if current is self._open:
            self._open = None
            self._until += monotonic() - current.began
        is_known = current.package in self._known
        if self._frozen and is_known:
            is_clean = loaded and "trouble" not in current.sighting
            self._frozen.after_import([sys.modules[name] for name in new if is_clean and name in sys.modules])
        self._baseline.add(
            name
            for name in new
            if name in sys.modules and name not in self._baseline.modules
            if not {name, libraries.top_package(name)} & self._users and libraries.top_package(name) not in in_progress
            if current.snapshot or libraries.top_package(name) == current.package
        )
        if current.snapshot:
            self._baseline.accept(current.snapshot)
        else:
            # The template may load this library too, as a part of another, and will then make the same changes.
            now = self._baseline.changes(Snapshot(self._baseline, with_installed=True))
            made = now.without(Changes.of(current.sighting["changes"]))
            for inner in self._sightings[current.first_inner :]:
                made = made.without(Changes.of(inner.get("made", {})))
            current.sighting["made"] = vars(made)
        if loaded:
            self._sightings.append(current.sighting | {"after": after if current.snapshot else None})
            is_new = is_known and spec.name not in self._rejected
            # Send now, since the process may be killed at any moment.
            if is_new and not self._worth_a_report.isdisjoint(self._modules):
                send(self._sightings, self._modules, self._users_files)

    def _count_modules(self) -> int:
        modules = sys.modules.copy()
        # `__main__` is in `sys.modules` before the script begins, but has no file until then.
        if (script := libraries.file_of(modules.get("__main__"))) and script not in self._users_files:
            self._users_files[script] = libraries.stamp_of(script)
        for name in sorted(each for each in modules.keys() - self._modules.keys() if type(each) is str):
            file = libraries.file_of(modules[name])
            self._modules[name] = "" if "." in name else file
            if libraries.is_users(file) and not libraries.is_probe(name):
                self._users_files[file] = libraries.stamp_of(file)
        return len(self._modules)


def _is_in_a_users_function() -> bool:
    codes = (frame.f_code for frame in saves.walk_stack(get_frame()) if not is_ours(frame))
    return any(code.co_name != "<module>" and libraries.is_users(code.co_filename) for code in codes)


def send(sightings: list[dict[str, Any]], modules: dict[str, str], stamps: dict[str, tuple[int, int]]) -> None:
    """Send a report. It is valid until one of the user's files in `stamps` changes."""
    arguments = (argument.rpartition("=")[2] for argument in getattr(sys, "orig_argv", sys.argv))
    settings_files = [".env", *(argument for argument in arguments if argument.endswith(_SETTINGS_FILES))]
    report = {
        "sightings": sightings,
        "modules": modules,
        "stamps": stamps,
        "settings_files": {file: libraries.stamp_of(file) for file in settings_files},
    }
    with open(anonymous_file(), "wb") as file:
        # Version 2 gives equal bytes for equal reports, so the supervisor keeps one for all the ranks.
        file.write(marshal.dumps(report, 2))
        file.flush()
        channel.send("watched", [file.fileno()])


def start_in_cold_rank(wanted: str) -> None:
    baseline = Baseline()
    imports.observer = Watcher(baseline, wanted.split(), ())
    teardown.before_finalizing.append(baseline.release)
