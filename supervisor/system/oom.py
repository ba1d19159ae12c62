"""Detects that the kernel's OOM killer has killed a process."""

import contextlib
import os
import re
import time
from collections.abc import Collection

from . import procfs
from .cgroup import own_cgroup, own_v1_cgroups

# The initial PID namespace. The kernel's log uses its pids.
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_SAMPLE_INTERVAL = 10.0


class OomCounter:
    """Tells whether there was a recent OOM kill. An earlier kill of some other process must not count."""

    def __init__(self) -> None:
        self._counter_file = _counter_file()
        self.reset()

    def reset(self) -> None:
        self._before = self._latest = self._count()
        self._sampled_at = time.monotonic()

    def refresh(self) -> None:
        """Call periodically while the job is healthy, so that older kills stop counting."""
        if time.monotonic() - self._sampled_at > _SAMPLE_INTERVAL:
            self._before, self._latest, self._sampled_at = self._latest, self._count(), time.monotonic()

    def killed_one_of(self, pids: Collection[int]) -> bool:
        if (logged := _logged_kills()) is not None:
            return _count_in("/proc/vmstat") > 0 and not logged.isdisjoint(pids)
        return self._count() > self._before

    def _count(self) -> int:
        return _count_in(self._counter_file)


def _count_in(path: str) -> int:
    found = re.search(rb"^oom_kill ([0-9]+)", procfs.read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _counter_file() -> str:
    """The file with the `oom_kill` count of our nearest memory cgroup, or else of the whole machine."""
    candidates = [f"{each}/memory.oom_control" for each in own_v1_cgroups("memory")]
    folder = own_cgroup()
    while folder and os.path.exists(f"{folder}/cgroup.procs"):
        candidates.append(f"{folder}/memory.events")
        folder = os.path.dirname(folder)
    return next(filter(os.path.exists, candidates), "/proc/vmstat")


def _logged_kills() -> set[int] | None:
    """Pids OOM-killed in the last ten minutes. None if the kernel's log is unreadable or uses other pids than ours."""
    if procfs.link(os.getpid(), "ns/pid") != _FIRST_PID_NAMESPACE:
        return None
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    killed, oldest = set(), (time.monotonic() - 600) * 1e6
    with contextlib.suppress(OSError):
        while record := os.read(log, 8192):
            found = re.match(rb"[0-9]+,[0-9]+,([0-9]+),.*Killed process ([0-9]+)", record)
            if found and int(found[1]) > oldest:
                killed.add(int(found[2]))
    os.close(log)
    return killed
