"""Readers for commands and their environment variables."""

import itertools
import json
import os
import re
from collections.abc import Iterator

from msgspec import Struct

from . import placeholders
from . import values as v
from .errors import PlanError

MAX_ARGUMENTS = 10_000
#: The kernel's limit on one argument or one NAME=VALUE, less the NUL at its end.
MAX_WORD_BYTES = 32 * os.sysconf("SC_PAGESIZE") - 1
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|\$\{[^{}]*\}""", re.DOTALL)
_PIECE = re.compile(
    r"""(?P<blank>[ \t\r\n]+) | (?P<plain>[^ \t\r\n'"\\]+) | \\(?P<escaped>.) | '(?P<single>[^']*)'
    | "(?P<double>[^"\\]*(?:\\.[^"\\]*)*)" | (?P<unfinished>.)""",
    re.DOTALL | re.VERBOSE,
)
_SHELL_SYNTAX = re.compile(r"&&|\|\||[|&;<>`]|\$\(")


def command(value: object) -> tuple[str, ...]:
    """A list as it is, or a string split as a shell would split it. No shell ever runs."""
    if isinstance(value, str):
        words = _split(v.text(value))
    elif isinstance(value, list):
        words = [str(word) if type(word) is int else v.text(word) for word in value]
    else:
        raise v.expected('a string, or a list such as ["python", "train.py"]', value)
    if not words or not words[0].strip():
        raise PlanError("the command is empty")
    if len(words) > MAX_ARGUMENTS:
        raise PlanError(f"the command has more than {MAX_ARGUMENTS} arguments, which is the limit")
    for word in words:
        _check_length(word, "an argument")
    return tuple(words)


def _check_length(template: str, what: str) -> None:
    """Counts each placeholder as empty, so that only what could never be started is refused."""
    if (size := len(placeholders.expand(template, lambda _: "").encode(errors="replace"))) > MAX_WORD_BYTES:
        raise PlanError(f"{what} has {size} bytes, and the kernel's limit is {MAX_WORD_BYTES}. Put it in a file.")


def words_of(line: str) -> Iterator[str]:
    """As `shlex.split`, whose time grows with the square of a word's length."""
    parts: list[str] = []
    for piece in _PIECE.finditer(line):
        kind = piece.lastgroup or ""
        if kind == "unfinished":
            rest = line[piece.start() :]
            ends_in_escape = rest[0] != "'" and (len(rest) - len(rest.rstrip("\\"))) % 2
            raise ValueError("no escaped character" if ends_in_escape else "no closing quotation")
        if kind != "blank":
            parts.append(re.sub(r'\\(["\\])', r"\1", piece[kind]) if kind == "double" else piece[kind])
        elif parts:
            yield "".join(parts)
            parts = []
    if parts:
        yield "".join(parts)


def _split(line: str) -> list[str]:
    line = line.replace("\\\n", "")
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("x", line)):
        listed = json.dumps(["sh", "-c", line.strip()[:500]], ensure_ascii=False)
        raise PlanError(f"{found[0]!r} needs a shell, and none is run. To have one, write: {listed}")
    try:
        words = list(itertools.islice(words_of(line), MAX_ARGUMENTS + 1))
    except ValueError as error:
        raise PlanError(f"cannot split the command: {error}") from None
    if words and (assignment := re.match(r"([A-Za-z_]\w*)=(.*)", words[0])):
        raise PlanError(f'no shell is run, so set the variable with: env = {{ {assignment[1]} = "{assignment[2]}" }}')
    return words


def variables(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise v.expected('a table such as { NAME = "value" }', value)
    found = {}
    for name, item in value.items():
        if not name or "=" in name or "\0" in name:
            raise PlanError(f"{name!r} cannot be the name of a variable")
        try:
            found[name] = json.dumps(item) if isinstance(item, int | float) else v.text(item)
            _check_length(f"{placeholders.literal(name)}={found[name]}", "the variable")
        except PlanError as error:
            raise PlanError(f"{name}: {error}") from None
    return found


class Hook(Struct, frozen=True):
    command: tuple[str, ...]
    timeout: float = 60.0
    #: Where it runs, if not in the job's own folder.
    folder: str | None = None


#: How long `on_event` may delay the exit of a job that is over. Someone is waiting for one that was stopped.
LAST_EVENTS_WAIT, LAST_EVENTS_WAIT_AFTER_A_STOP = 10.0, 5.0


def hook(value: object) -> Hook:
    if not isinstance(value, dict):
        return Hook(command(value))
    table = {v.word(key): item for key, item in value.items()}
    if "command" not in table or table.keys() - {"command", "timeout"}:
        raise v.expected('a command, or { command = "...", timeout = "60s" }', value)
    found = Hook(command(table["command"]))
    return Hook(found.command, v.positive_duration(table.get("timeout", found.timeout)))


_COMMAND = {"type": ["string", "array"], "items": {"type": ["string", "integer"]}}
COMMAND = v.Reader(command, "COMMAND", _COMMAND)
VARIABLES = v.Reader(
    variables, "", {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
)
_HOOK_TABLE = {
    "type": "object",
    "properties": {"command": _COMMAND, "timeout": v.DURATION.schema},
    "required": ["command"],
    "additionalProperties": False,
}
HOOK = v.Reader(hook, "COMMAND", {"anyOf": [_COMMAND, _HOOK_TABLE]})
