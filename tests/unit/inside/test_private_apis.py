"""Private APIs are named only in `inside/compat`."""

import ast
import re
from pathlib import Path

import pytest

from rankwarden import inside

INSIDE = Path(inside.__file__).parent
#: `os._exit` and C's `_exit` are documented, and the others are ours.
NOT_PRIVATE = {"_exit", "_rankwarden", "_rankwarden_probe"}
#: A name with one leading underscore, alone or as part of a dotted name or a path.
PRIVATE = re.compile(r"(?<![^./])_[A-Za-z]\w*")


def is_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    methods = [each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body]
    methods = {each.name for each in methods if isinstance(each, ast.FunctionDef)}
    attributes = {node.attr for node in nodes if is_on_self(node) and isinstance(node.ctx, ast.Store)}
    # A private method that its own file never calls overrides one of a base class.
    texts = list(methods - {node.attr for node in nodes if is_on_self(node)})
    for node in nodes:
        if isinstance(node, ast.Attribute) and not (is_on_self(node) and node.attr in attributes | methods):
            texts.append(node.attr)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            texts += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        elif isinstance(node, ast.keyword):
            texts.append(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value not in attributes:
            texts += [] if " " in node.value else [node.value]
    return {name for text in texts for name in PRIVATE.findall(text)} - NOT_PRIVATE


def test_no_private_api_is_used_outside_compat():
    paths = [path for path in INSIDE.rglob("*.py") if INSIDE / "compat" not in path.parents]
    assert len(paths) > 40
    assert {path.name: names for path in paths if (names := private_names(path.read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import _name",
        "import torch._name.more",
        "from _name import public",
        "from sys import _name",
        "sys._name()",
        "self.group._name",
        "getattr(module, '_name')",
        "sys.modules['torch._name']",
        "'/torch/_name/file.py' in path",
        "save(_name=True)",
        "class Ours(Theirs):\n def _name(self): pass",
        "class Ours(Theirs):\n def method(self): return self._name",
    ],
)
def test_the_scan_finds(source):
    assert private_names(source) == {"_name"}


def test_compat_imports_nothing_from_the_rest_of_inside():
    for path in (INSIDE / "compat").rglob("*.py"):
        depth = len(path.relative_to(INSIDE / "compat").parts)
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        assert all(node.level <= depth for node in imports), path
