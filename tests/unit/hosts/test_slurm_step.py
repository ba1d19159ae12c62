"""What Slurm's variables fill in, and which nodes arrive at one secret."""

from types import SimpleNamespace

import psutil
import pytest

from rankwarden.hosts.slurm import step
from rankwarden.hosts.slurm.secret import step_secret
from rankwarden.plan.build import make_plan
from rankwarden.plan.errors import PlanError
from rankwarden.plan.model import Role
from rankwarden.plan.settings import Settings

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}
STEP |= {"SLURM_STEP_NODELIST": "a[08-09]", "SLURM_NODEID": "1", "SLURM_SRUN_COMM_PORT": "4000"}
C10D = {"rdzv_backend": "c10d", "rdzv_endpoint": ("a08", 29500)}


def secret(settings, environ, folder):
    plan = make_plan("job", step.place(settings, environ), [Role(name="a", command=("x",), grace=1)])
    found = step_secret(plan, environ)
    return found and found.read(folder)


def test_only_the_step_that_a_supervisor_owns_is_left_alone():
    from_an_earlier_job = STEP | {"RANKWARDEN_JOB": "x", step.OWNER_VARIABLE: "slurm-6.0.0"}
    placed = step.place(Settings(), from_an_earlier_job)
    assert (placed.nnodes, placed.node_rank, placed.rdzv_endpoint[0]) == ((2, 2), 1, "a08")
    assert not step.warnings(placed, from_an_earlier_job)
    assert step.place(Settings(), STEP | {step.OWNER_VARIABLE: step.step_name(STEP)}) == Settings()


def test_several_tasks_on_a_node_are_separate_jobs_unless_they_are_asked_to_meet():
    many = STEP | {"SLURM_STEP_NUM_TASKS": "16"}
    assert step.place(Settings(), many) == Settings()
    assert [len(step.warnings(Settings(), many | {"SLURM_PROCID": task})) for task in "01"] == [1, 0]
    assert not step.warnings(Settings(standalone=True), many)
    with pytest.raises(PlanError, match="--ntasks-per-node=1"):
        step.place(Settings(nnodes=(2, 2)), many)


@pytest.mark.parametrize(
    "flags", [{"master_addr": "127.0.0.1"}, {"rdzv_endpoint": ("::1", 29400)}, {"rdzv_endpoint": ("a09", 0)}]
)
def test_an_endpoint_that_no_other_node_can_reach_means_a_job_on_each(flags):
    assert step.place(Settings(**flags), STEP) == Settings(**flags)


def test_a_node_rank_counts_unless_every_node_was_given_the_same():
    settings = Settings(master_addr="a08", node_rank=0)
    assert step.place(settings, STEP).node_rank == 0
    assert step.place(settings, STEP | {step.ENDING_VARIABLE: "x"}).node_rank == 1


def test_a_step_with_part_of_the_nodes_behaves_as_the_nodes_outside_it(tmp_path):
    settings = Settings(nnodes=(3, 3), **C10D)
    assert step.place(settings, STEP) == settings
    assert secret(settings, STEP, tmp_path) is None


def test_the_components_of_a_heterogeneous_step_share_a_secret(tmp_path):
    def secrets(environ):
        return {secret(Settings(), environ | {"SLURM_SRUN_COMM_PORT": port}, tmp_path) for port in "12"}

    assert (len(secrets(STEP)), len(secrets(STEP | {"SLURM_HET_SIZE": "2"}))) == (2, 1)


def test_the_key_file_is_made_only_on_the_network_and_never_parts_a_torchrun_line(tmp_path, monkeypatch):
    def on(settings, *kinds):
        mounts = [SimpleNamespace(mountpoint="/", fstype=kind) for kind in kinds]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
        return secret(settings, STEP, tmp_path)

    without_key = on(Settings(), "ext4")
    assert on(Settings(nnodes=(2, 2), **C10D), "nfs") == without_key
    assert not list(tmp_path.iterdir())
    assert on(Settings(), "autofs", "nfs") == on(Settings(), "ext4") != without_key
