"""Modules and functions that are named in strings exist. No linter sees these, and the probe ignores its errors."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rankwarden
from rankwarden.inside import channel, probe
from rankwarden.inside.warm import entropy, quick_exit

PACKAGE = Path(rankwarden.__file__).parent
INSIDE = PACKAGE / "inside"


def resolve(name):
    return pkgutil.resolve_name(f"rankwarden.inside.{name}")


def test_the_probes_lazy_functions():
    calls = (node for node in ast.walk(ast.parse(Path(probe.__file__).read_text())) if isinstance(node, ast.Call))
    lazy = [[each.value for each in call.args] for call in calls if ast.unparse(call.func) == probe._lazy.__name__]
    assert len(lazy) >= 7
    for module, function in lazy:
        assert callable(resolve(f"{module}:{function}"))


def test_modules_named_anywhere_in_the_source():
    sources = "\n".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    names = set(re.findall(r"(?:_rankwarden_probe|\}\.inside)\.([\w.]+)", sources))
    # This one is made at exit.
    names.remove(quick_exit._LAST_MODULE.partition(".")[2])
    assert len(names) >= 4
    for name in names:
        resolve(f"{name}:")


def test_the_functions_that_sitecustomize_calls():
    source = (INSIDE / "boot/sitecustomize.py").read_text()
    ((loader, template, serve),) = re.findall(r'package\.([\w.]+)\("_rankwarden_probe\.([\w.]+)"\)\.(\w+)', source)
    (start,) = re.findall(r'__import__\("_rankwarden_probe\.probe"\)\.([\w.]+)', source)
    assert all(callable(resolve(name)) for name in (loader, f"{template}:{serve}", start))


def test_the_command_of_a_pool_worker():
    statement, call = ast.parse(channel.WORKER_COMMAND.format(3)).body
    (name,) = (alias.name for alias in statement.names)
    assert call.value.func.id == name
    assert callable(resolve(f"{statement.module.partition('.')[2]}:{name}"))


def test_the_modules_that_a_rank_seeds_again():
    folders = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
    for name in entropy.REDO_IN_RANK:
        path = name.replace(".", "/")
        assert any(any(folder.glob(each)) for folder in folders for each in (f"{path}.*", f"{path}/__init__.py")), name


AT_START = {"__future__", "_json", "_socket", "atexit", "errno", "faulthandler", "fcntl", "gc", "select"}


@pytest.mark.parametrize(("module", "more"), [("probe", set()), ("warm.watch", {"types"})])
def test_the_probe_leaves_few_modules_in_the_scripts_process(module, more):
    """Each one costs every process time, and would shadow a module of the script's with the same name."""
    code = f"""
import os, sys
before = set(sys.modules)
sys.modules["_rankwarden_probe"] = type(sys)("_rankwarden_probe")
sys.modules["_rankwarden_probe"].__path__ = [{os.fspath(INSIDE)!r}]
import _rankwarden_probe.{module}
print(*(name for name in sys.modules.keys() - before if not name.startswith("_rankwarden_probe")))
"""
    assert set(subprocess.check_output([sys.executable, "-S", "-c", code], text=True).split()) <= AT_START | more
