"""The tables of a job file: their keys, how they are read, and their JSON Schema."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Struct

from . import commands
from . import values as v
from .errors import PlanError, suggestion
from .keys import Key, keys_of
from .model import READY_TIMEOUT, Kind, OnFailure
from .settings import Settings

VERSION = 1


def _address(value: object) -> str:
    spelling = str(value) if type(value) is int else v.text(value).strip()
    if spelling.lower() == "${endpoint}":
        return spelling
    if re.fullmatch(r":?([0-9]+|\$\{[^}]*\})", spelling):
        spelling = "localhost:" + spelling.removeprefix(":")
    found = v.endpoint(re.sub(r"\$\{[^{}]*\}", "1", spelling))
    if not found or not found[1]:
        raise v.expected("PORT or HOST:PORT", value)
    return spelling


def _url(value: object) -> str:
    if not re.fullmatch(r"https?://[^\s/]\S*|\$\{\S+", url := v.text(value).strip(), re.IGNORECASE):
        raise v.expected("a URL that starts with http:// or https://", value)
    return url


def _some_text(value: object) -> str:
    if not (text := v.text(value)):
        raise v.expected("some text", value)
    return text


def _true(value: object) -> bool:
    if not v.switch(value):
        raise PlanError("only true has a meaning here; leave `ready` out if started is ready")
    return True


def _per_rank(value: object) -> int | bool:
    return value if isinstance(value, bool) else v.integer(value, 1, v.MAX_PROCESSES)


_TEXT = v.Reader(_some_text, "TEXT", v.TEXT.schema)


class ReadyTable(Struct, frozen=True, kw_only=True):
    tcp: Annotated[str | None, Key(v.Reader(_address, "", v.COUNT.schema), "PORT or HOST:PORT accepts.")] = None
    http: Annotated[str | None, Key(v.Reader(_url, "", v.TEXT.schema), "The URL answers below 400.")] = None
    log: Annotated[str | None, Key(_TEXT, "A line of output holds this text, or matches it as a pattern.")] = None
    file: Annotated[str | None, Key(_TEXT, "The file is made or changed after the start.")] = None
    command: Annotated[tuple[str, ...] | None, Key(commands.COMMAND, "The command exits 0.")] = None
    notify: Annotated[bool | None, Key(v.Reader(_true, "", {"const": True}), "It calls rankwarden.ready().")] = None
    timeout: Annotated[float, Key(v.POSITIVE_DURATION, "Not ready by then is a failure. Default: 5 min.")] = (
        READY_TIMEOUT
    )


def table_schema(keys: Mapping[str, Key], **more: object) -> dict[str, Any]:
    properties = {name: {"description": key.help, **key.reader.schema} for name, key in keys.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


_CHECKS = [name for name in keys_of(ReadyTable) if name != "timeout"]
_READY_SCHEMA = table_schema(keys_of(ReadyTable), oneOf=[{"required": [check]} for check in _CHECKS])
#: A nested table is returned unread. It is read later, so that errors show its full path.
_READY = v.Reader(lambda table: table, "", _READY_SCHEMA)


class RoleTable(Struct, frozen=True, kw_only=True):
    kind: Annotated[
        str, Key(v.one_of(*(kind.value for kind in Kind)), "Kinds start in this order, and stop in reverse.")
    ] = "rank"
    command: Annotated[tuple[str, ...], Key(commands.COMMAND, "A list, or a string split as by a shell.")] = ()
    count: Annotated[int | str | None, Key(v.COUNT, "Processes on a node: a number, gpu, cpu or auto.")] = None
    per_rank: Annotated[
        int | bool, Key(v.Reader(_per_rank, "", {"type": ["integer", "boolean"]}), "A pool's processes for each rank.")
    ] = False
    on: Annotated[str, Key(v.one_of("all", "first"), "The nodes that run it.")] = "all"
    env: Annotated[Mapping[str, str], Key(commands.VARIABLES, "Variables to add.")] = {}
    cwd: Annotated[str, Key(_TEXT, "Its working folder. Default: the job file's.")] = "."
    ready: Annotated[object, Key(_READY, "How to tell that it is ready. Default: started is ready.")] = None
    after: Annotated[tuple[str, ...], Key(v.list_of(v.TEXT), "Roles that must be ready first, and stop later.")] = ()
    stop_signal: Annotated[int | None, Key(v.SIGNAL, "Default: TERM, and for ranks the signal received.")] = None
    grace: Annotated[float | None, Key(v.DURATION, "From stop signal to SIGKILL. Default: the job's.")] = None
    shield: Annotated[bool, Key(v.SWITCH, "Keep out SIGTERM. Needs another stop_signal.")] = False
    on_failure: Annotated[
        str | None,
        Key(v.one_of(*(policy.value for policy in OnFailure)), "Default: restart-group; restart-self for sinks."),
    ] = None


_ROLES_SCHEMA = {
    "type": "object",
    "minProperties": 1,
    "additionalProperties": table_schema(keys_of(RoleTable), required=["command"]),
}
JOB_KEYS: Mapping[str, Key] = {
    "version": Key(v.Reader(v.integer, "", {"const": VERSION}), "The version of this format."),
    **{name: key for name, key in keys_of(Settings).items() if not (key.script_only or key.flag_only)},
    "roles": Key(v.Reader(lambda table: table, "", _ROLES_SCHEMA), "The roles, by name."),
}


def job_schema() -> dict[str, Any]:
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "rankwarden job file"}
    return heading | table_schema(JOB_KEYS, required=["roles"])


def key_name(written: str) -> str:
    return written.strip().lower().replace("-", "_")


def read_table(table: object, keys: Mapping[str, Key], where: str) -> dict[str, Any]:
    """The table's values by normalized key. `where` is the table's path for errors, ending in a dot."""
    if not isinstance(table, dict):
        raise PlanError(f"{where[:-1]}: {v.expected('a table with keys such as ' + ', '.join([*keys][:3]), table)}")
    found: dict[str, Any] = {}
    for written, value in table.items():
        name = key_name(written)
        try:
            if name not in keys:
                raise PlanError(f"there is no such key. {_advice(name, keys)}")
            target = keys[name].alias_of or name
            if target in found:
                raise PlanError(f"{target} is given twice; keep one")
            found[target] = keys[name].reader.read(value)
        except PlanError as error:
            raise PlanError(f"{where}{written}: {error}") from None
    return found


def _advice(name: str, keys: Mapping[str, Key]) -> str:
    if keys is keys_of(RoleTable) and name in JOB_KEYS and name != "name":
        return "It is job-wide, so move it above the first [roles.NAME] line."
    if keys is JOB_KEYS and name in keys_of(RoleTable):
        return "It belongs in a [roles.NAME] table."
    if keys is JOB_KEYS and name == "role":
        return "Did you mean 'roles'?"
    if keys is JOB_KEYS and name in keys_of(Settings):
        return "That option is for the command line only."
    return suggestion(name, keys)
