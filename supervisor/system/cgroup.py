"""A cgroup v2 subtree for the job, if we have permission to make one, and the cgroups that we are in."""

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Iterator

from . import procfs

# Kills and removes the cgroup if the guardian and the supervisor are killed together, when nothing else could reach a
# detached grandchild. It is a shell script because that costs a tenth of a Python process.
_CLEANER = """\
trap '' HUP INT QUIT TERM USR1 USR2
read -r _
echo 1 >"$1/cgroup.kill"
for _ in 1 2 3 4 5 6 7 8 9 10; do find "$1" -depth -type d -delete && exit; sleep 0.5; done
"""


class Cgroup:
    def __init__(self, path: str, pipe: int) -> None:
        self.path = path
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, "cgroup-janitor", path],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )

    @property
    def cleaner_pid(self) -> int:
        return self._cleaner.pid

    @classmethod
    def create(cls, name: str, pipe: int) -> "Cgroup | None":
        """Makes a child of our own cgroup. Returns None without permission, or if the kernel lacks `cgroup.kill`.

        It is killed and removed when `pipe` ends.
        """
        if (parent := own_cgroup()) is None:
            return None
        path = os.path.join(parent, name)
        with contextlib.suppress(OSError):
            os.mkdir(path)
            with contextlib.suppress(OSError):
                if os.path.exists(f"{path}/cgroup.kill"):
                    return cls(path, pipe)
            os.rmdir(path)
        return None

    def add_process(self, pid: int) -> bool:
        return self._write("cgroup.procs", str(pid))

    def kill(self) -> None:
        self._write("cgroup.kill", "1")

    def remove(self) -> None:
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._cleaner.kill()
        self._cleaner.wait()

    def _write(self, name: str, text: str) -> bool:
        try:
            with open(f"{self.path}/{name}", "w") as file:
                file.write(text)
        except OSError:
            return False
        return True


def own_cgroup() -> str | None:
    """The folder of this process's cgroup in the v2 hierarchy."""
    member = re.search(r"^0::(/.*)$", os.fsdecode(procfs.read("/proc/self/cgroup")), re.MULTILINE)
    if member is None:
        return None
    for line in reversed(os.fsdecode(procfs.read("/proc/self/mountinfo")).splitlines()):
        if " - cgroup2 " in line:
            root, mount_point = line.split()[3:5]
            inside = os.path.relpath(member[1], root)
            folder = os.path.normpath(os.path.join(mount_point, inside))
            if ".." not in member[1] + root + inside and os.path.exists(f"{folder}/cgroup.procs"):
                return folder
    return None


def own_v1_cgroups(controller: str) -> list[str]:
    """Where this process's cgroup of version 1 may be. A container sees it at the top of the hierarchy."""
    pattern = rf"^[0-9]+:(?:\w+,)*{controller}(?:,\w+)*:(.*)$"
    member = re.search(pattern, os.fsdecode(procfs.read("/proc/self/cgroup")), re.MULTILINE)
    return [f"/sys/fs/cgroup/{controller}{inside}" for inside in ((member[1], "") if member else ())]


def with_parents(folder: str | None) -> Iterator[str]:
    while folder and os.path.exists(f"{folder}/cgroup.procs"):
        yield folder
        folder = os.path.dirname(folder)


def cpu_quota() -> float:
    """In cores: the tightest of the cgroups that we are in. Infinite if there is none."""
    v1 = with_parents(next(filter(os.path.exists, own_v1_cgroups("cpu")), None))
    pairs = [[procfs.read(f"{each}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")] for each in v1]
    pairs += [procfs.read(f"{each}/cpu.max").split() for each in with_parents(own_cgroup())]
    limited = (pair for pair in pairs if len(pair) == 2 and all(map(bytes.isdigit, pair)))
    return min((int(quota) / int(period) for quota, period in limited), default=math.inf)
