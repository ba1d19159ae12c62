"""GPU counts and NUMA binding, on a made-up machine: 2 sockets, 4 nodes, 8 caches, 16 cores, 32 threads."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from rankwarden.plan.errors import PlanError
from rankwarden.system import devices, gpu_usage, node_checks, numa
from rankwarden.system.devices import Gpu

GPUS = [Gpu(f"GPU-{letter * 8}", f"0000:0{bus}:00.0") for bus, letter in enumerate("abcd")]
NODE_OF_GPU = [0, 0, 0, 3]


@pytest.fixture
def sysfs(tmp_path):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    for gpu, node in zip(GPUS, NODE_OF_GPU, strict=True):
        write(f"bus/pci/devices/{gpu.pci_address}/numa_node", node)
    for node in range(4):
        write(f"devices/system/node/node{node}/cpulist", f"{4 * node}-{4 * node + 3},{4 * node + 16}-{4 * node + 19}")
    for cpu in range(32):
        core, folder = cpu % 16, f"devices/system/cpu/cpu{cpu}"
        pair = core - core % 2
        write(f"{folder}/topology/physical_package_id", core // 8)
        write(f"{folder}/topology/thread_siblings_list", f"{core},{core + 16}")
        for index, level, shared in (
            (0, 1, f"{core},{core + 16}"),
            (3, 3, f"{pair}-{pair + 1},{pair + 16}-{pair + 17}"),
        ):
            write(f"{folder}/cache/index{index}/level", level)
            write(f"{folder}/cache/index{index}/shared_cpu_list", shared)
    return tmp_path


@pytest.mark.parametrize(
    ("mode", "cores"),
    [
        ("node", [range(4), range(4), range(4), range(12, 16)]),
        ("socket", [range(8), range(8), range(8), range(8, 16)]),
        ("exclusive", [[0, 1], [2], [3], range(12, 16)]),
        ("core-complex", [[0, 1], [2, 3], [0, 1], [12, 13]]),
    ],
)
def test_numa_modes(sysfs, mode, cores):
    both_threads = [{core + thread for core in each for thread in (0, 16)} for each in cores]
    assert numa.cpus_near(mode, GPUS, set(range(32)), sysfs) == both_threads


def test_binding_stays_inside_the_affinity_mask(sysfs):
    assert numa.cpus_near("node", GPUS[2:], {1, 2, 13}, sysfs) == [{1, 2}, {13}]
    with pytest.raises(PlanError, match="GPU 3 has no allowed CPU"):
        numa.cpus_near("node", GPUS, {1, 2}, sysfs)


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 4), ("", 0), ("-1", 0), ("2, 0", 2), ("0,9,1", 1), ("0,x,1", 1), ("1,1", 0), ("GPU-cc,GPU-a", 2)],
)
def test_gpu_counts_follow_cuda_visible_devices(monkeypatch, visible, count):
    monkeypatch.setattr(devices, "installed_gpus", lambda: GPUS)
    monkeypatch.setattr(devices.os, "sched_getaffinity", lambda pid: set(range(7)))
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert devices.count_devices("auto", environ, "python") == (count or 7)


@pytest.fixture
def refusals(monkeypatch):
    """Puts four GPUs behind NVML. Add (function, GPU) -> error code to the result to have a call refused."""
    refused = {}
    answers = {
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": [gpu.uuid for gpu in GPUS].index,
        "nvmlDeviceGetUUID": lambda index: GPUS[index].uuid,
        "nvmlDeviceGetPciInfo": lambda index: SimpleNamespace(domain=0, bus=index, device=0),
        "nvmlDeviceGetComputeRunningProcesses": lambda index: [],
        "nvmlDeviceGetUtilizationRates": lambda index: SimpleNamespace(gpu=10 * index),
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(used=1000 * index),
    }
    for name in answers:

        def call(gpu, name=name):
            if (name, gpu) in refused:
                raise pynvml.NVMLError(refused[name, gpu])
            return answers[name](gpu)

        monkeypatch.setattr(pynvml, name, call)
    for name, value in (("nvmlInit", None), ("nvmlShutdown", None), ("nvmlDeviceGetCount", len(GPUS))):
        monkeypatch.setattr(pynvml, name, lambda value=value: value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return refused


def test_gpus_that_this_user_may_not_open_are_not_counted(refusals):
    refusals.update({("nvmlDeviceGetHandleByIndex", index): pynvml.NVML_ERROR_NO_PERMISSION for index in (0, 2)})
    assert devices.count_devices("gpu", {}, "python") == 2
    assert devices.visible_gpus(devices.installed_gpus(), "1") == [GPUS[3]]
    assert node_checks.lacks_gpus(2, lambda pid: False) is None


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED])
def test_a_gpu_that_does_not_list_its_users_passes_the_preflight(refusals, code):
    refusals["nvmlDeviceGetComputeRunningProcesses", 1] = code
    assert node_checks.lacks_gpus(4, lambda pid: False) is None


@pytest.mark.parametrize("function", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetComputeRunningProcesses"])
def test_a_lost_gpu_fails_the_preflight(refusals, function):
    refusals[function, 1] = pynvml.NVML_ERROR_GPU_IS_LOST
    assert "GPU is lost" in node_checks.lacks_gpus(4, lambda pid: False)


def test_where_the_driver_lists_no_pid_of_ours_a_rank_with_cuda_has_its_local_ranks_gpu(refusals, monkeypatch):
    monkeypatch.setattr(gpu_usage, "_CUDA_DEVICE", "/dev/full")
    refusals["nvmlDeviceGetUtilizationRates", 1] = pynvml.NVML_ERROR_NOT_SUPPORTED
    options = {"env": {"CUDA_VISIBLE_DEVICES": "1,3"}, "stdin": subprocess.PIPE}
    with (
        open("/dev/full") as device,
        subprocess.Popen(["/bin/cat"], pass_fds=[device.fileno()], stdout=subprocess.PIPE, **options) as user,
        subprocess.Popen(["/bin/cat"], **options) as other,
    ):
        # Once it answers, /proc shows its environment.
        os.write(user.stdin.fileno(), b".")
        user.stdout.read(1)
        ranks = [gpu_usage.GpuUser(each.pid, index, [each.pid]) for index, each in enumerate([user, user, other])]
        assert gpu_usage.GpuMeter().read(ranks) == [(None, 1000), (30, 3000), (None, None)]


@pytest.mark.parametrize(
    ("modules", "count"), [("cuda = Devices(5)", 5), ("cuda, accelerator = Devices(0), Devices(6)", 6)]
)
def test_auto_counts_other_accelerators_with_and_without_torch_accelerator(monkeypatch, tmp_path, modules, count):
    devices_class = "class Devices(int):\n    def device_count(self): return int(self)\n"
    (tmp_path / "torch.py").write_text(devices_class + modules)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(devices, "installed_gpus", list)
    monkeypatch.setattr(devices, "_OTHER_ACCELERATORS", ["/dev/null"])
    assert devices.count_devices("auto", {}, sys.executable) == count
