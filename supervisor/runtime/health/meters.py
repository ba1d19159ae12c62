"""Measures what this node's ranks use, on threads."""

import asyncio
import contextlib
import heapq
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...core.records.probe_messages import Fact
from ...system.tree_usage import TreeMeter, Usage
from ..processes.member import Member

if TYPE_CHECKING:
    from ...system.gpu_usage import GpuMeter

GpuFigures = tuple[float | None, int | None]

#: The share of a core that may go to asking the kernel which of a fork's pages are its own.
_PAGE_WALKS = 0.001
_MOST_WALKS_AT_ONCE = 8
#: How long a sample waits for the GPUs' driver.
_GPU_WAIT = 1.0


class Meters:
    def __init__(self) -> None:
        self._trees: dict[Member, TreeMeter] = {}
        self._walks_from = 0.0
        self._gpu_meter: GpuMeter | None = None
        self._has_gpus = True
        self._gpu_call: asyncio.Future[Sequence[GpuFigures]] | None = None

    async def usage_of(self, ranks: Sequence[Member]) -> dict[Member, Usage]:
        """A rank that has gone is left out."""
        self._trees = {each: self._trees.get(each) or TreeMeter(each.tree.pid) for each in ranks}
        known = {each: [*each.reports.clients, *each.pool_workers] for each in ranks}
        clients = (client for each in ranks for client in each.reports.clients.values())
        training = {each.pid for each in clients if each.is_program or any(each.counts.position)}
        return await asyncio.to_thread(self._read, known, training)

    def _read(self, known: Mapping[Member, list[int]], training: set[int]) -> dict[Member, Usage]:
        forks = ((stalest, meter) for meter in self._trees.values() if (stalest := meter.stalest_fork(training)))
        began = time.monotonic()
        for (_, fork), meter in heapq.nsmallest(_MOST_WALKS_AT_ONCE, forks, key=lambda each: each[0]):
            if began >= self._walks_from:
                spent = time.thread_time()
                meter.ask_about(fork)
                # Up to 5 s of what was not spent can be made up for.
                self._walks_from = max(self._walks_from, began - 5) + (time.thread_time() - spent) / _PAGE_WALKS
        return {rank: usage for rank, pids in known.items() if (usage := self._trees[rank].read(pids))}

    async def gpu_usage_of(self, usage: Mapping[Member, Usage]) -> dict[Member, GpuFigures]:
        """A driver that does not answer is asked nothing more until it has."""
        if not self._has_gpus or (self._gpu_call and not self._gpu_call.done()) or not _may_use_gpus(usage):
            return {}
        self._gpu_call = call = asyncio.get_running_loop().run_in_executor(None, self._read_gpus, usage)
        await asyncio.wait([call], timeout=_GPU_WAIT)
        return dict(zip(usage, call.result(), strict=False)) if call.done() else {}

    def _read_gpus(self, usage: Mapping[Member, Usage]) -> Sequence[GpuFigures]:
        # The job itself shows whether the GPUs work. A shortage of descriptors can also fail the import.
        with contextlib.suppress(Exception):
            from ...system.gpu_usage import GpuMeter, GpuUser

            meter = self._gpu_meter = self._gpu_meter or GpuMeter()
            self._has_gpus = bool(meter.gpus)
            users = [GpuUser(rank.tree.pid, _local_rank(rank), each.pids) for rank, each in usage.items()]
            return meter.read(users) if meter.gpus else ()
        return ()


def _local_rank(rank: Member) -> int:
    """Of a rank inside a launcher we know only the global one, which gives the same GPU where nodes are alike."""
    return rank.unit.position if rank.owner == rank.unit else rank.rank


def _may_use_gpus(ranks: Mapping[Member, Usage]) -> bool:
    """Loading NVML takes 3 MiB. Not every platform has the device file."""
    clients = (client for rank in ranks for client in rank.reports.clients.values())
    return os.path.exists("/dev/nvidiactl") or any(Fact.FRAMEWORK in each.facts for each in clients)
