"""Counting CPUs and accelerators without importing a framework."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..plan.errors import PlanError
from .cgroup import cpu_quota

_OTHER_ACCELERATORS = ("/dev/kfd", "/dev/accel", "/dev/dri/renderD128", "/dev/davinci0")
# Older torch has no `accelerator`. AMD's GPUs are under `cuda` in every release.
_ASK_TORCH = """\
import sys, torch
modules = {"auto": "accelerator" if hasattr(torch, "accelerator") else "cuda", "gpu": "cuda"}
print(getattr(torch, modules.get(sys.argv[1], sys.argv[1])).device_count())
"""


class Gpu(Struct, frozen=True):
    uuid: str
    pci_address: str


def count_devices(kind: str, environ: Mapping[str, str], python: str) -> int:
    """How many processes `gpu`, `cpu`, `auto` or a torch device type asks for here."""
    cpus = max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))
    if kind == "cpu":
        return cpus
    if kind not in ("gpu", "auto"):
        count = _ask_torch(kind, python)
    elif installed := installed_gpus():
        count = len(visible_gpus(installed, environ.get("CUDA_VISIBLE_DEVICES")))
    elif any(map(os.path.exists, _OTHER_ACCELERATORS)):
        count = _ask_torch(kind, python)
    else:
        # With no driver to query, only CUDA_VISIBLE_DEVICES can give a count.
        count = len(_listed(environ.get("CUDA_VISIBLE_DEVICES", ""))) if kind == "gpu" else 0
    if count or kind == "auto":
        return count or cpus
    raise PlanError(f"no {kind!r} device is visible here. Give a number, 'gpu', 'cpu' or 'auto'.")


def installed_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may open, in PCI order. NVML makes no CUDA context."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            # NVML counts GPUs that belong to other jobs. CUDA leaves those out of its numbering.
            with contextlib.suppress(pynvml.NVMLError_NoPermission):
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        found = [(pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetPciInfo(each)) for each in handles]
        return [Gpu(uuid, f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0") for uuid, pci in found]
    except pynvml.NVMLError as error:
        raise PlanError(f"the NVIDIA driver cannot list its GPUs: {error}") from None
    finally:
        pynvml.nvmlShutdown()


def users_of(gpu: Gpu) -> list[int]:
    """The pids that compute on this GPU, as the driver reports them."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
        except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):
            return []  # It answers, but does not tell: a GPU in MIG mode lists its users only for root.
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise PlanError(f"the GPU {gpu.uuid} does not answer: {error}") from None


def visible_gpus(installed: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """The GPUs that CUDA will show: it stops at the first invalid entry, and shows none if one is repeated."""
    if cuda_visible_devices is None:
        return list(installed)
    visible = []
    for entry in _listed(cuda_visible_devices):
        if entry.isdecimal():
            matches = installed[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [Gpu(entry, "")]
        else:
            matches = [gpu for gpu in installed if gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        visible.append(matches[0])
    return visible if len(set(visible)) == len(visible) else []


def _listed(cuda_visible_devices: str) -> list[str]:
    entries = []
    for entry in map(str.strip, cuda_visible_devices.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        entries.append(entry)
    return entries


def _ask_torch(kind: str, python: str) -> int:
    try:
        asked = subprocess.run([python, "-c", _ASK_TORCH, kind], capture_output=True, check=True, timeout=120)
        return int(asked.stdout.split()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return 0
