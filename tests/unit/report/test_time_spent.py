"""The split of a job's time, and the steps that it lost."""

import itertools

import pytest

from made_up_job import MadeUpJob
from rankwarden.core.records import journal as j
from rankwarden.core.records.state_journal import StateResumed


def still(seconds, kind=j.GroupStill):
    return kind(None, seconds, 1, None, [])


def time_of(report):
    periods = report["periods"]
    assert (periods[0]["start"], periods[-1]["end"]) == (0, report["duration"])
    assert all(before["end"] == after["start"] for before, after in itertools.pairwise(periods))
    return {part: round(seconds, 3) for part, seconds in report["time"].items() if seconds}


def test_lost_steps_are_done_again_at_the_next_attempts_pace():
    report = MadeUpJob().attempt(0, 103, (0, 100), culprit=1).attempt(110, 312, (80, 180)).finish(315).report()
    assert [each["steps_lost"] for each in report["attempts"]] == [None, 20] and report["steps_lost"] == 20
    assert time_of(report) == {"starting": 2, "training": 260, "restarting": 10, "repeated": 40, "stopping": 3}
    assert report["training"] == 300


def test_an_attempt_that_fails_before_it_has_caught_up_gains_nothing():
    job = MadeUpJob().attempt(0, 103, (0, 100), culprit=1).attempt(103, 116, (50, 60), culprit=1)
    report = job.attempt(116, 117, None, culprit=0).attempt(117, 219, (50, 150)).finish(219).report()
    assert [each["steps_lost"] for each in report["attempts"]] == [None, 50, None, 10]
    assert (time_of(report)["repeated"], time_of(report)["training"]) == (60, 150)


def test_steps_that_were_only_counted_are_not_called_lost():
    report = MadeUpJob().attempt(0, 50, (None, 40), culprit=1).attempt(50, 100, (None, 40)).finish(100).report()
    assert report["steps_lost"] is None and "repeated" not in time_of(report)


def test_what_kept_state_says_was_lost_counts_once():
    job = MadeUpJob().attempt(0, 50, (0, 44), culprit=1).attempt(50, 100, (40, 90))
    assert job.add(51, StateResumed(40, 3, "memory")).finish(100).report()["steps_lost"] == 3


def test_a_stall_that_two_nodes_tell_of_counts_once():
    job = MadeUpJob().attempt(0, 102, (0, 10)).finish(102).sample([5])
    job.add(40, still(30)).add(41, still(31)).add(60, j.GroupMoved(50)).add(61, j.GroupMoved(51))
    assert time_of(job.report()) == {"starting": 2, "training": 49, "stalled": 51}


def test_a_hang_is_a_stall_and_not_a_slow_restart():
    job = MadeUpJob().attempt(0, 101, (0, 10), culprit=0).attempt(101, 113, (10, 20)).finish(113).sample([5])
    job.add(50, still(30)).add(100, still(80, j.GroupHung))
    assert time_of(job.report()) == {"starting": 2, "training": 28, "stalled": 80, "restarting": 3}


@pytest.mark.parametrize(("samples", "stalled"), [([5], 90), ([], 30)])
def test_a_stall_with_no_recorded_end_lasts_unless_an_earlier_release_ran_the_job(samples, stalled):
    job = MadeUpJob().attempt(0, 100, (0, 10)).add(40, still(30)).finish(100).sample(samples)
    assert time_of(job.report())["stalled"] == stalled


def test_a_running_job_goes_on_training_after_one_process_has_exited():
    job = MadeUpJob().attempt(0).add(10, j.ProcessExited({"role": "default", "rank": 1, "index": 1, "pid": 101}, 0, 3))
    assert time_of(job.report(now=100)) == {"starting": 2, "training": 98}


def test_a_job_that_crashed_lasted_until_its_last_sample():
    assert time_of(MadeUpJob().attempt(0).sample([10, 1000]).report()) == {"starting": 2, "training": 998}


def test_a_job_that_waits_to_restart_is_not_stopping():
    job = MadeUpJob().attempt(0, 13, culprit=0).add(13, j.RestartPlanned(60, 1))
    assert time_of(job.report(now=50)) == {"starting": 2, "training": 10, "restarting": 38}


def test_no_loss_is_guessed_across_an_attempt_whose_steps_were_only_counted():
    job = MadeUpJob().attempt(0, 10, (0, 50)).attempt(10, 20, (None, 5)).attempt(20, 30, (40, 60))
    assert job.finish(30).report()["steps_lost"] is None
