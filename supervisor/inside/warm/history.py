"""What is known of a script's imports: the ranks' reports, and what the template has worked out from them."""

from __future__ import annotations

import contextlib
import io
import marshal
import os
from collections.abc import Iterable, Iterator, Mapping

from ..stacks import anonymous_file
from . import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_REPORTS = 64
_FINDINGS = "findings"

#: A module to import, and the variables that the script had changed by then.
Entry = tuple[str, dict[str, "str | None"]]


class Findings:
    """What the template has worked out. It is valid while the files in `stamps` are unchanged.

    The attribute names are keys in the cache on disk.
    """

    def __init__(self) -> None:
        self.stamps: dict[str, tuple[int, int]] = {}
        #: The first of the leading imports that is left to the rank, and why.
        self.leading_limit: tuple[int, str, str] | None = None
        #: By entry: the layer that keeps it out, and why.
        self.excluded: dict[str, tuple[str, str]] = {}
        #: The entries that have been loaded with the profiler on, in order. For each, `words` has its layers' names,
        #: `used_names` and `not_loaded`.
        self.entries: list[Entry] = []
        self.words: list[list[tuple[str, str, set[str]]]] = []

    def forget_used_names(self) -> None:
        self.entries, self.words = [], []


class ImportHistory:
    def __init__(self, folder: str, descriptor: int) -> None:
        """`descriptor`: a file from the supervisor, or from this template before it started over."""
        self.reports: list[dict[str, Any]] = []
        self.findings = Findings()
        self._folder = folder
        if not self.read(descriptor):
            self._read_cache()
        if not is_current(self.findings.stamps):
            self.findings = Findings()

    def read(self, descriptor: int) -> bool:
        """Returns whether there were findings too."""
        with open(descriptor, "rb") as file:
            file.seek(0)
            return True in [self._take(each) for each in _records(file.read())]

    def entries(self, asked_for: Iterable[str]) -> list[Entry]:
        """The entries that are worth loading, beginning with those that have been profiled."""
        found = dict(self.findings.entries)
        for sighting in self.sightings():
            if sighting["is_entry"] and "trouble" in sighting:
                self.findings.excluded.setdefault(sighting["name"], (sighting["name"], sighting["trouble"]))
            elif sighting["is_entry"]:
                found.setdefault(sighting["name"], sighting["changes"]["variables"])
        for name in asked_for:
            found.setdefault(name, {})
        return [entry for entry in found.items() if entry[0] not in self.findings.excluded]

    def forget_findings(self) -> None:
        self.findings = Findings()

    def sightings(self) -> Iterator[dict[str, Any]]:
        return (sighting for report in self.reports for sighting in report["sightings"])

    def users_files(self) -> dict[str, tuple[int, int]]:
        return {file: stamp for report in self.reports for file, stamp in report["stamps"].items()}

    def save(self) -> None:
        draft = os.path.join(self._folder, f".{os.getpid()}")
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            with open(draft, "wb") as file:
                marshal.dump(vars(self.findings), file)
            os.replace(draft, os.path.join(self._folder, _FINDINGS))

    def write_for_exec(self) -> int:
        """Write everything to a file, and return a descriptor that survives `exec`."""
        descriptor = anonymous_file()
        with open(descriptor, "wb", closefd=False) as file:
            for record in (*self.reports, vars(self.findings)):
                marshal.dump(record, file)
        os.set_inheritable(descriptor, True)
        return descriptor

    def _take(self, record: dict[str, Any]) -> bool:
        if "sightings" not in record:
            vars(self.findings).update(record)
            return True
        if is_current(record["stamps"]) and not any(_is_part_of(record, each) for each in self.reports):
            self.reports = [each for each in self.reports if not _is_part_of(each, record)][1 - _MOST_REPORTS :]
            self.reports.append(record)
        return False

    def _read_cache(self) -> None:
        try:
            paths = [os.path.join(self._folder, name) for name in os.listdir(self._folder) if name[0] != "."]
        except OSError:
            return
        is_outdated, files = False, {}
        for path in sorted(paths, key=libraries.stamp_of):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                for record in _records(file.read()):
                    if "sightings" in record:
                        files[path] = record
                    if is_current(record["stamps"] | record.get("settings_files", {})):
                        self._take(record)
                    else:
                        is_outdated = True
        for path, record in files.items():
            if record not in self.reports:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        if is_outdated:
            self.findings = Findings()


def is_current(stamps: Mapping[str, tuple[int, int]]) -> bool:
    return all(libraries.stamp_of(file) == stamp for file, stamp in stamps.items())


def _is_part_of(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Each report of a rank repeats its earlier ones."""
    return bool(later["sightings"][: len(earlier["sightings"])] == earlier["sightings"])


def _records(data: bytes) -> Iterator[dict[str, Any]]:
    stream = io.BytesIO(data)
    with contextlib.suppress(EOFError, ValueError, TypeError):
        while isinstance(record := marshal.load(stream), dict):
            yield record
