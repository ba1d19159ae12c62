"""The options, types and import of `rankwarden.launch`."""

import json
import signal
import subprocess
import sys
import typing
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

import rankwarden
from rankwarden.core.records import outcome
from rankwarden.plan.keys import keys_of
from rankwarden.plan.settings import Settings, read_flags
from rankwarden.python_api import results
from rankwarden.python_api.options import flags_of
from rankwarden.report.kept_state import NOTHING_YET
from rankwarden.report.record import JobRecord


def test_the_typed_options_are_the_settings():
    typed, keys = typing.get_type_hints(rankwarden.Options), keys_of(Settings)
    assert typed.keys() - {"env"} == keys.keys() - {"detach"}, "add the option to Options in python_api/options.py"
    for name in keys.keys() - {"detach", "framework"}:
        words = [word for each in typing.get_args(typed[name]) for word in typing.get_args(each)]
        assert "enum" not in keys[name].reader.schema or words == keys[name].reader.schema["enum"], name


def test_the_typed_results_are_what_is_written():
    assert results.Result.__annotations__.keys() == JobRecord().result().keys()
    assert results.Status.__annotations__.keys() <= JobRecord().status().keys()
    assert tuple(results.Culprit.__annotations__) == outcome.Culprit.__struct_fields__
    assert results.KeptStateTotals.__annotations__.keys() == NOTHING_YET.keys()
    assert set(typing.get_args(results.Outcome)) == {each.value for each in outcome.Outcome}


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("grace", timedelta(minutes=2, milliseconds=500), "2m500ms"),
        ("run_dir", Path("/a b"), "/a b"),
        ("probe", False, "off"),
        ("fatal_exit_codes", range(3, 5), "3,4"),
        ("preload", ("a", "b"), "a,b"),
        ("fatal_exit_codes", {"bad data": 3, "bad config": 4}.values(), "3,4"),
        ("signals_to_handle", [signal.SIGUSR1], "SIGUSR1"),
        ("nnodes", (1, 4), "1:4"),
        ("rdzv_endpoint", ("::1", 80), "[::1]:80"),
        ("rdzv_id", 12, "12"),
        ("rdzv_conf", {"join_timeout": timedelta(minutes=1)}, "join_timeout=60"),
        ("tee", {0: 1, 1: 3}, "0:1,1:3"),
        ("on_finish", (Path("/bin/echo"), "a b", 3), "/bin/echo 'a b' 3"),
        ("preflight", {"shm": 2048, "timeout": timedelta(seconds=5)}, "shm=2K,timeout=5"),
        ("hang_timeout", None, None),
    ],
)
def test_a_python_value_means_what_the_flag_does(name, value, flag):
    flags = flags_of({name: value}, {})
    assert json.loads(json.dumps(flags)) == flags
    assert msgspec.to_builtins(read_flags(flags, {})) == msgspec.to_builtins(read_flags({name: flag}, {}))


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        ([print], {"nproc": 2, "max_restart": 1}, TypeError, "'nproc' is not an option"),
        ([print], {"max_restart": 1}, TypeError, "Did you mean 'max_restarts'"),
        ([print], {"detach": True}, TypeError, "rankwarden.start"),
        ([print], {"nproc_per_node": 0}, ValueError, "^nproc_per_node: expected a number from 1"),
        ([print], {"grace": object()}, ValueError, "^grace: expected a duration"),
        ([print], {"grace": timedelta(seconds=-1)}, ValueError, "^grace: expected a duration"),
        ([print], {"module": True}, ValueError, "module is for a script"),
        ([print], {"env": {"A=B": "c"}}, ValueError, "cannot be the name of a variable"),
        ([print, "abc"], {}, TypeError, "args must be a tuple or a list"),
        ([lambda: (yield)], {}, ValueError, "lambda is a generator function"),
        ([None], {}, TypeError, "target must be a function"),
        (["train.py", [{}]], {}, TypeError, "a script's argument must be text"),
    ],
)
def test_bad_input_raises_before_a_process_is_started(monkeypatch, arguments, options, kind, message):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(kind, match=message):
        rankwarden.launch(*arguments, **options)


def test_importing_rankwarden_imports_nothing_else():
    code = "import __future__, sys; old = set(sys.modules); from rankwarden import *; print(*sys.modules.keys() - old)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "rankwarden\n"
