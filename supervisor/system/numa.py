"""The CPUs near each GPU, for --numa-binding. As under torchrun, local rank N uses GPU N."""

from collections.abc import Callable, Sequence, Set
from pathlib import Path

from ..plan.errors import PlanError
from .devices import Gpu


def cpus_near(mode: str, gpus: Sequence[Gpu], allowed: Set[int], sysfs: Path = Path("/sys")) -> list[frozenset[int]]:
    """For each GPU, the allowed CPUs that its rank is bound to."""
    topology = _Topology(sysfs, allowed)
    try:
        nodes = [topology.node_of(gpu) for gpu in gpus]
        bindings = [
            topology.share(mode, node, place=nodes[:index].count(node), sharers=nodes.count(node))
            for index, node in enumerate(nodes)
        ]
    except (OSError, ValueError) as error:
        raise PlanError(f"cannot read this machine's NUMA layout: {error}") from None
    if not all(bindings):
        raise PlanError(f"GPU {bindings.index(frozenset())} has no allowed CPU near it in mode {mode!r}")
    return bindings


class _Topology:
    def __init__(self, sysfs: Path, allowed: Set[int]) -> None:
        self._sysfs = sysfs
        self._cpus = sysfs / "devices/system/cpu"
        self._allowed = frozenset(allowed)

    def node_of(self, gpu: Gpu) -> int:
        # A machine with one node reports -1.
        return max(0, int((self._sysfs / "bus/pci/devices" / gpu.pci_address / "numa_node").read_text()))

    def share(self, mode: str, node: int, place: int, sharers: int) -> frozenset[int]:
        on_node = _cpu_list(self._sysfs / f"devices/system/node/node{node}/cpulist")
        usable = on_node & self._allowed
        if mode == "socket":
            sockets = set(map(self._socket, on_node))
            return frozenset(cpu for cpu in self._allowed if self._socket(cpu) in sockets)
        if mode == "node" or not usable:
            return usable
        if mode == "core-complex":
            complexes = sorted(_grouped(usable, self._last_cache), key=len, reverse=True)
            return complexes[place % len(complexes)]
        cores = _grouped(usable, self._core)
        each, spare = divmod(len(cores), sharers)
        first = place * each + min(place, spare)
        return frozenset[int]().union(*cores[first : first + each + (place < spare)])

    def _socket(self, cpu: int) -> int:
        return int((self._cpus / f"cpu{cpu}/topology/physical_package_id").read_text())

    def _core(self, cpu: int) -> int:
        return min(_cpu_list(self._cpus / f"cpu{cpu}/topology/thread_siblings_list"))

    def _last_cache(self, cpu: int) -> int:
        caches = (self._cpus / f"cpu{cpu}/cache").glob("index*")
        last = max(caches, key=lambda cache: int((cache / "level").read_text()))
        return min(_cpu_list(last / "shared_cpu_list"))


def _grouped(cpus: Set[int], key: Callable[[int], int]) -> list[frozenset[int]]:
    group_of = {cpu: key(cpu) for cpu in cpus}
    return [frozenset(cpu for cpu in cpus if group_of[cpu] == group) for group in sorted(set(group_of.values()))]


def _cpu_list(file: Path) -> frozenset[int]:
    spans = (span.split("-") for span in file.read_text().strip().split(",") if span)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
