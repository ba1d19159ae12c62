"""Where each stream of each process goes: the run folder, torchrun's log folder, the console."""

import os
import re
import string
from collections.abc import Sequence
from pathlib import Path

from ...core.records.identity import UnitId
from ...plan.model import Kind, Plan, Role
from ...runs.folder import RunFolder
from ...runs.labels import LONGEST_LINE, Source
from .consoles import Consoles
from .logfile import Disk, LogFile
from .screen import Screen
from .stream import Stream

_NAMES = {1: "stdout", 2: "stderr"}


class Router:
    def __init__(
        self, plan: Plan, folder: RunFolder, torchrun_folder: Path | None, consoles: Consoles, disk: Disk
    ) -> None:
        self._settings = plan.settings
        self._folder = folder
        self._torchrun_folder = torchrun_folder
        self._consoles = consoles
        self._disk = disk
        self._filtered: dict[int, LogFile] = {}

    def begin_attempt(self, attempt: int) -> None:
        for log in self._filtered.values():
            log.close()
        root = self._torchrun_folder or self._folder.logs
        self._filtered = {
            descriptor: self._torchrun_log(root / f"attempt_{attempt}" / f"filtered_{name}.log")
            for descriptor, name in _NAMES.items()
            if self._filters(descriptor)
        }
        for log in self._filtered.values():
            log.put()

    def error_file(self, unit: UnitId, attempt: int, local_rank: int) -> str:
        """The path for torch's `@record` to write to."""
        if self._settings.log_dir == os.devnull:
            return ""
        return str(
            (self._torchrun_rank_folder(attempt, local_rank) or self._folder.logs_of(unit, attempt)) / "error.json"
        )

    def make_room_for(self, error_file: str) -> None:
        """It blocks, so call it on a thread."""
        path = Path(error_file)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
        except OSError as error:
            self._disk.report_error(f"{path.parent}: {error.strerror}")

    def open(self, role: Role, unit: UnitId, attempt: int, rank: int, local_rank: int, descriptor: int) -> Stream:
        settings, name = self._settings, _NAMES[descriptor]
        own_log = self._folder.logs_of(unit, attempt) / f"{name}.log"
        logs = [LogFile(self._disk, own_log, settings.log_max_size, settings.log_backups, timed=True)]
        console = self._consoles.stdout if descriptor == 1 else self._consoles.stderr
        wants_label = isinstance(console, Screen) if settings.label is None else settings.label
        label = f"[{role.name}:{rank}] " if wants_label else ""

        is_rank = role.kind is Kind.RANK
        teed = is_rank and settings.tee.includes(local_rank, descriptor)
        redirected = is_rank and settings.redirects.includes(local_rank, descriptor)
        filtered_out = is_rank and settings.local_ranks_filter and local_rank not in settings.local_ranks_filter
        shown = not filtered_out and (teed or not redirected)
        if (teed or redirected) and (folder := self._torchrun_rank_folder(attempt, local_rank)):
            logs.append(self._torchrun_log(folder / f"{name}.log"))
        if teed:
            template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:"
            label = string.Template(template).safe_substitute(role_name=role.name, rank=rank, local_rank=local_rank)

        source = Source(role.name, rank, attempt, name, os.fsencode(label)) if role.count > 1 else None
        stream = Stream(logs, self._disk.writer, console if shown else None, os.fsencode(label), source)
        for log in logs[1:]:
            log.put()
        if teed and shown and descriptor in self._filtered:
            copier = _LineCopier(self._filtered[descriptor], self._filters(descriptor), os.fsencode(label))
            stream.listeners.append(copier.feed)
        return stream

    def open_for_helper(self, name: str, descriptor: int) -> Stream:
        path = self._folder.logs / f".{name}" / f"{_NAMES[descriptor]}.log"
        log = LogFile(self._disk, path, self._settings.log_max_size, self._settings.log_backups)
        console = self._consoles.stdout if descriptor == 1 else self._consoles.stderr
        return Stream([log], self._disk.writer, console, f"[{name}] ".encode() if self._settings.label else b"")

    def _filters(self, descriptor: int) -> tuple[str, ...]:
        return self._settings.duplicate_stdout_filters if descriptor == 1 else self._settings.duplicate_stderr_filters

    def _torchrun_rank_folder(self, attempt: int, local_rank: int) -> Path | None:
        return self._torchrun_folder / f"attempt_{attempt}" / str(local_rank) if self._torchrun_folder else None

    def _torchrun_log(self, path: Path) -> LogFile:
        """A log that a torchrun flag asks for. It is never rotated. Callers make it even if it stays empty."""
        return LogFile(self._disk, path, mode=0o666)


class _LineCopier:
    def __init__(self, log: LogFile, substrings: Sequence[str], label: bytes) -> None:
        self._log = log
        self._wanted = re.compile(b"|".join(re.escape(os.fsencode(text)) for text in substrings))
        self._label = label
        self._held = b""

    def feed(self, data: bytes) -> None:
        *lines, held = (self._held + (data or b"\n")).split(b"\n")
        self._held = held[-LONGEST_LINE:]
        self._log.offer(b"".join(self._label + line + b"\n" for line in lines if self._wanted.search(line)))
