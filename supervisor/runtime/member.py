"""One life of one unit: its processes, its output, and what becomes known about it."""

import shlex
import time
from collections.abc import Iterable

from ..core.blame import CannotStart
from ..core.events import UnitId
from ..plan.model import Role
from ..system import procfs
from ..system.procfs import Sighting
from .output.stream import Stream
from .processes import Tree
from .readiness import ReadinessCheck


class Member:
    def __init__(self, unit: UnitId, role: Role, attempt: int, rank: int, tree: Tree) -> None:
        self.unit = unit
        self.role = role
        self.attempt = attempt
        self.rank = rank
        self.tree = tree
        self.started_at = time.monotonic()
        #: stdout, then stderr.
        self.streams: list[Stream] = []
        self.error_file = ""
        self.cannot_start: CannotStart | None = None
        self.readiness: ReadinessCheck | None = None
        self.ready = False

    @property
    def identity(self) -> dict[str, object]:
        """The fields that name it in the journal."""
        return {
            "role": self.role.name,
            "rank": self.rank,
            "index": self.unit.position,
            "pid": self.tree.pid or None,
        }

    def details(self, family: Iterable[Sighting]) -> dict[str, object]:
        others = [process for process in family if process.pid != self.tree.pid]
        children = [
            name | {"parent": process.parent, "state": "paused" if process.state == "T" else "running"}
            for name, process in zip(named(others), others, strict=True)
        ]
        return {"children": children}

    def stop_checking(self) -> None:
        if self.readiness:
            self.readiness.finish()

    def tail(self, descriptor: int) -> str:
        return self.streams[descriptor - 1].tail.decode(errors="replace") if self.streams else ""


def named(processes: Iterable[Sighting]) -> list[dict[str, object]]:
    """Processes as the journal lists them."""
    return [
        {"pid": process.pid, "command": shlex.join(procfs.command_line(process.pid))[:200] or process.name}
        for process in processes
    ]
