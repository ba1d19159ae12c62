"""What all journal records share, and their form as JSON. The records themselves are in `journal.py`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

import msgspec
from msgspec import Struct

JOURNAL_VERSION = 1

Level = Literal["info", "warning", "error"]


class ProcessName(TypedDict):
    """Which process a record is about. In the JSON, these keys stand beside the record's own."""

    role: str
    rank: int
    index: int
    pid: int | None


class ListedProcess(TypedDict):
    pid: int
    command: str


class ListedRole(TypedDict):
    name: str
    kind: str
    count: int
    command: tuple[str, ...]


class OpenWarning(TypedDict):
    """A warning that still holds."""

    #: The `event` of the record that opened it.
    kind: str
    #: The process, node or stream, in words.
    about: str | None
    message: str
    since: float
    #: It holds across restarts.
    lasts: bool


class StackOwner(TypedDict):
    role: str
    rank: int
    pid: int


class FoldedStack(TypedDict):
    """One stack, and all the processes that have it."""

    processes: list[StackOwner]
    note: str
    stack: str


class Record(Struct, kw_only=True, tag_field="event"):
    """One line of `events.jsonl`. A bare Record stands for a line that this release cannot read."""

    level: ClassVar[Level] = "info"
    #: Seconds since 1970. The journal sets it.
    time: float = 0.0


class ProcessRecord(Record):
    process: ProcessName


AnyRecord = TypeVar("AnyRecord", bound=Record)


def event_of(kind: type[Record]) -> str:
    return str(kind.__struct_config__.tag)


def fields_of(record: Record) -> dict[str, Any]:
    """Its JSON, without `event`, `level` and `time`."""
    fields: dict[str, Any] = msgspec.to_builtins(record, enc_hook=repr)
    del fields["event"], fields["time"]
    return (fields.pop("process", None) or {}) | fields


def from_fields(kind: type[AnyRecord], fields: Mapping[str, Any]) -> AnyRecord:
    return msgspec.convert({**fields, "process": fields if "role" in fields else None}, kind)
