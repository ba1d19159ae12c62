"""Job files as people write them."""

import codecs
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from harness import ROOT
from rankwarden.plan import document
from rankwarden.plan.errors import PlanError
from rankwarden.plan.jobfile import plan_file
from rankwarden.plan.keys import keys_of
from rankwarden.plan.tables import JOB_KEYS, ReadyTable, RoleTable, job_schema

CLEAN = """\
version = 1
framework = "torch-rpc"
max_restarts = 3

[roles.tracker]
kind = "sink"
command = "serve --port ${port.aim} 'caf\u00e9 au lait'"
ready = { http = "http://127.0.0.1:${port.aim}/", timeout = 60 }
stop_signal = "INT"

[roles.trainer]
command = ["python", "train.py"]
count = 4
grace = 120
after = ["tracker"]
on_failure = "stop-job"
"""
RANK = '[roles.a]\ncommand = "x"\n'


def plan(folder, content, **overrides):
    path = folder / "job.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = plan_file(str(path), overrides, lambda kind: 8)
    return replace(found, meeting=replace(found.meeting, run_id=""))


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("kind", "Kind").replace('"sink"', '"SINK"').replace("[roles", "[Roles"),
        CLEAN.replace("max_restarts = 3", 'max-restarts = "3"').replace("count = 4", "count = 4.0"),
        CLEAN.replace("grace = 120", 'grace = "2 min"').replace("timeout = 60", 'TIMEOUT = "1m"'),
        CLEAN.replace('"INT"', '"sigint"').replace("stop-job", "Stop_Job").replace("torch-rpc", "Torch_RPC"),
        CLEAN.replace('["tracker"]', '"Tracker"').replace('["python", "train.py"]', '"""python \\\n  train.py\n"""'),
        CLEAN.replace("version = 1\n", "").rstrip(),
    ],
)
def test_variants_give_the_same_plan(tmp_path, variant):
    assert plan(tmp_path, variant) == plan(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_restart = 1\n" + RANK, "max_restart: there is no such key. Did you mean 'max_restarts'?"),
        (RANK + "comand = 1", "roles.a.comand: there is no such key. Did you mean 'command'?"),
        (RANK + "max_restarts = 1", "move it above the first [roles.NAME]"),
        ("count = 2\n" + RANK, "It belongs in a [roles.NAME] table"),
        (RANK + "count = true", "roles.a.count: expected a number"),
        (RANK + 'kind = "snik"', "roles.a.kind: 'snik' is not known. Did you mean 'sink'?"),
        (RANK + 'grace = "soon"', "roles.a.grace: expected a duration"),
        (RANK + "grace = 30s", "go in quotes"),
        (RANK + "shield = True", "small letters"),
        (RANK + "cwd = \u201cx\u201d", "straight quotes"),
        (RANK + "count = 1\nCount = 2", "given twice"),
        (RANK + 'after = "a"', "cycle: a -> a"),
        (RANK + 'after = "b"\n[roles.b]\ncommand = "x"\nafter = "a"', "in a cycle"),
        (RANK + 'after = "aa"', "there is no role 'aa'. Did you mean 'a'?"),
        (RANK + '[roles.s]\nkind = "sink"\ncommand = "x"\nafter = "a"', "cannot come after 'a'"),
        ("version = 2\nnew_key = 1\n" + RANK, "version: the file is version 2"),
        ('[roles.a]\ncommand = "a && b"', 'write: ["sh", "-c", "a && b"]'),
        ('[roles.a]\ncommand = "a|b"', "'|' needs a shell"),
        ('[roles.a]\ncommand = "A=1 b"', 'env = { A = "1" }'),
        ('[roles.a]\ncommand = "a \'b"', "no closing quotation"),
        ("[roles.a]\ncommand = []", "the command is empty"),
        ('[roles.a]\ncommand = "a\\u0000"', "NUL"),
        ("[roles.a]\ncount = 1", "roles.a.command: every role needs one"),
        ('[roles.a]\ncommand = "x ${rnak}"', "roles.a.command: ${rnak} is not a placeholder. Did you mean 'rank'?"),
        ('[roles.a]\ncommand = "x ${HOME}"', "Write ${env.HOME}"),
        ('[roles."../a"]\ncommand = "x"', "cannot name a role"),
        ('[[roles]]\ncommand = "x"', "a table of its own"),
        ("", "a table of its own"),
        (RANK + 'kind = "sink"', 'no role is of kind "rank"'),
        (RANK + "per_rank = 2", 'roles of kind "pool"'),
        (RANK + "shield = true", "needs another"),
        (RANK + 'ready = "tcp"', "roles.a.ready: expected a table"),
        (RANK + 'ready = { tcp = 1, log = "x" }', "not tcp and log"),
        (RANK + 'ready = { tcp = "host" }', "roles.a.ready.tcp: expected PORT or HOST:PORT"),
        (RANK + 'ready = { http = "host:1/" }', "starts with http://"),
        (RANK + "env = { A = [1] }", "roles.a.env: A: expected text"),
        (RANK + "count = 10001", "from 1 to 10000"),
        (RANK + 'count = 200\n[roles.p]\nkind = "pool"\ncommand = "x"\nper_rank = 200', "the limit is 10000"),
        ("".join(f'[roles.r{n}]\ncommand = "x"\n' for n in range(257)), "the limit is 256"),
        ("#" * 2**20 + "\n", "over the limit of 1 MiB"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a." * 100_000 + "a = 1", "nested too deeply"),
        (b"# caf\xe9\n", "line 1 is not valid UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_mistakes_name_the_file_the_key_and_the_fix(tmp_path, content, message):
    with pytest.raises(PlanError) as raised:
        plan(tmp_path, content)
    assert str(raised.value).startswith(f"{tmp_path}/job.toml: ")
    assert message in str(raised.value)


def test_quoted_shell_syntax_is_just_text(tmp_path):
    (role,) = plan(tmp_path, '''[roles.a]\ncommand = """sh -c 'a && b' "c|d" e#f"""''').roles
    assert role.command == ("sh", "-c", "a && b", "c|d", "e#f")


toml_values = st.recursive(
    st.sampled_from(["true", "0", "-1", "2", "1.5", "nan", "2020-01-01", '""', '"a"', '"sink"', '"${port.x}"', '"${"']),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{ {} = {} }}".format, st.sampled_from([*keys_of(ReadyTable), "a"]), inner)
    ),
    max_leaves=3,
)


@given(st.sampled_from(list(JOB_KEYS)), toml_values)
def test_any_value_under_any_key_gives_a_plan_or_a_message(tmp_path, job_key, value):
    for content in (f"{job_key} = {value}\n{RANK}", *(f"{RANK}{key} = {value}" for key in keys_of(RoleTable))):
        try:
            assert plan(tmp_path, content).roles
        except PlanError as error:
            assert "job.toml: " in str(error)


def test_the_shipped_schema_is_current_and_tells_good_files_from_bad(tmp_path):
    schema = json.loads((ROOT / "configs/job.schema.json").read_text())
    assert schema == job_schema(), "run: rankwarden schema > configs/job.schema.json"
    for path in (ROOT / "configs").glob("*.toml"):
        jsonschema.validate(document.load(path), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"roles": {"a": {"command": "x", "knid": "sink"}}}, schema)
