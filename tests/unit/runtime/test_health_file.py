"""The file of samples stays small, and stays readable."""

import itertools
from types import SimpleNamespace

from rankwarden.core.health.thinning import most_lines
from rankwarden.core.records.health import NodeHealth, Sample
from rankwarden.report.health import health_json, read_health
from rankwarden.runs.folder import RunFolder
from rankwarden.runtime.health.health_file import HealthFile

AT_ONCE = SimpleNamespace(put=lambda write: write(b""))
MANY_RANKS = 10**6


def line(number, role="r", **figures):
    samples = {role: [Sample(0, **{"step": number, "memory": 100, "rate": number % 2} | figures)]}
    return NodeHealth(time=5.0 * number, seconds=5.0, attempt=number // 2, node=0, samples=samples)


def test_a_job_of_many_attempts_is_thinned_evenly_and_keeps_its_ends_and_its_peak(tmp_path):
    folder, most = RunFolder(tmp_path), most_lines(MANY_RANKS)
    file = HealthFile(folder, AT_ONCE)
    for number in range(3000):
        file.add(line(number, memory=900 if number == 777 else 100), MANY_RANKS)
        assert number % 37 or len(read_health(folder.health)) <= most
    (rank,) = health_json(read_health(folder.health))
    steps = [each["step"] for each in rank["samples"]]
    assert steps[0] == 0 and steps[-most // 4 :] == list(range(3000 - most // 4, 3000))
    assert max(after - before for before, after in itertools.pairwise(steps)) < 3000 / 12
    assert [each["memory"] for each in rank["samples"]].count(900) == 1
    assert 0.45 < rank["samples"][5]["rate"] < 0.55 and rank["samples"][5]["gpu"] is None
    assert list(tmp_path.iterdir()) == [folder.health]


def test_a_line_that_a_full_disk_has_torn_costs_no_other(tmp_path):
    folder = RunFolder(tmp_path)
    file = HealthFile(folder, AT_ONCE)
    folder.health.symlink_to("/dev/full")
    file.add(line(1), 1)
    folder.health.unlink()
    folder.health.write_bytes(b'[]\n\xff\n{"time": 5.0, "sec')
    file.add(line(2, role="caf\udce9"), 1)
    assert read_health(folder.health) == [line(2, role="caf\udce9")]


def test_a_stalled_disk_does_not_make_samples_pile_up(tmp_path):
    queued = []
    file = HealthFile(RunFolder(tmp_path), SimpleNamespace(put=queued.append))
    for number in range(100):
        file.add(line(number), 1)
    assert 0 < len(queued) < 20
