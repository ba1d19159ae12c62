"""What torchrun's flags for several nodes come to. `tests/system/test_node_launch_lines.py` runs such lines."""

import shlex

import pytest

from rankwarden.commands.run import plan_of, run
from rankwarden.plan.errors import PlanError
from rankwarden.plan.values import MAX_SECONDS

C10D = "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=a"


def plan(line):
    flags = run.make_context("run", [*shlex.split(line), "job.py"]).params
    return plan_of(flags.pop("script"), flags.pop("arguments"), flags, lambda settings: settings)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--nnodes=2", {"endpoint": "127.0.0.1:29500", "join_timeout": 900, "is_host": True}),
        ("--nnodes=1:2 --node-rank=1 --rdzv-conf=timeout=70,is_host=1", {"last_call": 70, "is_host": False}),
        ("--nnodes=2 --master-addr=[::1]", {"host": "::1"}),
        ("--nnodes=2 --rdzv-endpoint=fd00::1:80 --master-port=-1", {"endpoint": "[fd00::1]:80"}),
        ("--nnodes=2 --rdzv-backend=c10d", {"endpoint": "localhost:29400", "last_call": 30}),
        ("--nnodes=2:99999 --rdzv-backend=etcd-v2", {"endpoint": "localhost:2379", "most": 4096}),
        (f"{C10D} --rdzv-conf=timeout=5", {"join_timeout": 600}),
        (f"{C10D} --rdzv-conf=timeout=36000", {"join_timeout": 36000}),
        (f"{C10D} --rdzv-conf=join_timeout=5", {"join_timeout": 5, "store_timeout": 60}),
        (f"{C10D} --rdzv-conf=join_timeout=999999999", {"join_timeout": MAX_SECONDS}),
        (f"{C10D} --rdzv-conf=read_timeout=3600", {"join_timeout": 600, "store_timeout": 3600}),
        (f"""{C10D} --rdzv-conf="'join_timeout=5,last_call_timeout=1,timeout=5'" """, {"join_timeout": 600}),
        (f"""{C10D} --rdzv-conf="join_timeout='7',is_host='n'" """, {"join_timeout": 7, "is_host": False}),
        (f"{C10D} --rdzv-conf=protocol=tcp,cert=x,timeout=-1", {"options": {}}),
        (f"{C10D} --rdzv-endpoint=/shared/a:1 --rdzv-conf=store_type=FILE", {"endpoint": "/shared/a:1"}),
    ],
)
def test_where_and_how_long_the_nodes_meet(line, expected):
    assert {name: getattr(plan(line).rendezvous, name) for name in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        "--standalone --nnodes=1:4",
        "--standalone --rdzv-backend=x --rdzv-endpoint=: --node-rank=-1",
        "--nnodes=1:4 --rdzv-backend=c10d --rdzv-endpoint=localhost:0",
        "--rdzv-backend=c10d --rdzv-endpoint=/shared/file --rdzv-conf=store_type=file",
        "--nnodes=1:2 --rdzv-backend=c10d --rdzv-conf=store_type=file",
        "--nnodes=1 --node-rank=-1",
    ],
)
def test_lines_that_come_to_one_node(line):
    assert plan(line).rendezvous is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--standalone --nnodes=2", "is for one node"),
        ("--nnodes=2 --node-rank=2", "has no node 2"),
        ("--nnodes=2 --node-rank=-1", "--node-rank: expected"),
        ("--nnodes=2 --master-port=0", "give a port"),
        (f"{C10D} --rdzv-conf=is_host=maybe", "is_host: expected true or false"),
        (f"{C10D} --rdzv-endpoint=http://a:1", "expected HOST or HOST:PORT"),
        ("--rdzv-endpoint=http://a:1", "expected HOST or HOST:PORT"),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-conf=store_type=file", "needs --rdzv-endpoint PATH"),
    ],
)
def test_lines_that_torchrun_cannot_complete_are_refused(line, message):
    with pytest.raises(PlanError, match=message):
        plan(line)


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("--rdzv-conf=keep_alive_interval=60", 180),
        ("--rdzv-conf=keep_alive_interval=1", 15),
        ("--rdzv-conf=keep_alive_max_attempt=10 --node-timeout=5", 5),
    ],
)
def test_heartbeat_keys_lengthen_the_default_node_timeout(flags, seconds):
    assert plan(f"{C10D} {flags}").settings.node_timeout == seconds


def test_an_installed_plug_in_is_left_out_where_the_job_can_do_without_it(tmp_path, monkeypatch):
    (folder := tmp_path / "site-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: site\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[torchrun.logs_specs]\nmy_logs=a:b\n[torchrun.handlers]\nmine=a:c\n")
    monkeypatch.syspath_prepend(tmp_path)
    notes = plan("--logs-specs=my_logs --rdzv-backend=mine").notes
    assert [note.partition(" has no effect")[0] for note in notes] == ["--rdzv-backend", "--logs-specs"]
    with pytest.raises(PlanError, match="plug-ins"):
        plan("--nnodes=2 --rdzv-backend=mine")
