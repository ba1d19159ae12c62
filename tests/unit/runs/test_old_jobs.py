"""Looking at a job costs the same whatever its age. These tests count bytes and calls, not time."""

import fcntl
import json
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness import ROOT
from rankwarden.commands import viewing
from rankwarden.commands.logs import logs
from rankwarden.report import journal_search
from rankwarden.report.journal_reader import read_journal
from rankwarden.report.latest_state import latest_state
from rankwarden.report.record import JobRecord
from rankwarden.runs import pruning
from rankwarden.runs.known_jobs import find
from rankwarden.runs.logs import Query, read_logs

ENTRIES = [json.loads(line) for line in (ROOT / "tests/fixtures/v1/events.jsonl").read_text().splitlines()]
OLD = 1500


def journal_of(attempts, **header):
    """The lines of a real job that failed twice, with its second attempt repeated."""
    events = [entry["event"] for entry in ENTRIES]
    first, last = events.index("attempt_started", 2), len(events) - events[::-1].index("attempt_failed")
    repeated = [
        entry | {"attempt": attempt} if "attempt" in entry else entry
        for attempt in range(1, attempts)
        for entry in ENTRIES[first:last]
    ]
    return [json.dumps(entry) + "\n" for entry in (ENTRIES[0] | header, *ENTRIES[1:first], *repeated, *ENTRIES[last:])]


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "rankwarden/jobs").mkdir(parents=True)
    return tmp_path / "rankwarden/jobs"


def add_job(folder, attempts, with_logs=()):
    folder.mkdir(parents=True)
    (folder / "events.jsonl").write_text("".join(journal_of(attempts, id=folder.name, name=folder.name[:-2])))
    for attempt in with_logs:
        (place := folder / f"logs/trainer/attempt_{attempt}/0").mkdir(parents=True)
        (place / "stdout.log").write_text(f"attempt {attempt}\n")
    return folder


def bytes_read_by(work):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    work()  # The first call imports modules.
    before = so_far()
    work()
    return so_far() - before


def output_of(command, *words):
    return CliRunner().invoke(command, words, catch_exceptions=False).stdout


@pytest.mark.parametrize("is_torn", [False, True])
def test_the_two_ends_of_a_journal_give_the_same_status_as_all_of_it(tmp_path, monkeypatch, is_torn):
    monkeypatch.setattr(journal_search, "BLOCK", 300)
    path, lines = tmp_path / "events.jsonl", journal_of(5)
    for count in range(len(lines) + 1):
        path.write_text("".join(lines[:count]) + '{"event": "attempt_started", "att' * is_torn)
        whole = JobRecord.of(read_journal(path)).status()
        assert latest_state(path).status() == whole, count
        brief = latest_state(path, in_detail=False).status()
        keys = ("id", "state", "attempts", "started", "finished", "last_failure", "last_failure_time")
        assert all(brief[key] == whole[key] for key in keys), count


@pytest.mark.parametrize(
    ("command", "words"), [(viewing.ls, []), (viewing.ls, ["--json"]), (viewing.status, []), (logs, [])]
)
def test_a_command_reads_little_of_a_long_journal(jobs, command, words):
    journal = add_job(jobs / "old-1", OLD, with_logs=[0, OLD - 1]) / "events.jsonl"
    assert bytes_read_by(lambda: output_of(command, *words)) < journal.stat().st_size / 8
    assert str(OLD - (command is logs)) in output_of(command, *words)


def test_logs_finds_every_attempt_that_was_kept(jobs):
    kept = [0, 1, 77, 79, *range(290, 300)]
    add_job(jobs / "old-1", 300, with_logs=kept)
    assert output_of(logs, "--rank=0") == "".join(f"attempt {each}\n" for each in kept)
    assert output_of(logs, "--rank=0", "--attempt=77") == "attempt 77\n"


def calls_while_following(folder, monkeypatch, seconds=2):
    """How many built-in functions `logs -f` calls in that time, once it has caught up with a quiet job."""
    calls, slept = [], []

    def sleep(length):
        slept.append(length)
        sys.setprofile(lambda frame, event, function: calls.append(event) if event == "c_call" else None)
        if sum(slept) >= seconds:
            raise TimeoutError

    with open(folder / ".rankwarden.lock", "w") as lock, monkeypatch.context() as patch, pytest.raises(TimeoutError):
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setattr(time, "sleep", sleep)
        try:
            list(read_logs(find(str(folder)), Query(follow=True)))
        finally:
            sys.setprofile(None)
    return len(calls)


def test_following_an_old_job_costs_what_following_a_young_one_does(jobs, monkeypatch):
    young, old = (add_job(jobs / f"job{age}-1", age, with_logs=range(age)[-100:]) for age in (2, 300))
    assert calls_while_following(old, monkeypatch) < 1.5 * calls_while_following(young, monkeypatch)


def test_a_job_is_found_by_name_without_opening_the_others(jobs):
    add_job(jobs / "mine-1", 2)
    alone = bytes_read_by(lambda: find("mine"))
    for number in range(50):
        add_job(jobs / f"other{number}-1", 2)
    assert bytes_read_by(lambda: find("mine")) < alone + 50_000


def reuse_one_folder(jobs, runs):
    folder = jobs.parent / "reused"
    for number in range(1, runs + 1):
        place = folder / f"previous/{number}" if number < runs else folder
        place.mkdir(parents=True, exist_ok=True)
        (place / "events.jsonl").write_text(journal_of(1, id=f"job-{number}")[0])
        (jobs / f"job-{number}").symlink_to(folder)


def test_runs_in_one_folder_are_each_read_once(jobs):
    reuse_one_folder(jobs, 60)
    assert len(json.loads(output_of(viewing.ls, "--all", "--json"))) == 60
    assert bytes_read_by(lambda: output_of(viewing.ls)) < 60 * 5 * len(journal_of(1)[0]) + 50_000


def test_links_to_a_folder_that_never_holds_a_result_are_pruned(jobs):
    reuse_one_folder(jobs, pruning.KEPT_RUNS + 20)
    pruning.prune(jobs)
    assert len(list(jobs.iterdir())) == pruning.KEPT_RUNS + 1
    assert (jobs / f"job-{pruning.KEPT_RUNS + 20}").exists()
