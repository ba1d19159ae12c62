"""What reading a script tells the template."""

import textwrap

import pytest

from rankwarden.inside.warm.scan import Scan


def scan(folder, script, **modules):
    for name, code in {"main": script, **modules}.items():
        path = folder / f"{name.replace('__', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(code))
    found = Scan([str(folder)])
    found.run(str(folder / "main.py"), None)
    return found


@pytest.mark.parametrize(
    ("before", "written"),
    [
        ("os.environ['A'] = '1'", {"A"}),
        ("del os.environ['A']", {"A"}),
        ("environ.setdefault('A', '1'); os.putenv('B', '1')", {"A", "B"}),
        ("os.environ.update({'A': '1'}, B='2')", {"A", "B"}),
        ("os.environ.update(settings)", {"*"}),
        ("os.environ[name] = '1'", {"*"}),
        ("env = os.environ", {"*"}),
        ("load_dotenv()", {"*"}),
        ("os.sched_setaffinity(0, [1])", {"*"}),
        ("x = os.environ['A'], os.environ.get('B'), dict(os.environ), os.environ.copy()", set()),
        ("def unused(): os.environ['A'] = '1'", set()),
        ("def used(): os.environ['A'] = '1'\nused()", {"A"}),
        ("class Setup:\n  def __init__(self): os.environ['A'] = '1'\nSetup()", {"A"}),
    ],
)
def test_what_is_set_before_torch(tmp_path, before, written):
    found = scan(tmp_path, f"{before}\nimport torch\nos.environ['AFTER'] = '1'")
    assert set(found.writes_before["torch"]) == written
    assert "AFTER" in found.writes


def test_it_follows_the_users_imports_in_order(tmp_path):
    found = scan(
        tmp_path,
        "from app import setup\nimport late",
        app__setup="import os\nos.environ['A'] = '1'\nfrom . import model",
        app__model="from torch.optim import SGD",
        late="os.environ['B'] = '1'\ndef plot(): import scipy",
    )
    assert (set(found.writes_before["torch"]), set(found.writes)) == ({"A"}, {"A", "B"})
    assert {"torch", "scipy"} <= found.imports
    assert "scipy" not in found.writes_before


def test_a_file_that_cannot_be_read_might_do_anything(tmp_path):
    assert "*" in scan(tmp_path, "import broken\nimport torch", broken="def (").writes_before["torch"]
