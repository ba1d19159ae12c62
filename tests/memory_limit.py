"""A memory cgroup, for the tests and the benchmarks."""

import contextlib
from pathlib import Path


@contextlib.contextmanager
def memory_limit(name, mebibytes):
    """A memory cgroup, or None where we may not make one."""
    cgroups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = "memory" in cgroups
    cgroup = Path("/sys/fs/cgroup/memory" + cgroups["memory"] if v1 else "/sys/fs/cgroup", name)
    try:
        cgroup.mkdir()
    except OSError:
        yield None
        return
    try:
        (cgroup / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(mebibytes * 2**20))
        yield cgroup
    finally:
        cgroup.rmdir()
