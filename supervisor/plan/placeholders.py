"""`${name}` in commands and variables, filled in when a process starts."""

import re
import string
from collections.abc import Callable, Sequence

from .errors import PlanError, suggestion

_PLACEHOLDER = re.compile(r"\$\$|\$\{([^${}]*)\}")


PER_PROCESS = ("rank", "local_rank", "index", "attempt", "run_dir", "master_addr", "endpoint")
BEFORE_START = ("attempt", "run_dir", "master_addr")
AT_AN_EVENT = ("event", "attempt", "run_dir")
AT_FINISH = ("outcome", "exit_code", "attempt", "run_dir")


def expand(template: str, value_of: Callable[[str], str]) -> str:
    """Fill in each `${name}`, once. `$$` is a `$`; any other `$` stays as it is."""
    return _PLACEHOLDER.sub(lambda found: "$" if found[1] is None else value_of(_normalized(found[1])), template)


def names_in(template: str) -> list[str]:
    if "${" not in template:
        return []
    return [_normalized(found[1]) for found in _PLACEHOLDER.finditer(template) if found[1] is not None]


def check(template: str, known: Sequence[str]) -> None:
    for found in _PLACEHOLDER.finditer(template):
        if (
            found[1] is None
            or _normalized(found[1]) in known
            or re.fullmatch(r"(port|env)\.[\w.-]+", _normalized(found[1]))
        ):
            continue
        if re.fullmatch("[A-Z_][A-Z0-9_]*", found[1]):
            advice = f"Write ${{env.{found[1]}}} for the variable, or ${found[0]} to leave it to a shell."
        else:
            advice = f"{suggestion(found[1], [*known, 'port.NAME', 'env.NAME'])} ${found[0]} is passed on as text."
        raise PlanError(f"{found[0]} is not a placeholder. {advice}")


def _normalized(name: str) -> str:
    """Lower-cases the name, except for the variable's name after `env.`."""
    name = name.strip()
    return "env." + name[4:] if name.lower().startswith("env.") else name.lower()


def literal(text: str) -> str:
    """The template that expands to exactly `text`."""
    return text.replace("$", "$$")


def shown(template: str) -> str:
    """For people: the placeholders stay, and `$$` is `$`."""
    return expand(template, lambda name: f"${{{name}}}")


def from_torchrun(argument: str) -> str:
    """The template for an argument under torchrun's rules, which expand only `local_rank`."""
    # No argument can hold a NUL, so it is safe as a marker.
    marked = string.Template(argument).safe_substitute(local_rank="\0")
    return literal(marked).replace("\0", "${local_rank}")
