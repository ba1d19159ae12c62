"""Files written for version 1 can still be read. The files in `fixtures/v1` are never edited."""

import json
from pathlib import Path

from rankwarden.plan.jobfile import plan_file
from rankwarden.report.journal_reader import read_journal
from rankwarden.report.record import JobRecord
from rankwarden.report.summary import summary
from rankwarden.report.timeline import Timeline

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


def includes(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(includes, new, old))
    return new == old


def test_the_job_file():
    plan = plan_file(str(V1 / "job.toml"), {}, count_devices=None)
    assert [(role.name, role.count) for (role,) in plan.stages] == [
        ("collector", 1),
        ("server", 1),
        ("loader", 2),
        ("trainer", 2),
    ]
    assert (plan.settings.grace, plan.settings.preflight.shm, plan.port_names) == (2, 2**20, ["log"])


def test_the_journal_folds_to_the_result_that_was_written_beside_it():
    record = JobRecord.of(read_journal(V1 / "events.jsonl"))
    assert includes(record.result(), json.loads((V1 / "result.json").read_text()))
    assert "bad batch in training" in summary(record)
    assert len(Timeline([read_journal(V1 / "events.jsonl")]).lives) == 11
