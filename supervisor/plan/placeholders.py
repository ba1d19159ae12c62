"""`${name}` in commands and variables, filled in when a process starts."""

import re
import string
from collections.abc import Callable

_PLACEHOLDER = re.compile(r"\$\$|\$\{([^${}]*)\}")


def expand(template: str, value_of: Callable[[str], str]) -> str:
    """Fill in each `${name}`, once. `$$` is a `$`; any other `$` stays as it is."""
    return _PLACEHOLDER.sub(lambda found: "$" if found[1] is None else value_of(found[1]), template)


def literal(text: str) -> str:
    """The template that expands to exactly `text`."""
    return text.replace("$", "$$")


def from_torchrun(argument: str) -> str:
    """The template for an argument under torchrun's rules, which know only the local rank."""
    # No argument can hold a NUL, so it is safe as a marker.
    marked = string.Template(argument).safe_substitute(local_rank="\0")
    return literal(marked).replace("\0", "${local_rank}")
