"""Reading `events.jsonl`, also while it is being written."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..core.records import journal, state_journal
from ..core.records.journal_format import Record, event_of, from_fields
from .wording import Entry

RECORD_TYPES = {
    event_of(kind): kind
    for module in (journal, state_journal)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Record) and kind.__module__ == module.__name__
}


class JournalReader:
    """Skips torn lines, which a crash or a full disk can leave anywhere. Each read gives what is new."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Record]:
        return map(parse, self.read_json())

    def read_json(self) -> Iterator[Entry]:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                entry = entry_in(line)
                if entry or line.endswith(b"\n"):
                    self._offset += len(line)
                if entry:
                    yield entry

    def skip_to(self, offset: int) -> None:
        """Never goes back."""
        self._offset = max(self._offset, offset)


def entry_in(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_entry = isinstance(entry, dict) and isinstance(entry.get("event"), str)
    return entry if is_entry and isinstance(entry.get("time"), int | float) else None


def read_journal(path: Path) -> Iterator[Record]:
    return JournalReader(path).read()


def parse(entry: Entry) -> Record:
    """An entry that is damaged, or of a later release, keeps only its time."""
    with contextlib.suppress(KeyError, UnicodeError, msgspec.ValidationError):
        return from_fields(RECORD_TYPES[entry["event"]], entry)
    return Record(time=entry["time"])
