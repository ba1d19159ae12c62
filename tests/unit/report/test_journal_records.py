"""Typed records give the JSON that was released, and what cannot be read hides nothing else."""

import json
from pathlib import Path

import pytest

from rankwarden.core.records import journal as j
from rankwarden.core.records import state_journal
from rankwarden.core.records.journal_format import Record, event_of, fields_of
from rankwarden.core.records.outcome import Cause, Culprit, Verdict
from rankwarden.report.journal_reader import RECORD_TYPES, parse
from rankwarden.report.record import JobRecord

RELEASED = (Path(__file__).parents[2] / "fixtures" / "v1" / "events.jsonl").read_text().splitlines()
FINISHED = next(entry for entry in map(json.loads, RELEASED) if entry["event"] == "job_finished")


def test_each_released_line_is_read_and_written_back_the_same():
    for line in RELEASED:
        record = parse(json.loads(line))
        entry = {"event": event_of(type(record)), **fields_of(record), "level": record.level, "time": record.time}
        entry.get("verdict", {}).pop("warm_start_differed", None)
        entry.pop("fatal_status", None)
        assert json.dumps(entry) == line


def test_no_two_records_share_an_event_name():
    assert len(RECORD_TYPES) == sum(Path(each.__file__).read_text().count("\nclass ") for each in (j, state_journal))


def test_keys_that_do_not_apply_are_left_out():
    assert fields_of(j.FailureNoticed(None, attempt=2)) == {"attempt": 2}
    assert list(fields_of(j.AttemptFailed(0, Verdict(Culprit(cause=Cause.PREFLIGHT, message=""))))) == [
        "attempt",
        "verdict",
    ]


@pytest.mark.parametrize("entry", [{"event": "from_a_later_release"}, {"event": "process_exited", "status": "x"}])
def test_a_line_that_cannot_be_read_keeps_only_its_time(entry):
    assert parse(entry | {"time": 5.0}) == Record(time=5.0)


def test_a_cause_from_a_later_release_does_not_hide_how_the_job_ended():
    verdict = FINISHED["verdict"] | {"culprit": FINISHED["verdict"]["culprit"] | {"cause": "meteor"}}
    result = JobRecord.of([parse(FINISHED | {"verdict": verdict, "new_key": 1})]).result()
    assert (result["outcome"], result["exit_code"], result["culprit"]["rank"]) == ("failed", 3, 1)


def test_an_outcome_from_a_later_release_is_shown_as_it_is():
    assert JobRecord.of([parse(FINISHED | {"outcome": "requeued"})]).status(running=False)["state"] == "requeued"


def test_a_key_that_is_not_text_costs_at_most_its_own_line():
    assert parse({"event": "note", "text": "x", "k\udcff": 1, "time": 5.0}).time == 5.0


@pytest.mark.parametrize("key", ["version", "guardian_pid", "containment", "cgroup", "cluster"])
def test_a_job_is_still_listed_without_a_key_that_nothing_reads(key):
    started = json.loads(RELEASED[0])
    del started[key]
    assert JobRecord.of([parse(started)]).id == started["id"]
