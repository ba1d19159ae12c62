"""The `preflight` table: what a node must have before each attempt."""

from collections.abc import Mapping

from msgspec import Struct

from . import commands
from . import values as v
from .errors import PlanError, suggestion


class Preflight(Struct, frozen=True, kw_only=True):
    #: Free bytes needed in /dev/shm.
    shm: int | None = None
    #: Free bytes needed, by folder; "" is the run folder.
    disk: Mapping[str, int] = {}
    #: True for at least one active port, a number for that many, or names such as `mlx5_0` and `mlx5_0:1`.
    infiniband: int | tuple[str, ...] | None = None
    #: How many must be visible and not in use by other programs.
    gpus: int | None = None
    commands: tuple[tuple[str, ...], ...] = ()
    timeout: float = 60.0


def _how_many(value: object) -> int | None:
    """`true` is at least one, and `false` is no check."""
    is_switch = isinstance(value, bool) or str(value).strip().lower() in ("true", "false")
    return (int(v.switch(value)) or None) if is_switch else v.integer(value, 1, 1024)


def _disk(value: object) -> dict[str, int]:
    return {folder: v.size(size) for folder, size in value.items()} if isinstance(value, dict) else {"": v.size(value)}


def _infiniband(value: object) -> int | tuple[str, ...] | None:
    spelling = str(value).strip().lower()
    return _how_many(value) if spelling in ("true", "false") or spelling.isdecimal() else v.items(value, v.text)


def _commands(value: object) -> tuple[tuple[str, ...], ...]:
    return tuple(map(commands.command, value if isinstance(value, list) else [value]))


_SWITCH_OR_NUMBER = ["boolean", "integer"]
_READERS = {
    "shm": v.SIZE,
    "disk": v.Reader(_disk, "", {"type": ["integer", "string", "object"], "additionalProperties": v.SIZE.schema}),
    "infiniband": v.Reader(_infiniband, "", {"type": [*_SWITCH_OR_NUMBER, "string", "array"]}),
    "gpus": v.Reader(_how_many, "", {"type": _SWITCH_OR_NUMBER}),
    "commands": v.Reader(_commands, "", {"type": ["string", "array"], "items": commands.COMMAND.schema}),
    "timeout": v.POSITIVE_DURATION,
}


def _preflight(value: object) -> Preflight:
    if not isinstance(value, dict | str):
        raise v.expected('a table such as { shm = "8G", gpus = 8 }', value)
    if isinstance(value, str) and len(v.pairs(value)) < len(v.items(value, v.text)):
        raise PlanError("a check is given twice; lists need a job file")
    found = {}
    for written, item in (value if isinstance(value, dict) else v.pairs(value)).items():
        try:
            if (name := v.word(written)) not in _READERS:
                raise PlanError(f"there is no such check. {suggestion(name, _READERS)}")
            found[name] = _READERS[name].read(item)
        except PlanError as error:
            raise PlanError(f"{written}: {error}") from None
    return Preflight(**found)


_PROPERTIES = {name: reader.schema for name, reader in _READERS.items()}
PREFLIGHT = v.Reader(
    _preflight,
    "CHECK=VALUE,...",
    {"type": ["object", "string"], "properties": _PROPERTIES, "additionalProperties": False},
)
