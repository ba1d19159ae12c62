import os
import tempfile

import pytest


@pytest.fixture
def here(lab, monkeypatch):
    """The lab, for jobs that the test's own process launches. No pickle may be left in its temporary folder."""
    (lab / "tmp").mkdir()
    lab.env["TMPDIR"] = str(lab / "tmp")
    for name in os.environ.keys() - lab.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())
    monkeypatch.chdir(lab.folder)
    yield lab
    assert not list(lab.folder.glob("tmp/rankwarden-call-*"))
