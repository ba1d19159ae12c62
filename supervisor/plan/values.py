"""Readers for single values. Each accepts both a flag's text and a job file's typed value."""

import math
import re
import signal
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from .errors import PlanError, suggestion

T = TypeVar("T")

#: `--nnodes auto`, until a host has put the scheduler's nodes in its place.
AUTO_NODES = (0, 0)
MAX_PROCESSES = 10_000
MAX_SECONDS = 10 * 365 * 86400.0
#: People write a row of nines for "no limit". Up to this, it counts as MAX_SECONDS.
_MOST_WRITTEN = 1e20


class Reader(Struct, frozen=True):
    """One type of value: how to read it, and how to describe it in help and in a JSON Schema."""

    read: Callable[[object], Any]
    metavar: str
    schema: Mapping[str, object]


def expected(what: str, value: object) -> PlanError:
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    return PlanError(f"expected {what}, not {shown if len(shown) <= 80 else shown[:77] + '...'}")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise expected("text in quotes", value)
    if "\0" in value:
        raise expected("text without a NUL character", value)
    return value


def word(value: object) -> str:
    """Normalizes a keyword: lower case, no surrounding spaces, and `-` for `_`."""
    return text(value).strip().lower().replace("_", "-")


_INTEGER = r"\s*([+-]?[0-9](?:_?[0-9]){0,19})(\.0)?\s*"


def integer(value: object, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    if isinstance(value, str | float) and (digits := re.fullmatch(_INTEGER, str(value))):
        value = int(digits[1])
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise expected(f"a whole number from {lowest} to {highest}", value)
    return value


def interval(value: object) -> int | None:
    """None for `auto`, and 0 for `off`."""
    if isinstance(value, str) and word(value) in ("auto", "off"):
        return None if word(value) == "auto" else 0
    try:
        return integer(value, lowest=1)
    except PlanError:
        raise expected("a number of steps from 1, auto or off", value) from None


def switch(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling in ("true", "t", "yes", "y", "on") or re.fullmatch(r"[+-]?0*[1-9][0-9]*", spelling):
        return True
    if spelling in ("false", "f", "no", "n", "off", "0"):
        return False
    raise expected("true or false", value)


_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}


def duration(value: object) -> float:
    """Seconds, from a number or from text such as `500ms`, `2 min` or `1h30m`."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = min(value, 2 * _MOST_WRITTEN)
    elif isinstance(value, str) and len(spelling := value.strip().lower()) <= 100:
        if re.fullmatch(rf"{_NUMBER}(e[+-]?[0-9]+)?", spelling):
            seconds = float(spelling)
        elif re.fullmatch(rf"({_NUMBER}\s*[a-z]+\s*)+", spelling):
            parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", spelling)
            seconds = sum(float(amount) * _SECONDS_IN.get(unit, math.nan) for amount, unit in parts)
    if not 0 <= seconds <= _MOST_WRITTEN:
        raise expected("a duration such as 30, '500ms', '2 min' or '1h30m'", value)
    return float(min(seconds, MAX_SECONDS))


def positive_duration(value: object) -> float:
    if (seconds := duration(value)) == 0:
        raise expected("a duration above zero", value)
    return seconds


def size(value: object) -> int:
    """Bytes, from a number or from text such as `64M` or `1 GiB`. Every unit is a power of 1024."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    amount = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if amount < 1024:
        raise expected("a size of at least 1K, such as '64M' or '1 GiB'", value)
    return amount


def signal_number(value: object) -> int:
    """A signal, from its number or its name in any letter case, with or without SIG."""
    name = str(value).strip().upper()
    if re.fullmatch("[0-9]{1,2}", name) and int(name) in signal.valid_signals():
        return int(name)
    known = signal.Signals.__members__.get("SIG" + name.removeprefix("SIG"))
    if known is None:
        raise expected("a signal such as TERM, SIGINT or usr1", value)
    return int(known)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def items(value: object, read: Callable[[object], T]) -> tuple[T, ...]:
    """A list, a single value, or text with commas between the values."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    return tuple(read(item) for item in (value if isinstance(value, list | tuple) else [value]))


def count(value: object) -> int | str:
    """A number of processes, or the kind of device to start one process for."""
    if isinstance(value, str) and re.fullmatch(r"[a-z][a-z_]*", device := value.strip().lower()):
        return device
    try:
        return integer(value, 1, MAX_PROCESSES)
    except PlanError:
        raise expected(f"a number from 1 to {MAX_PROCESSES}, 'gpu', 'cpu' or 'auto'", value) from None


def node_range(value: object) -> tuple[int, int]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return AUTO_NODES
    bounds = value.split(":") if isinstance(value, str) else [value]
    fewest, most = integer(bounds[0], 1), integer(bounds[-1], 1)
    if len(bounds) > 2 or fewest > most:
        raise expected("N or MIN:MAX, with MIN no more than MAX", value)
    return fewest, most


def endpoint(value: object) -> tuple[str, int | None] | None:
    """`host[:port]`, with an IPv6 address in brackets."""
    if not (spelling := text(value).strip()):
        return None
    found = re.fullmatch(r"(?:\[([0-9a-zA-Z:.%]+)\]|([\w.-]+))(?::([0-9]+))?", spelling)
    if not found:
        raise expected("HOST or HOST:PORT, with an IPv6 address in brackets", value)
    return found[1] or found[2], integer(found[3], 0, 65535) if found[3] else None


def meeting_place(value: object) -> tuple[str, int | None] | None:
    """An endpoint as torchrun reads it: an IPv6 address with a port needs no brackets, and a file store's is a path."""
    if "/" in (spelling := text(value).strip()):
        return spelling, None
    bare = re.fullmatch(r"([0-9a-fA-F]*:[0-9a-fA-F:.]*[0-9a-fA-F]|::):([0-9]+)", spelling[:100])
    return endpoint(f"[{bare[1]}]:{bare[2]}" if bare and len(spelling) <= 100 else value)


def address(value: object) -> str:
    """A host's name or address. An IPv6 address may be in brackets."""
    return text(value).strip().removeprefix("[").removesuffix("]")


def listening_address(value: object) -> tuple[str, int]:
    """`PORT` on loopback, or `ADDRESS:PORT`."""
    spelling = str(value).strip()
    host, port = endpoint(f"127.0.0.1:{spelling}" if spelling.isdecimal() else spelling) or ("", None)
    if port is None:
        raise expected("PORT or ADDRESS:PORT", value)
    return host, port


def pairs(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        return {key: str(item) for key, item in value.items()}
    parts = [part.partition("=") for part in items(value, text)]
    if not all(key.strip() and item.strip() for key, _, item in parts):
        raise expected("KEY=VALUE pairs with commas between them", value)
    return {key.strip(): item.strip() for key, _, item in parts}


class StreamChoice(Struct, frozen=True):
    """torchrun's mask of streams: 1 is stdout and 2 is stderr, the same as their file descriptors."""

    for_all: int = 0
    by_local_rank: Mapping[int, int] = {}

    def includes(self, local_rank: int, descriptor: int) -> bool:
        return bool(self.by_local_rank.get(local_rank, self.for_all) & descriptor)


def stream_choice(value: object) -> StreamChoice:
    spelling = str(value).replace(" ", "")
    if re.fullmatch("[0-3]", spelling):
        return StreamChoice(for_all=int(spelling))
    if not re.fullmatch("[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", spelling):
        raise expected("0 (none), 1 (stdout), 2 (stderr), 3 (both), or RANK:N pairs such as 0:1,1:3", value)
    chosen = (pair.split(":") for pair in spelling.split(","))
    return StreamChoice(by_local_rank={int(rank): int(bits) for rank, bits in chosen})


def substrings(value: object) -> tuple[str, ...]:
    if not isinstance(value, str):
        return items(value, text)
    return tuple(part.replace("\0", ",") for part in text(value).replace(",,", "\0").split(",") if part)


def module_name(value: object) -> str:
    if not all(part.isidentifier() for part in text(value).split(".")):
        raise expected("the name of a module, such as torch.optim", value)
    return text(value)


def one_of(*choices: str) -> Reader:
    def read(value: object) -> str:
        if (chosen := word(value)) not in choices:
            raise PlanError(f"{value!r} is not known. {suggestion(chosen, choices)}")
        return chosen

    return Reader(read, "|".join(choices), {"enum": list(choices)})


def list_of(item: Reader) -> Reader:
    schema = {"anyOf": [{"type": "array", "items": item.schema}, item.schema, {"type": "string"}]}
    return Reader(lambda value: items(value, item.read), f"{item.metavar},...", schema)


def integer_in(lowest: int, highest: int, metavar: str = "N") -> Reader:
    schema = {"type": "integer", "minimum": lowest, "maximum": highest}
    return Reader(lambda value: integer(value, lowest, highest), metavar, schema)


_STRING = {"type": "string"}
_NUMBER_OR_STRING = {"type": ["number", "string"]}
TEXT = Reader(text, "TEXT", _STRING)
FOLDER = Reader(lambda value: text(value) or None, "DIR", _STRING)
MODULE = Reader(module_name, "MODULE", _STRING)
WORD = Reader(word, "NAME", _STRING)
SWITCH = Reader(switch, "", {"type": "boolean"})
INTEGER = integer_in(0, 2**31 - 1)
SIGNED_INTEGER = integer_in(-(2**31), 2**31 - 1)
LARGE_INTEGER = integer_in(0, 2**63 - 1)
DURATION = Reader(duration, "TIME", _NUMBER_OR_STRING)
POSITIVE_DURATION = Reader(positive_duration, "TIME", _NUMBER_OR_STRING)
SIZE = Reader(size, "SIZE", _NUMBER_OR_STRING)
SIGNAL = Reader(signal_number, "SIGNAL", _NUMBER_OR_STRING)
INTERVAL = Reader(interval, "N|auto|off", _NUMBER_OR_STRING)
COUNT = Reader(count, "N|gpu|cpu|auto", _NUMBER_OR_STRING)
NODE_RANGE = Reader(node_range, "N|MIN:MAX|auto", _NUMBER_OR_STRING)
ENDPOINT = Reader(meeting_place, "HOST:PORT", _STRING)
ADDRESS = Reader(address, "HOST", _STRING)
PAIRS = Reader(pairs, "KEY=VALUE,...", {"type": ["object", "string"]})
STREAMS = Reader(stream_choice, "0-3", _NUMBER_OR_STRING)
SUBSTRINGS = Reader(substrings, "TEXT,...", {"type": ["array", "string"], "items": _STRING})
LISTENING_ADDRESS = Reader(listening_address, "[ADDRESS:]PORT", _NUMBER_OR_STRING)
