"""How processes, times and the job's own text appear in messages."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..core.records.identity import ranges as ranges

Entry = Mapping[str, Any]


_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)?")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text from the job, made unable to move the cursor or restyle the terminal."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def one_line(text: str) -> str:
    return re.sub("[\n\t\u2028\u2029]", " ", plain(text)).encode(errors="replace").decode()


def command_line(words: Iterable[str]) -> str:
    """As bash would read it, on one line and with no control character."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    def spelt(character: str) -> str:
        named = {"\n": "\\n", "\t": "\\t", "'": "\\'", "\\": "\\\\"}
        if character in named or character.isprintable():
            return named.get(character, character)
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))

    return f"$'{''.join(map(spelt, word))}'"


def main_role(roles: Sequence[Entry]) -> Entry | None:
    return next((role for role in roles if role["kind"] == "rank"), None)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def span(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours // 24, "d"), (hours % 24, "h"), (minutes, "min"), (rest * (hours == 0), "s"))
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def who(process: Entry, roles: Sequence[Entry]) -> str:
    return several([process], roles)


def several(processes: Iterable[Entry], roles: Sequence[Entry]) -> str:
    """For example `ranks 0, 2-5`, or with several roles `trainer ranks 0-3; tracker 0`."""
    kinds = {role["name"]: role["kind"] for role in roles}
    by_role: dict[str, set[int]] = {}
    for process in processes:
        by_role.setdefault(process["role"], set()).add(process["rank"])
    phrases = []
    for role, ranks in by_role.items():
        words = [] if role == "default" or (role == "rank" == kinds.get(role)) else [role]
        if kinds.get(role, "rank") == "rank":
            words.append("rank" if len(ranks) == 1 else "ranks")
        phrases.append(" ".join([*words, ranges(sorted(ranks))]))
    return "; ".join(phrases)


def commands(processes: Sequence[Entry], most: int = 5) -> str:
    names = [f"pid {process['pid']} ({' '.join(process['command'].split())})" for process in processes[:most]]
    return ", ".join(names) + (f" and {len(processes) - most} more" if len(processes) > most else "")


def culprit_line(culprit: Entry, roles: Sequence[Entry]) -> str:
    """One line that says who failed, and how."""
    message = culprit["message"].strip().partition("\n")[0][:500]
    if culprit["role"] is None:
        return str(message)
    where = f" (pid {culprit['pid']} on {culprit['host']})" if culprit["pid"] else ""
    return f"{who(culprit, roles)}{where}: {message}"
