"""When a group that makes no progress is left alone, warned about, or failed."""

import pytest

from rankwarden.core.health import hang_rules
from rankwarden.core.health.hang_rules import NodeSample, Response
from rankwarden.core.health.progress import ProgressClock
from rankwarden.core.records.evidence import Place, RankState, Tally
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.probe_messages import Counts
from rankwarden.core.records.stacks import Frame, Snapshot, Thread

LEAVER = RankState(unit=UnitId("r", 1), has_exited=True, tally=Tally(1, 7, left_after=7))
LEFT_EARLY = {"tallies": (Tally(1, 8),), "leavers": (LEAVER.tally,), "finished": (LEAVER,), "someone_is_done": True}


def rank(function=None):
    """It waits in the collective of that name, if one is given."""
    unit, stack = UnitId("r", 0), Thread("MainThread", (Frame("train.py", 1, function or "work"),))
    snapshot = Snapshot(unit=unit, rank=0, pid=1, is_program=True, threads=(stack,))
    return RankState(unit=unit, snapshots=(snapshot,), in_collective=function is not None, tally=Tally(1, 8))


def node(*ranks, **facts):
    usual = {"still_for": 1e9, "held_back": False, "all_exiting": False, "someone_is_done": False}
    return NodeSample(rank_states=ranks, **usual | {"tallies": (), "leavers": ()} | facts)


def check(*samples, at, timeout=None, was_debugging=False, moves_meanwhile=False):
    """The last step was at time 0, and a warning is due at 20."""
    clock = ProgressClock(0, timeout, least_warning=20)
    clock.on_counts(0, Counts(), Counts(steps=1))
    clock.reset(hang_rules.last_progress(samples, clock.since, at))
    if (suspicion := hang_rules.suspicion_of(clock, samples, at)) is None:
        return None
    if moves_meanwhile:
        clock.on_counts(at, Counts(steps=1), Counts(steps=2))
    return hang_rules.conclude(suspicion, clock, samples, at, was_debugging).response


def test_without_a_limit_it_only_warns_however_long_it_lasts():
    stuck = node(rank(), rank("all_reduce"))
    assert [check(stuck, at=at) for at in (19.9, 20, 1e6)] == [None, Response.WARN, Response.WARN]


def test_the_limit_fails_it_exactly_when_it_passes():
    assert [check(node(rank()), at=at, timeout=5) for at in (4.9, 5)] == [None, Response.FAIL_ON_TIMEOUT]


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [node(rank()), node(rank(), held_back=True)],
        [node(rank(), all_exiting=True)],
        [node(rank()), node(rank(), still_for=4)],
    ],
    ids=["a silent node", "unread output", "all are exiting", "progress elsewhere"],
)
def test_no_stacks_are_taken_of_a_group_with_a_reason(samples):
    assert check(*samples, at=100, timeout=5) is None


def test_a_debugger_holds_off_the_limit_for_one_more_check():
    assert check(node(rank(), debugging=True), at=100, timeout=5) is Response.NONE
    assert check(node(rank()), at=100, timeout=5, was_debugging=True) is Response.NONE


def test_a_rank_may_work_on_after_the_others_have_finished():
    assert check(node(rank(), someone_is_done=True), at=100, timeout=5) is Response.NONE


def test_a_native_wait_for_something_else_than_a_collective_is_such_work():
    uploading = RankState(unit=UnitId("r", 0), place=Place.WORK, unfinished=())
    assert check(node(uploading, someone_is_done=True), at=100, timeout=5) is Response.NONE


def test_progress_while_stacks_are_taken_cancels_a_warning_but_not_a_timeout():
    assert check(node(rank()), at=100, moves_meanwhile=True) is Response.NONE
    assert check(node(rank()), at=100, timeout=5, moves_meanwhile=True) is Response.FAIL_ON_TIMEOUT


def test_a_busy_start_up_outlasts_the_limit_but_a_busy_training_step_does_not():
    assert check(node(rank(), rank("barrier"), preparing=True), at=100, timeout=5) is Response.WARN
    assert check(node(rank(), rank("all_reduce"), preparing=True), at=100, timeout=5) is Response.FAIL_ON_TIMEOUT


def test_an_early_exit_fails_the_group_only_once_all_have_waited_for_it():
    waiting = node(rank("all_reduce"), **LEFT_EARLY)
    assert [check(waiting, at=at) for at in (4.9, 5)] == [None, Response.FAIL_ON_EARLY_EXIT]
    assert check(node(rank("all_reduce"), rank(), **LEFT_EARLY), at=5) is Response.NONE
    assert check(node(rank("all_reduce"), **LEFT_EARLY | {"tallies": (Tally(1, 7),)}), at=5) is None
