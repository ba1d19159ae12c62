"""States, open warnings and the layout of `ls`, from journals that are made up."""

import json
import subprocess
import time

import pytest
from rich.cells import cell_len

from rankwarden.core.records import journal as j
from rankwarden.core.records.journal_format import event_of, fields_of
from rankwarden.core.records.outcome import Cause, Culprit, Verdict
from rankwarden.report import job_table
from rankwarden.report.latest_state import latest_state
from rankwarden.report.notices import Notices
from rankwarden.report.record import JobRecord
from rankwarden.report.status import status_view
from rankwarden.report.wording import command_line

ROLES = [
    {"name": "tracker", "kind": "sink", "count": 1, "command": ("aim",)},
    {"name": "trainer", "kind": "rank", "count": 2, "command": ("/env/bin/python", "train.py", "a b", "$$5")},
]
SINK, RANK0, RANK1 = (
    {"role": role, "rank": rank, "index": rank, "pid": 7 + rank}
    for role, rank in (("tracker", 0), ("trainer", 0), ("trainer", 1))
)
VERDICT = Verdict(Culprit(role="trainer", rank=1, cause=Cause.EXCEPTION, message="ValueError: " + "bad batch " * 30))
STILL = j.GroupStill(RANK1, 30, 0.1, "it is in a sleep", [], end_is_recorded=True)


def header(name="train", host="here"):
    return j.JobStarted(
        id=f"{name}-a1b2c3", name=name, host=host, run_dir="/run", supervisor_pid=5, max_restarts=3, roles=ROLES
    )


def attempt(number, job=None):
    started = j.AttemptStarted(number, {}, job.warnings.lasting() if job else [])
    return [started, *(j.ProcessStarted(each, "rank", number, "cold") for each in (RANK0, RANK1)), j.GroupReady(number)]


def folded(*records, **about):
    job = JobRecord()
    for record in (header(**about), *attempt(0), *records):
        record.time = time.time()
        job.apply(record)
    return job


def open_kinds(job):
    return [each["kind"] for each in job.status()["warnings"]]


@pytest.mark.parametrize(
    ("records", "state"),
    [
        ([STILL], "stalled"),
        ([STILL, j.GroupMoved(31)], "running"),
        ([STILL, j.StopRequested(15, True, False)], "stopping"),
        ([STILL, j.RestartRequested(), *attempt(1)], "running"),
        ([STILL, j.FailureNoticed(RANK1, 0, True), j.StageStopping([], 30)], "restarting"),
        ([j.FailureNoticed(RANK1, 0, False)], "stopping"),
        ([j.FailureNoticed(RANK1, 0, True), j.AttemptFailed(0, VERDICT, "it cannot start")], "stopping"),
        ([STILL, j.JobFinished("completed", 0, None)], "completed"),
    ],
)
def test_the_state(records, state):
    status = folded(*records).status()
    assert (status["state"], bool(status["stalled_since"]), bool(status["warnings"])) == (
        state,
        *[state == "stalled"] * 2,
    )


def test_a_stall_in_the_journal_of_a_release_that_recorded_no_end_of_it_is_not_shown():
    status = folded(j.GroupStill(RANK1, 30, 0.1, None, [])).status()
    assert (status["state"], status["warnings"]) == ("running", [])


@pytest.mark.parametrize(("records", "seconds", "count"), [([], 5, 0), ([], 7200, 1), ([STILL], 7200, 0)])
def test_a_long_pause_with_no_warning_is_mentioned(records, seconds, count):
    status = folded(*records).status() | {"last_progress": time.time() - seconds}
    for text in (job_table.for_a_pipe([status])[1], status_view(status).renderables):
        assert str(text).count("last progress seen: 2 h") == str(text).count("last progress") == count


def test_a_warning_about_a_process_is_closed_only_by_that_process():
    job = folded(j.ProcessSlowToExit(RANK0, (), 30), j.ProcessExited(RANK1, 0, None))
    assert [each["message"] for each in job.status()["warnings"]] == ["trainer rank 0 is slow to exit"]
    job.apply(j.ProcessExited(RANK0, 0, None))
    assert open_kinds(job) == []


def test_a_straggler_is_a_warning_and_a_notice_until_it_has_caught_up():
    job = folded()
    notices, told = Notices(job), []
    slow = [j.Straggler("trainer", rank, 0, "a1", f"rank {rank} is slow", 0.5) for rank in (0, 1)]
    for record in (*slow, j.StragglerRecovered("trainer", 0, 0, "a1", "rank 0 has caught up")):
        job.apply(record)
        told += notices.of(record, 7)
    assert [each["message"] for each in job.status()["warnings"]] == ["rank 1 is slow"]
    assert [(each["event"], each["rank"]) for each in told] == [("straggler", 0), ("straggler", 1), ("recovered", 0)]
    assert (told[-1]["after"], told[-1]["message"]) == ("straggler", "train: rank 0 has caught up")


def test_a_warning_that_is_repeated_keeps_its_first_time():
    job = folded()
    for moment in (100.0, 200.0):
        job.apply(j.OnEventFailed("started", f"at {moment}", False, time=moment))
    assert [(each["since"], each["message"][-5:]) for each in job.status()["warnings"]] == [(100, "200.0")]


def test_a_failure_that_was_no_attempts_is_the_last_failure():
    lost = Verdict(Culprit(cause=Cause.UNKNOWN, message="the store is lost"))
    job = folded(j.AttemptFailed(0, VERDICT, None), j.JobFinished("failed", 1, lost))
    assert job.status()["last_failure"] == "the store is lost"


@pytest.mark.parametrize(
    ("before", "refusal", "will_restart"),
    [([], None, True), ([], "no restart is left", False), ([j.StopRequested(15, True, False)], None, False)],
)
def test_a_hang_is_told_as_a_failure_alone_with_whether_a_restart_follows(before, refusal, will_restart):
    notices = Notices(folded(*before))
    records = j.GroupHung(RANK1, 30, 0.1, None, []), j.AttemptFailed(0, VERDICT, refusal)
    told = [each for record in records for each in notices.of(record, None)]
    assert [(each["event"], each.get("will_restart")) for each in told] == [("failed", will_restart)]


def test_a_node_that_joins_tells_of_no_failure_before_its_time_and_of_each_attempt_once():
    notices = Notices(folded())
    records = j.NodesAgreed("job", 3, 0, ["a"]), j.AttemptFailed(2, VERDICT, None), *attempt(3), *attempt(3)
    assert [each["event"] for record in records for each in notices.of(record, None)] == ["restarted"]


def test_warnings_that_outlast_a_restart_are_found_in_the_last_attempt_alone(tmp_path):
    records = [header(), *attempt(0), j.ProcessGivenUp(SINK, "ignore"), j.ProcessGivenUp(RANK0, "ignore")]
    records += [j.LogsUnwritable("full"), j.StoreLost()]
    for number in range(1, 20):
        records += attempt(number, JobRecord.of(records))
    records += [j.GroupStill(None, 30, 0, None, [], True, time=100.0), *[j.SignalForwarded(10, 2)] * 50]
    lines = (json.dumps({"event": event_of(type(each)), **fields_of(each), "time": each.time}) for each in records)
    (tmp_path / "events.jsonl").write_text("\n".join(lines) + "\n")
    job = latest_state(tmp_path / "events.jsonl")
    assert open_kinds(job) == ["process_given_up", "logs_unwritable", "group_still"]
    assert job.status()["stalled_since"] == 70


def test_a_command_line_is_read_back_by_bash_as_it_was():
    words = ["a b", "it's", "", "$(touch x)", "two\nlines\\'", "\x1b[2Jf", "\u202e", "\udcff", "é", "[red]"]
    line = command_line(words)
    assert line.isprintable()
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert printed.decode(errors="surrogateescape").split("\0")[:-1] == words


def some_jobs():
    failure = j.AttemptFailed(0, VERDICT, None)
    return [
        folded(failure, *attempt(1), STILL, name="x" * 40, host="gpu-node-0017.cluster.example").status(),
        folded(failure, j.JobFinished("failed", 1, VERDICT, step=12000), name="\u6a21\u578b" * 5).status(),
    ]


@pytest.mark.parametrize("width", [70, 80, 120, 200])
def test_ls_fits_a_terminal_and_keeps_each_id_whole(width):
    lines = [each.plain for each in job_table.for_a_terminal(some_jobs(), width, "here")]
    assert max(map(cell_len, lines)) <= width
    for wanted in ("x" * 40 + "-a1b2c3", "stalled for 30 s", "last failure, ", "python train.py 'a b' '$5'", "12000"):
        assert any(wanted in line for line in lines), (wanted, lines)


def test_ls_gives_a_pipe_one_line_for_each_job():
    _, stalled, failed = (each.plain for each in job_table.for_a_pipe(some_jobs()))
    assert (stalled.split()[2:4], failed.split()[2:4]) == (["stalled", "2"], ["failed", "1"])
    assert "trainer rank 1 stands out" in stalled and "ValueError: bad batch" in stalled
