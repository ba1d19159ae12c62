import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness import Lab
from rankwarden.core.records.journal import InternalError
from rankwarden.core.records.journal_format import Record
from rankwarden.report.journal_reader import JournalReader, parse
from rankwarden.system import linux

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("sweep_after_first"):
            if (test := (item.function, item.callspec.params.get("each_backend"))) in seen:
                item.add_marker("sweep")
            seen.add(test)


@pytest.fixture
def lab():
    """A folder to run jobs in. The test fails if any process outlives it, or rankwarden hit a bug of its own."""
    assert linux.become_subreaper()
    # Not tmp_path: some tests run jobs as another user, who cannot enter that.
    folder = Path(tempfile.mkdtemp(prefix="rankwarden-test-")).resolve()
    folder.chmod(0o777)
    lab = Lab(folder)
    yield lab
    journals = [JournalReader(path) for path in folder.glob("**/events.jsonl") if path.is_file()]
    # A bare Record is a line that does not fit the class of its event.
    bugs = [
        each for journal in journals for each in journal.read_json() if type(parse(each)) in (InternalError, Record)
    ]
    left = lab.close()
    assert not bugs
    assert not left


@pytest.fixture(params=["gloo", "stand-in", pytest.param("cold gloo", marks=pytest.mark.sweep)])
def each_backend(lab, request):
    """Runs a test's `torch_script` on gloo, and on the stand-in for NCCL."""
    lab.backend = request.param.removeprefix("cold ")
    lab.imports_torch_first = lab.backend == request.param
    return lab.backend


@pytest.fixture
def stand_in(lab):
    lab.backend, lab.imports_torch_first = "stand-in", True


@pytest.fixture
def warm(lab):
    lab.imports_torch_first = True
