"""Whole scripts end as they do under torchrun: in a first run, in a second, and after a restart.

A script's first lines may give `# flags:`, `# env:`, `# restart: no`, and `# preloaded:` for a module that the second
run must get from the template.
"""

import re
from pathlib import Path

import pytest

from launchers import Comparison

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))
#: These import torch or Transformers many times.
LONG = {"patch_then_import", "shared_generator", "settings_before_torch", "threads_by_putenv", "lazy_loader"}
CASES = [pytest.param(each, id=each.stem, marks=[pytest.mark.sweep] * (each.stem in LONG)) for each in SCRIPTS]


@pytest.mark.parametrize("path", CASES)
def test_a_script(lab, path):
    source = path.read_text()
    header = dict(re.findall(r"^# (flags|env|restart|preloaded): (.*)$", source, re.MULTILINE))
    env = dict(pair.split("=", 1) for pair in header.get("env", "").split()) | {"HF_HOME": str(lab / "hub")}
    second = Comparison(lab, source, header.get("flags", "").split(), env, "restart" not in header).check()
    if "preloaded" in header:
        assert {entry["start"] for entry in second.job.events("process_started")} == {"warm"}
        assert not second.job.events("not_preloaded")
        assert header["preloaded"] not in second.loaded_in_ranks


SHOW = "\nimport timm\nprint('SEEN', timm.LEVEL, timm.SIZE)\n"
SET = "import os\nos.environ['TIMM_LEVEL'] = 'set'\n"
#: Each imports `timm` at its very top, or seems to. The script, its other files, and how it is run.
TOPS = {
    "a module of the user's": ("import settings" + SHOW, {"settings.py": SET}, ["job.py"]),
    "a module that imports first": ("from common import *" + SHOW, {"common.py": "import timm\n" + SET}, ["job.py"]),
    "a package's __init__": ("", {"app/__init__.py": SET, "app/train.py": SHOW}, ["-m", "app.train"]),
    "a name from a package": (
        "from app import settings" + SHOW,
        {"app/__init__.py": "", "app/settings.py": SET},
        ["job.py"],
    ),
    "a relative import": (
        "",
        {"app/__main__.py": "from .settings import *" + SHOW, "app/settings.py": SET},
        ["-m", "app"],
    ),
    "a standard name": ("import colorsys" + SHOW, {"colorsys.py": SET}, ["job.py"]),
    "a copy beside the script": (SHOW, {"timm.py": "LEVEL = SIZE = 'mine'"}, ["job.py"]),
    "a module that the library imports": (SHOW, {"import_log.py": SET + "note = print"}, ["job.py"]),
    "a module that the template uses": (
        SHOW + "import json; print('SEEN', json.MINE)",
        {"json.py": "MINE = 1"},
        ["job.py"],
    ),
    "a script that does not compile": ("import timm.models\nreturn", {}, ["job.py"]),
}


@pytest.mark.parametrize("name", TOPS)
def test_the_top_of_a_script(lab, name):
    source, files, target = TOPS[name]
    Comparison(lab, source, restart=False, files=files, target=target).check()


def test_the_users_sitecustomize_comes_before_the_libraries(lab):
    lab.file("site/sitecustomize.py", SET)
    comparison = Comparison(lab, SHOW, env={"PYTHONPATH": str(lab / "site")})
    assert comparison.check().seen["attempt_1", "0"] == ["SEEN set 1"]
