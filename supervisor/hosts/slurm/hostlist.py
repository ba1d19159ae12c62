"""Slurm's compressed lists of hosts, such as `a[08-10,12],b`."""

import re
from collections.abc import Iterator

from ...plan.errors import PlanError

_HOST = re.compile(r"(?:[^\[\],\s]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\]){1,255}")


def hosts_in(text: str) -> Iterator[str]:
    """Lazily, since a short list can name millions."""
    patterns = _HOST.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise PlanError(f"{text[:80]!r} is not a list of hosts")
    return (host for pattern in patterns for host in _expand(pattern))


def _expand(pattern: str) -> Iterator[str]:
    prefix, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    ranges, _, suffix = rest.partition("]")
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        for number in range(int(first), max(int(first), int(last or first)) + 1):
            yield from (f"{prefix}{number:0{len(first)}}{tail}" for tail in _expand(suffix))
