"""Each private API in `inside/compat` still does what the probe relies on. The checks are in `checks/`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rankwarden import inside

INSIDE = Path(inside.__file__).parent
CHECKS = Path(__file__).parent / "checks"


def assert_checks_pass(python, script):
    done = subprocess.run([python, CHECKS / script, INSIDE], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("passed"), done.stdout + done.stderr


def test_this_python():
    assert_checks_pass(sys.executable, "cpython_checks.py")


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_other_pythons(version):
    if not (installed := sorted(Path(sys.base_prefix).parent.glob(f"{version}.*/bin/python"))):
        pytest.skip(f"no Python {version} beside this one")
    assert_checks_pass(installed[0], "cpython_checks.py")


def test_torch_and_other_libraries():
    assert_checks_pass(sys.executable, "library_checks.py")


def public_names(path):
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef):
            yield statement.name
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
            yield from (each.id for each in names if isinstance(each.ctx, ast.Store))


def test_every_name_in_compat_has_a_check():
    sources = "".join(path.read_text() for path in CHECKS.glob("*_checks.py"))
    checked = {*re.findall(r"\.(\w+)", sources), "TYPE_CHECKING"}
    names = {name for path in (INSIDE / "compat").rglob("*.py") for name in public_names(path)}
    assert len(names) > 100
    assert {name for name in names - checked if not name.startswith("_")} == set()
