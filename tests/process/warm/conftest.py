import pytest


@pytest.fixture
def library(lab):
    """Installs a made-up library, which needs no torch."""
    lab.env["PYTHONPATH"] = str(lab / "site-packages")
    return lambda code, name="library": lab.file(f"site-packages/{name}/__init__.py", code)
