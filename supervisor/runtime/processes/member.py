"""A member is one run of one unit: its processes, its output, and what is known about it."""

import asyncio
import shlex
from collections.abc import Collection, Iterable

from ...core.diagnosis import exits
from ...core.records.evidence import CannotStart, Raised, RankState
from ...core.records.identity import ProcessId, UnitId
from ...core.records.journal_format import ListedProcess, ProcessName
from ...plan.model import Role
from ...system import procfs
from ...system.procfs import ProcessInfo
from ...system.spawn import Launch
from ..output.stream import Stream
from .children import Tree
from .probe_reports import ProbeReports
from .readiness import ReadinessCheck


class Member:
    def __init__(self, unit: UnitId, role: Role, attempt: int, rank: int, tree: Tree) -> None:
        self.unit = unit
        self.role = role
        self.attempt = attempt
        self.rank = rank
        self.tree = tree
        #: stdout, then stderr. A start that ran short of descriptors may have only the first.
        self.streams: list[Stream] = []
        self.launch: Launch | None = None
        self.varying: Collection[str] = ()
        self.is_warm = False
        #: One of its processes exited because a preloaded module might differ from a cold import.
        self.warm_start_differed = False
        #: Until it has a process.
        self.starting: asyncio.Task[None] | None = None
        #: By pid: which of its processes asked for the worker, and the worker.
        self.pool_workers: dict[int, tuple[int, ProcessInfo]] = {}
        self.error_file = ""
        #: From its error file, which is read after a failure.
        self.recorded: Raised | None = None
        #: Reads what it has left on disk, after its exit.
        self.closing: asyncio.Task[None] | None = None
        self.cannot_start: CannotStart | None = None
        self.readiness: ReadinessCheck | None = None
        self.ready = False
        self.reports = ProbeReports()
        #: Its stacks and counts when a failure or a hang was examined.
        self.rank_state: RankState | None = None
        self.was_killed = False
        #: Its latest sample as `status` gives it, and what the latest comparison of the ranks found.
        self.health: dict[str, object] | None = None
        self.waited: float | None = None
        self.is_straggler = False
        #: If it is a launcher such as mpirun: the ranks in it. Their `owner` is this unit.
        self.inner: dict[int, Member] = {}
        self.owner = unit
        #: If those are a torchrun's: its launch and its attempt. It stops and restarts them, and we only watch.
        self.inner_launch: tuple[str, int] | None = None
        #: The script that Python is to run, if it is a shell script.
        self.shell_script: str | None = None

    @property
    def has_raised(self) -> bool:
        return exits.has_raised(self.reports.script, self.tree.pid, self.reports.programs)

    @property
    def identity(self) -> ProcessName:
        return ProcessName(role=self.role.name, rank=self.rank, index=self.unit.position, pid=self.tree.pid or None)

    def id_of(self, pid: int) -> ProcessId:
        return ProcessId(self.owner, pid, None if self.owner == self.unit else self.rank)

    def details(self, family: Iterable[ProcessInfo]) -> dict[str, object]:
        others = [process for process in family if process.pid != self.tree.pid]
        children: list[dict[str, object]] = [
            {**name, "parent": process.parent, "state": "paused" if process.state == "T" else "running"}
            for name, process in zip(named(others), others, strict=True)
        ]
        for child, process in zip(children, others, strict=True):
            if (client := self.reports.clients.get(process.pid)) and client.worker is not None:
                child.update(command=f"DataLoader worker {client.worker}", loader_worker=client.worker)
            elif client and client.is_program and client.inner_rank is not None:
                child.update(command=f"rank {client.inner_rank}", rank=client.inner_rank)
                if inner := self.inner.get(client.inner_rank):
                    child.update(inner._progress())
        return {"children": children, **self._progress()}

    def _progress(self) -> dict[str, object]:
        health = self.health if self.tree.status is None and not self.inner else None
        return {"step": self.reports.step, "straggler": self.is_straggler, "health": health}

    def stop_checking(self) -> None:
        if self.readiness:
            self.readiness.close()

    def tail(self, descriptor: int) -> str:
        return self.streams[descriptor - 1].tail.decode(errors="replace") if descriptor <= len(self.streams) else ""


def named(processes: Iterable[ProcessInfo]) -> list[ListedProcess]:
    """Processes as the journal lists them."""
    return [
        {"pid": process.pid, "command": shlex.join(procfs.command_line(process.pid))[:200] or process.name}
        for process in processes
    ]
