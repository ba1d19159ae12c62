"""The rules for kept state: which slot is overwritten, what is resumed from, and when it is given up."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwarden.core.records.outcome import Cause, Culprit
from rankwarden.core.state.choice import Holding, Inventory, choose
from rankwarden.core.state.repeats import Repeats
from rankwarden.inside.state.pace import Pace
from rankwarden.inside.state.slot_format import Key
from rankwarden.inside.state.view import View, slot_to_write


class Rank:
    def __init__(self, interval):
        self.interval, self.position, self.held, self.writing = interval, 0, [0, 0], None

    @property
    def view(self):
        safe = tuple(filter(None, self.held))
        return View(self.position, (*safe, *[self.position] * (self.writing is not None)), safe)

    def advance(self, view):
        """A copy takes two turns, so that the others see it half done."""
        if self.writing is not None:
            self.held[self.writing], self.writing = self.position, None
            return
        self.position += 1
        if self.position % self.interval == 0 and (index := slot_to_write(self.held, view)) is not None:
            self.held[index], self.writing = 0, index


def newest_common(ranks):
    return max(set.intersection(*({0, *each.held} for each in ranks)))


@settings(max_examples=300)
@given(st.lists(st.sampled_from([1, 1, 2, 4]), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_the_newest_common_step_never_goes_back_and_moves_on_once_the_ranks_keep_pace(intervals, random):
    ranks, views, best = list(map(Rank, intervals)), [View()], 0
    for _ in range(80):
        random.choice(ranks).advance(random.choice(views[-6:]))
        views.append(functools.reduce(View.merged, (each.view for each in ranks)))
        assert newest_common(ranks) >= best and len(views[-1].viable) <= 2
        best = newest_common(ranks)
    for _ in range(900):
        slowest = min(ranks, key=lambda each: (each.position, each.writing is None))
        slowest.advance(functools.reduce(View.merged, (each.view for each in ranks)))
    assert newest_common(ranks) >= slowest.position - 8


def held(step, *ranks, origin=1, world=2, on_disk=False):
    return Holding(key=Key(origin, step, 1), world=world, ranks=ranks, on_disk=on_disk)


def chosen(*nodes, give_up=None):
    return choose([Inventory(holdings=each, reach=9) for each in nodes], [0, 1], 0, give_up)


def test_the_newest_step_that_is_whole_is_chosen_and_its_parts_are_found():
    resumption = chosen([held(8, 0), held(6, 0, 1)], [])
    assert (resumption.key.step, resumption.sources, resumption.lost, resumption.origin) == (6, {1: 0}, 3, 2)


def test_parts_from_different_attempts_are_never_mixed():
    assert chosen([held(6, 0)], [held(6, 1, origin=2)]).key is None


def test_the_disk_is_the_fallback_and_a_later_attempt_beats_a_later_step():
    on_disk = held(50, 0, 1, on_disk=True)
    assert chosen([on_disk, held(60, 0, origin=2)], [on_disk]).key.step == 50
    assert chosen([on_disk, held(3, 0, origin=2)], [on_disk, held(3, 1, origin=2)]).key.step == 3


def test_state_that_is_given_up_starts_a_new_lineage():
    resumption = chosen([held(6, 0)], [held(6, 1)], give_up="why")
    assert (resumption.key, resumption.refused.step, resumption.lineage) == (None, 6, resumption.origin)


@pytest.mark.parametrize(
    ("culprit", "failures"),
    [
        (Culprit(cause=Cause.EXCEPTION, message="ValueError"), 3),
        (Culprit(cause=Cause.SIGNAL, message="killed", exit_code=137), 5),
        (Culprit(cause=Cause.NODE_LOST, message="lost"), None),
    ],
)
def test_how_many_failures_at_one_step_it_takes_to_give_up(culprit, failures):
    repeats, verdicts = Repeats(), []
    for attempt in range(9):
        repeats.on_failure(culprit, was_resumed=attempt > 0, reach=5)
        verdicts.append(repeats.reason_to_give_up(is_last_attempt=False))
    assert next((count for count, each in enumerate(verdicts, 1) if each), None) == failures


def test_state_that_has_got_past_a_repeated_failure_is_not_given_up_for_a_lost_node():
    repeats = Repeats()
    for cause, reach in ((Cause.EXCEPTION, 5), (Cause.EXCEPTION, 5), (Cause.NODE_LOST, 5000)):
        repeats.on_failure(Culprit(cause=cause, message=""), was_resumed=True, reach=reach)
    assert repeats.reason_to_give_up(is_last_attempt=True) is None


@given(st.floats(1e-4, 10), st.floats(1e-3, 10))
def test_auto_keeps_the_cost_under_two_percent_and_not_far_under(cost, step_time):
    pace = Pace(0, 0, 0, 0.0)
    pace.on_copy(1, step_time, step_time + cost, cost)
    share = cost / (pace.interval * step_time)
    assert share < 0.02 and (pace.interval == 1 or share > 0.007)
