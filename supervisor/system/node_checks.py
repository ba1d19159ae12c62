"""Preflight checks of this node. Each returns what is wrong, or None."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from ..plan.errors import PlanError
from . import devices, procfs

INFINIBAND = Path("/sys/class/infiniband")


def lacks_space(folder: str, wanted: int) -> str | None:
    try:
        # The folder may not exist yet, so measure its nearest existing parent.
        free = shutil.disk_usage(next(each for each in (Path(folder), *Path(folder).parents) if each.exists())).free
    except OSError as error:
        return f"cannot tell the free space in {folder}: {error.strerror}"
    return f"{folder} has {_amount(free)} free, and needs {_amount(wanted)}" if free < wanted else None


def infiniband_ports(root: Path = INFINIBAND) -> dict[str, str | None]:
    """What is wrong with each port, by a name such as `mlx5_0:1`; None if it is active."""

    def word(path: Path) -> str:
        return procfs.read(str(path)).decode(errors="replace").rpartition(":")[2].strip() or "unknown"

    found = {}
    for port in sorted(root.glob("*/ports/*")):
        state, link = word(port / "state"), word(port / "phys_state")
        found[f"{port.parts[-3]}:{port.name}"] = None if state.startswith("ACTIVE") else f"{state} (link: {link})"
    return found


def lacks_infiniband(wanted: int | Sequence[str], root: Path = INFINIBAND) -> str | None:
    ports = infiniband_ports(root)
    down = {name: f"{name} is {state}" for name, state in ports.items() if state}
    if isinstance(wanted, int):
        active = len(ports) - len(down)
        why = "; ".join(down.values()) or "there are no others"
        return f"{active} InfiniBand ports are active, and the job needs {wanted}: {why}" if active < wanted else None
    for name in wanted:
        meant = [port for port in ports if name in (port, port.partition(":")[0])]
        if not meant:
            return f"there is no InfiniBand port {name}; this node has: {', '.join(ports) or 'none'}"
        if all(port in down for port in meant):
            return f"the InfiniBand port {down[meant[0]]}"
    return None


def lacks_gpus(wanted: int, is_ours: Callable[[int], bool]) -> str | None:
    try:
        installed = devices.installed_gpus()
        visible = devices.visible_gpus(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))
        if len(visible) < wanted:
            return f"the NVIDIA driver shows {len(visible)} GPUs to this job, and it needs {wanted}"
        busy = {gpu: [pid for pid in devices.users_of(gpu) if not is_ours(pid)] for gpu in visible}
    except PlanError as error:
        return str(error)
    held = [f"GPU {index} is in use by pid {pids[0]}" for index, pids in enumerate(busy.values()) if pids]
    return "; ".join(held) if held and (not wanted or len(held) > len(visible) - wanted) else None


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
