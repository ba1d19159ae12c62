"""Numbering across nodes, and what Slurm's variables fill in."""

import json

import pytest

from rankwarden import frameworks
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.placement import Placement, Site
from rankwarden.hosts.slurm import step
from rankwarden.plan.build import make_plan
from rankwarden.plan.errors import PlanError
from rankwarden.plan.model import Kind, Role
from rankwarden.plan.settings import Settings
from rankwarden.runtime.startup.layout import RankLayout

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}
STEP |= {"SLURM_STEP_NODELIST": "a[08-09]", "SLURM_NODEID": "1"}


def tensorflow_plan(one_chief):
    roles = [
        Role(name="chief", command=("x",), grace=1, first_node_only=one_chief),
        Role(name="worker", kind=Kind.RPC, command=("x",), grace=1, count=2),
    ]
    return make_plan("job", Settings(nnodes=(2, 2), framework="tensorflow"), roles)


def test_tf_config_spans_the_nodes():
    plan, framework = tensorflow_plan(one_chief=True), frameworks.load("tensorflow")
    RankLayout.alone(plan, framework).validate({})
    sites = [Site(host=at, address=at, counts=plan.counts(at == "a"), ports=(1, 2, 3, 4)) for at in "ab"]
    variables = RankLayout(plan, framework, Placement(tuple(sites), 1)).environment(UnitId("worker", 1), 0, "", {}, {})
    assert json.loads(variables["TF_CONFIG"]) == {
        "cluster": {"worker": ["a:2", "a:3", "b:2", "b:3"], "chief": ["a:4"]},
        "task": {"type": "worker", "index": 3},
    }
    with pytest.raises(PlanError, match="one chief"):
        RankLayout.alone(tensorflow_plan(one_chief=False), framework).validate({})


def test_only_the_step_that_a_supervisor_owns_is_left_alone():
    from_an_earlier_job = STEP | {"RANKWARDEN_JOB": "x", step.OWNER_VARIABLE: "slurm-6.0.0"}
    placed = step.place(Settings(), from_an_earlier_job)
    assert (placed.nnodes, placed.node_rank, placed.rdzv_endpoint[0]) == ((2, 2), 1, "a08")
    assert step.place(Settings(), STEP | {step.OWNER_VARIABLE: step.step_name(STEP)}) == Settings()
    with pytest.raises(PlanError, match="--ntasks-per-node=1"):
        step.place(Settings(), STEP | {"SLURM_STEP_NUM_TASKS": "16"})
