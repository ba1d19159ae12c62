"""Numbering across nodes."""

import json

import pytest

from rankwarden import frameworks
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.placement import Placement, Site
from rankwarden.plan.build import make_plan
from rankwarden.plan.errors import PlanError
from rankwarden.plan.model import Kind, Role
from rankwarden.plan.settings import Settings
from rankwarden.runtime.startup.layout import RankLayout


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
