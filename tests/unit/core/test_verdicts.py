"""Blame as a function of the evidence alone."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from rankwarden.core.diagnosis.blame import judge
from rankwarden.core.diagnosis.holdout import find_holdout
from rankwarden.core.records.evidence import Complaint, Evidence, Raised, RankState
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.outcome import Cause


def rank(number, **facts):
    return Evidence(unit=UnitId("r", number), rank=number, **facts)


def victim(number, at, complaint=Complaint.PEER_GONE):
    return rank(number, status=1, exited_at=at + 1, raised=Raised("closed by peer", "", at), complaint=complaint)


def bystander(number):
    return rank(number, status=-15, signalled_at=50, exited_at=51, ended_by_us=True)


def blame(*evidence):
    """The same in whatever order the evidence comes, and whoever was noticed first."""
    verdicts = {
        (verdict.culprit.rank, verdict.culprit.cause)
        for order in itertools.permutations(evidence)
        for suspect in evidence
        if suspect.failed_by_itself
        for verdict in [judge(order, suspect.unit, "host")]
    }
    assert len(verdicts) == 1
    return verdicts.pop()


@given(st.floats(0, 40), st.floats(0, 40), st.sampled_from(list(Complaint)))
def test_an_error_of_ones_own_beats_any_echo_whatever_the_times(own_at, echo_at, complaint):
    own = rank(1, status=1, exited_at=60, signalled_at=50, raised=Raised("ValueError", "", own_at))
    assert blame(victim(0, echo_at, complaint), own, bystander(2)) == (1, Cause.EXCEPTION)


def test_of_two_errors_the_one_raised_first_wins_though_it_exits_last():
    slow = rank(0, status=1, exited_at=30, raised=Raised("first", "", 1))
    assert blame(slow, rank(1, status=1, exited_at=3, raised=Raised("second", "", 2))) == (0, Cause.EXCEPTION)


def test_what_a_rank_does_once_we_have_signalled_it_is_no_cause():
    clumsy = rank(1, status=1, signalled_at=5, exited_at=6, raised=Raised("in the handler", "", 5.5))
    assert blame(rank(0, status=3, exited_at=4), clumsy) == (0, Cause.EXIT)


def test_a_rank_that_finished_is_blamed_only_by_the_frameworks_word():
    finished = rank(0, status=0, exited_at=1)
    assert blame(finished, victim(1, 2)) == (0, Cause.EARLY_EXIT)
    assert blame(finished, victim(1, 2, Complaint.CONNECTION)) == (1, Cause.EXCEPTION)


def test_echoes_alone_give_unknown():
    assert blame(victim(0, 2), victim(1, 3), bystander(2))[1] is Cause.UNKNOWN


def test_two_ranks_that_both_differ_are_not_guessed_between():
    rank_states = [RankState(unit=UnitId("r", number), in_collective=number > 1) for number in range(4)]
    assert find_holdout(rank_states) is None
    assert find_holdout(rank_states[1:]).rank.unit == UnitId("r", 1)
