"""`--nnodes auto` with each scheduler's variables."""

import pytest

from rankwarden.hosts.kubernetes import operators
from rankwarden.hosts.registry import AllHosts
from rankwarden.plan.errors import PlanError
from rankwarden.plan.rendezvous import rendezvous_of
from rankwarden.plan.settings import Settings, read_flags

VOLCANO = "MASTER_ADDR=m MASTER_PORT=23456 WORLD_SIZE=3 RANK=2"
LWS = "LWS_LEADER_ADDRESS=m LWS_GROUP_SIZE=3 LWS_WORKER_INDEX=2"


def environment(words):
    return dict(word.split("=", 1) for word in words.split())


def placed(words, **flags):
    environ = environment(words)
    settings = AllHosts.place(Settings(**read_flags({"nnodes": "Auto", **flags}, environ)), environ)
    rendezvous, notes = rendezvous_of(settings)
    assert not notes
    return rendezvous.fewest, rendezvous.most, settings.node_rank, rendezvous.endpoint


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("PET_NNODES=3 PET_NODE_RANK=2 PET_MASTER_ADDR=m PET_MASTER_PORT=29501", (3, 3, 2, "m:29501")),
        ("PET_NNODES=3 PET_NODE_RANK=2 RANK=2 WORLD_SIZE=24 MASTER_ADDR=m MASTER_PORT=23456", (3, 3, 2, "m:23456")),
        ("PET_NNODES=2:4 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=w:7 PET_STANDALONE=", (2, 4, None, "w:7")),
        (VOLCANO, (3, 3, 2, "m:23456")),
        ("VC_WORKER_HOSTS=a.j,b.j VC_WORKER_NUM=2 VC_TASK_INDEX=1", (2, 2, 1, "a.j:29500")),
        ("VC_GPU_HOSTS=a.j,b.j VC_MASTER_HOSTS=m.j VC_TASK_INDEX=0 HOSTNAME=a", (3, 3, 1, "m.j:29500")),
        (LWS, (3, 3, 2, "m:29500")),
        (
            "SLURM_STEP_NUM_NODES=3 SLURM_STEP_NUM_TASKS=3 SLURM_NODEID=2 SLURM_STEP_NODELIST=n[1-3]",
            (3, 3, 2, "n1:15000"),
        ),
    ],
)
def test_each_schedulers_variables(words, expected):
    assert placed(words) == expected


def test_flags_win_over_the_variables():
    assert placed(VOLCANO, node_rank="1", master_port="7") == (3, 3, 1, "m:7")
    assert placed(LWS, rdzv_backend="c10d") == (3, 3, 2, "m:29400")
    assert placed(LWS, rdzv_endpoint="other:9") == (3, 3, 2, "other:9")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("JOB_COMPLETION_INDEX=1", "give the number"),
        ("LWS_GROUP_SIZE=many", "LWS_GROUP_SIZE"),
        ("LWS_GROUP_SIZE=2 LWS_WORKER_INDEX=1", "--master-addr"),
        ("LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=m", "--node-rank"),
        ("SLURM_JOB_NUM_NODES=2", "srun"),
    ],
)
def test_variables_that_do_not_say_enough_are_an_error_and_not_a_job_of_one(words, message):
    with pytest.raises(PlanError, match=message):
        placed(words)


def test_one_node_draws_the_warning_even_if_a_script_has_spelt_it_out():
    assert operators.warnings(Settings(nnodes=(1, 1)), environment(VOLCANO))
    assert not operators.warnings(Settings(nnodes=(1, 1), standalone=True), environment(VOLCANO))
    assert not operators.warnings(Settings(nnodes=(3, 3)), environment(VOLCANO))


def test_a_ranks_own_variables_are_no_reason_to_warn():
    assert operators.warnings(Settings(), environment(VOLCANO))
    assert not operators.warnings(Settings(), environment(f"{VOLCANO} {LWS} LOCAL_RANK=0"))
    assert not operators.warnings(Settings(), environment("MASTER_ADDR=m WORLD_SIZE=8"))
