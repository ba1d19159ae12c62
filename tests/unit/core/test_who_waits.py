"""Who holds a group up, and who can never return, from counts alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rankwarden.core.diagnosis.doomed import doomed_ranks
from rankwarden.core.diagnosis.holdout import find_holdout
from rankwarden.core.diagnosis.leavers import FinalCount, left_early
from rankwarden.core.diagnosis.wait_wording import describe_waits
from rankwarden.core.health.survivors import DESTROY_TIMEOUT, SurvivorRule
from rankwarden.core.records.collectives import GroupCount, Tally, Unfinished
from rankwarden.core.records.evidence import Place, RankState
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.outcome import Leaver


def run_until_still(size, program, stops):
    """Each rank does, in order, the collectives of `program` that include it. `stops` has where some of them stop.

    Returns the ranks' states once none can go on.
    """
    groups = list(dict.fromkeys([frozenset(range(size)), *program]))
    own = [[index for index, members in enumerate(program) if rank in members] for rank in range(size)]
    begun, waiting = [dict.fromkeys(groups, 0) for _ in range(size)], {}
    for index, members in enumerate(program):
        arrived = [rank for rank in members if rank not in waiting and index < stops.get(rank, len(program))]
        for rank in arrived:
            begun[rank][members] += 1
            if len(arrived) < len(members):
                waiting[rank] = members

    def state(rank):
        counts = tuple(
            GroupCount(str(name), tuple((each, each + 1, 1) for each in sorted(members)), begun[rank][members])
            for name, members in enumerate(groups)
            if rank in members
        )
        pending = [waiting[rank]] if rank in waiting else []
        return RankState(
            unit=UnitId("r", rank),
            rank=rank,
            place=Place.DEVICE,
            native_for=1,
            collectives=len(own[rank]),
            tally=Tally(1, counts[0].begun, rank=rank, groups=counts),
            unfinished=tuple(
                Unfinished(group=str(groups.index(each)), number=begun[rank][each], name="all_reduce", backend="nccl")
                for each in pending
            ),
        )

    return list(map(state, range(size)))


@st.composite
def stalled_jobs(draw):
    size = draw(st.integers(2, 8))
    program = draw(st.lists(st.frozensets(st.integers(0, size - 1), min_size=2), max_size=12))
    culprit, at = draw(st.integers(0, size - 1)), draw(st.integers(0, len(program)))
    return run_until_still(size, [*program, frozenset(range(size))], {culprit: at}), culprit


def numbers(ranks):
    return sorted(each.rank for each in ranks)


def dead(rank):
    return RankState(unit=rank.unit, rank=rank.rank, tally=rank.tally, has_exited=True)


def with_one_changed(ranks, number, change):
    return [change(each) if each.rank == number else each for each in ranks]


@given(stalled_jobs(), st.booleans(), st.randoms())
def test_the_rank_that_waits_for_nobody_is_named_whatever_the_groups(job, has_recorder, random):
    ranks, culprit = job
    random.shuffle(ranks)
    finding = find_holdout(ranks if has_recorder else [replace(each, unfinished=None) for each in ranks])
    assert finding.rank.rank == culprit if has_recorder else finding is None or finding.rank.rank == culprit


@given(stalled_jobs())
def test_no_rank_is_doomed_while_the_one_that_they_wait_for_lives(job):
    assert doomed_ranks(job[0], is_stopping=True) == []


@given(stalled_jobs())
def test_every_rank_is_doomed_once_it_is_dead(job):
    ranks, culprit = job
    doomed = doomed_ranks(with_one_changed(ranks, culprit, dead), is_stopping=True)
    assert numbers(doomed) == [each for each in range(len(ranks)) if each != culprit]


def waiting_for_a_dead_rank(**facts):
    waiter, gone = run_until_still(2, [frozenset({0, 1})] * 3, {1: 2})
    return [replace(waiter, **facts), dead(gone)]


@pytest.mark.parametrize(
    "doubt",
    [
        {"may_be_saving": True},
        {"native_for": 0.1},
        {"place": Place.UNCLEAR},
        {"place": Place.ELSEWHERE},
        {"unfinished": ()},
        {"unfinished": None},
    ],
    ids=str,
)
def test_any_doubt_keeps_the_grace(doubt):
    assert numbers(doomed_ranks(waiting_for_a_dead_rank(), is_stopping=True)) == [0]
    assert doomed_ranks(waiting_for_a_dead_rank(**doubt), is_stopping=True) == []


def test_a_group_without_the_dead_rank_is_not_doomed():
    ranks = run_until_still(3, [frozenset({0, 1})], {1: 0})
    assert doomed_ranks(with_one_changed(ranks, 2, dead), is_stopping=True) == []


def test_a_member_that_we_do_not_know_dooms_the_rest_only_if_its_node_is_lost():
    waiter, _ = waiting_for_a_dead_rank()
    assert [numbers(doomed_ranks([waiter], True, node_lost)) for node_lost in (False, True)] == [[], [0]]


@pytest.mark.parametrize(
    ("backend", "place", "doomed"),
    [("gloo", Place.ELSEWHERE, []), ("gloo", Place.LEAVING, [0]), ("nccl", Place.ELSEWHERE, [0])],
)
def test_on_gloo_the_exit_of_a_rank_that_has_left_the_group_will_wake_the_rest(backend, place, doomed):
    waiter, leaver = run_until_still(2, [frozenset({0, 1})] * 3, {1: 2})
    waiter = replace(waiter, unfinished=(replace(waiter.unfinished[0], backend=backend),))
    leaver = replace(leaver, place=place, tally=replace(leaver.tally, left_after=2))
    assert numbers(doomed_ranks([waiter, leaver], is_stopping=True)) == doomed
    assert numbers(doomed_ranks([waiter, leaver], is_stopping=False)) == doomed


def releases(*samples):
    rule = SurvivorRule()
    return [rule.to_release(ranks, now, has_failed=True, node_lost=False) for now, ranks in samples]


def test_a_release_takes_two_samples_with_the_same_counts():
    ranks = waiting_for_a_dead_rank()
    later = with_one_changed(run_until_still(2, [frozenset({0, 1})] * 4, {1: 3}), 1, dead)
    assert releases((0, ranks), (1, later), (2, later)) == [[], [], [UnitId("r", 0)]]


def test_a_rank_may_stay_in_destroying_its_group_for_a_while():
    ranks = waiting_for_a_dead_rank(place=Place.LEAVING, unfinished=())
    assert releases((0, ranks), (DESTROY_TIMEOUT - 0.1, ranks), (DESTROY_TIMEOUT, ranks)) == [[], [], [UnitId("r", 0)]]


def in_a_barrier(rank):
    return replace(rank, unfinished=(replace(rank.unfinished[0], name="barrier"),))


def all_in_one_collective(size):
    pending = (Unfinished(group="0", number=1, name="all_reduce", backend="nccl"),)
    return [replace(each, unfinished=pending) for each in run_until_still(size, [frozenset(range(size))], {})]


def test_one_rank_in_another_collective_is_named_only_against_a_majority():
    assert find_holdout(with_one_changed(all_in_one_collective(3), 1, in_a_barrier)).rank.rank == 1
    pair = with_one_changed(all_in_one_collective(2), 1, in_a_barrier)
    assert find_holdout(pair) is None
    assert describe_waits(pair) == (
        "the ranks are in different collectives: rank 0 is in all_reduce (collective 1 of the default group); "
        "rank 1 is in barrier (collective 1 of the default group)"
    )


def test_when_all_wait_in_the_same_collective_nobody_is_named():
    assert find_holdout(ranks := all_in_one_collective(4)) is None
    assert "a device or the network may be at fault: ranks 0-3 are in all_reduce" in describe_waits(ranks)


def test_a_rank_outside_the_group_that_is_stuck_is_not_named():
    """Ranks 0 and 1 have both begun their collective. Rank 2 evaluates, and has nothing to do."""
    pending = (Unfinished(group="1", number=1, name="all_reduce", backend="nccl"),)
    *pair, idle = run_until_still(3, [frozenset({0, 1})], {})
    assert find_holdout([*(replace(each, unfinished=pending) for each in pair), idle]) is None


def test_a_rank_in_a_native_wait_with_nothing_unfinished_is_named():
    ranks = run_until_still(3, [frozenset({0, 1, 2})], {1: 0})
    assert find_holdout(with_one_changed(ranks, 1, lambda each: replace(each, place=Place.WORK))).rank.rank == 1


def test_ranks_in_worlds_of_their_own_may_finish_after_different_counts():
    def left(*ranks_and_counts):
        size = max(rank for rank, _ in ranks_and_counts) + 1
        tallies = [Tally(1, n, n, rank, (GroupCount("0", ((0, size, 1),), n),)) for rank, n in ranks_and_counts]
        finished = [FinalCount(Leaver("r", number, None), tally) for number, tally in enumerate(tallies)]
        return [each.rank for each in left_early(finished)]

    assert left((0, 5), (1, 9)) == [0]
    assert left((0, 5), (0, 9)) == left((0, 5), (1, 5), (0, 9), (1, 9)) == []
