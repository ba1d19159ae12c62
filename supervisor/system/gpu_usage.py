"""How busy each rank's GPUs are, and its memory on them. Any call here may block in the driver."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pynvml

from . import procfs
from .devices import Gpu, installed_gpus, visible_gpus

#: A process has this open once it has initialized CUDA.
_CUDA_DEVICE = "/dev/nvidia-uvm"


class GpuUsage(NamedTuple):
    #: Percent of the time, for the whole of each GPU, and their mean if there are several.
    busy: float | None = None
    memory: int | None = None


class GpuUser(NamedTuple):
    pid: int
    local_rank: int
    #: With its descendants.
    pids: Collection[int]


class GpuMeter:
    def __init__(self) -> None:
        self.gpus = installed_gpus()
        if self.gpus:
            pynvml.nvmlInit()

    def read(self, ranks: Sequence[GpuUser]) -> list[GpuUsage]:
        users = {gpu: _ask(gpu, pynvml.nvmlDeviceGetComputeRunningProcesses) or [] for gpu in self.gpus}
        rates = {gpu: _ask(gpu, pynvml.nvmlDeviceGetUtilizationRates) for gpu in self.gpus}
        held = [
            [(gpu, each.usedGpuMemory) for gpu, listed in users.items() for each in listed if each.pid in rank.pids]
            for rank in ranks
        ]
        if not any(held):
            held = [self._guess(rank) for rank in ranks]
        found = []
        for own in held:
            busy = [rate.gpu for gpu in _main_gpus(own) if (rate := rates.get(gpu))]
            sizes = [size for _, size in own if size is not None]
            found.append(GpuUsage(sum(busy) / len(busy) if busy else None, sum(sizes) if sizes else None))
        return found

    def _guess(self, rank: GpuUser) -> list[tuple[Gpu, int | None]]:
        """In a container the driver may give the host's pids, or none. Then it is all of the local rank's GPU."""
        files = (procfs.link(pid, f"fd/{name}") for pid in rank.pids for name in procfs.names_in(f"/proc/{pid}/fd"))
        if _CUDA_DEVICE not in files:
            return []
        if not (visible := visible_gpus(self.gpus, procfs.environment(rank.pid).get("CUDA_VISIBLE_DEVICES"))):
            return []
        gpu = visible[rank.local_rank % len(visible)]
        memory = _ask(gpu, pynvml.nvmlDeviceGetMemoryInfo)
        return [(gpu, memory.used if memory else None)]


def _main_gpus(held: Sequence[tuple[Gpu, int | None]]) -> set[Gpu]:
    """A rank often has a stray context on the first GPU, whose work is another rank's."""
    most = max((size or 0 for _, size in held), default=0)
    return {gpu for gpu, size in held if 2 * (size or 0) >= most}


def _ask(gpu: Gpu, function: Any) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return function(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
    return None
