import pytest


@pytest.fixture(autouse=True)
def keep_bytecode(lab):
    """The environments are installed without bytecode, and compiling a framework at each import takes many seconds."""
    lab.env.pop("PYTHONDONTWRITEBYTECODE", None)
