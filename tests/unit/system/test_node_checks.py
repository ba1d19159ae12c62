"""The hardware checks, on sysfs trees in the kernel's layout and on a made-up driver."""

import pytest

from rankwarden.plan.errors import PlanError
from rankwarden.plan.preflight import PREFLIGHT, Preflight
from rankwarden.system import devices, node_checks

UP, POLLING, NO_MANAGER = ("4: ACTIVE", "5: LinkUp"), ("1: DOWN", "2: Polling"), ("2: INIT", "5: LinkUp")


@pytest.fixture
def sysfs(tmp_path):
    for name, (state, link) in {
        "mlx5_0/ports/1": UP,
        "mlx5_1/ports/1": POLLING,
        "mlx4_0/ports/1": NO_MANAGER,
        "mlx4_0/ports/2": UP,
    }.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "state").write_text(state + "\n")
        (tmp_path / name / "phys_state").write_text(link + "\n")
    return tmp_path


@pytest.mark.parametrize(
    "wanted, problem",
    [
        (2, None),
        (("mlx5_0", "mlx4_0"), None),
        (3, "mlx5_1:1 is DOWN (link: Polling)"),
        (("mlx5_0", "mlx5_1"), "mlx5_1:1 is DOWN"),
        (("mlx4_0:1",), "mlx4_0:1 is INIT (link: LinkUp)"),
        (("mlx5_9",), "there is no InfiniBand port mlx5_9"),
    ],
)
def test_infiniband_ports(sysfs, wanted, problem):
    found = node_checks.lacks_infiniband(wanted, sysfs)
    assert problem in found if problem else found is None


def test_gpus_must_be_there_and_free_of_strangers(monkeypatch):
    gpus = [devices.Gpu(f"GPU-{index}", "") for index in range(3)]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "installed_gpus", lambda: gpus)
    monkeypatch.setattr(devices, "users_of", lambda gpu: {gpus[0]: [100], gpus[2]: [200]}.get(gpu, []))
    assert node_checks.lacks_gpus(2, lambda pid: pid == 100) is None
    assert node_checks.lacks_gpus(3, lambda pid: pid == 100) == "GPU 2 is in use by pid 200"
    assert "shows 3 GPUs" in node_checks.lacks_gpus(4, lambda pid: True)


def test_the_table_and_the_flag_read_alike():
    wanted = Preflight(shm=2**30, gpus=8, infiniband=1)
    assert PREFLIGHT.read({"SHM": "1 GiB", "gpus": 8, "infiniband": True}) == wanted
    assert PREFLIGHT.read("shm=1G,gpus=8,infiniband=true") == wanted
    with pytest.raises(PlanError, match="Did you mean 'gpus'"):
        PREFLIGHT.read({"gpu": 1})
