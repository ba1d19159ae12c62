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


@pytest.mark.parametrize("script", ["interpreter_checks.py", "state_checks.py", "library_checks.py"])
def test_the_checks_pass(script):
    """`system/test_installs.py` runs the first two on other Pythons."""
    done = subprocess.run([sys.executable, CHECKS / script, INSIDE], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("passed"), done.stdout + done.stderr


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
