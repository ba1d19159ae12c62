"""How much more memory this process and its descendants may use."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import procfs
from .cgroup import own_cgroup, own_v1_cgroups, with_parents


class Memory(NamedTuple):
    #: With the cache of files, which the kernel can drop.
    available: int
    limit: int


def tightest() -> Memory:
    """Of the machine, and of every memory cgroup that we are in."""
    machine = procfs.read("/proc/meminfo")
    whole = Memory(1024 * _number(machine, b"MemAvailable:"), 1024 * _number(machine, b"MemTotal:"))
    return min([whole, *_of_cgroups()])


def _of_cgroups() -> Iterator[Memory]:
    versions = (
        (next(filter(os.path.exists, own_v1_cgroups("memory")), None), "limit_in_bytes", "usage_in_bytes", b"total_"),
        (own_cgroup(), "max", "current", b""),
    )
    for own, limit_file, usage_file, prefix in versions:
        for folder in with_parents(own):
            limit, usage = (procfs.read(f"{folder}/memory.{name}").strip() for name in (limit_file, usage_file))
            if limit.isdigit() and usage.isdigit():
                counts = procfs.read(f"{folder}/memory.stat")
                cached = _number(counts, prefix + b"active_file") + _number(counts, prefix + b"inactive_file")
                yield Memory(int(limit) - int(usage) + cached, int(limit))


def _number(text: bytes, name: bytes) -> int:
    found = re.search(rb"^%s +([0-9]+)" % name, text, re.MULTILINE)
    return int(found[1]) if found else 0
