"""When a node that cannot hear the store has to stop, kill, rejoin and give up."""

import pytest

from rankwarden.cluster.lease import EXTENSION, Due, Lease, renewal_interval

TIMEOUT = 100.0


def duties(lease, now, could_be_replaced=True, **options):
    due = lease.due(now, could_be_replaced, **options)
    return {name for name in Due._fields if getattr(due, name)}


@pytest.mark.parametrize(
    ("silence", "if_replaceable", "if_not"),
    [
        (69.9, set(), set()),
        (70, {"stop"}, {"stop"}),
        (84.9, {"stop"}, {"stop"}),
        (85, {"stop", "fence"}, {"stop"}),
        (99.9, {"stop", "fence"}, {"stop"}),
        (100, {"stop", "fence", "rejoin"}, {"stop", "give_up"}),
        (299.9, {"stop", "fence", "rejoin"}, {"stop", "give_up"}),
        (300, {"stop", "fence", "give_up"}, {"stop", "give_up"}),
    ],
)
def test_each_duty_comes_at_its_share_of_the_timeout(silence, if_replaceable, if_not):
    lease = Lease(TIMEOUT, 1000)
    assert duties(lease, 1000 + silence) == if_replaceable
    assert duties(lease, 1000 + silence, could_be_replaced=False) == if_not


@pytest.mark.parametrize("timeout", [5, 30, 3600])
def test_the_guardian_kills_after_the_supervisor_and_before_the_others_go_on(timeout):
    lease = Lease(timeout, 0)
    assert 5 * renewal_interval(timeout) < lease.stop_at < lease.kill_at < lease.guardian_kills_at < timeout


def test_a_renewal_counts_from_when_it_was_sent_and_a_late_answer_takes_nothing_back():
    lease = Lease(TIMEOUT, 0)
    lease.renew(sent_at=50)
    lease.renew(sent_at=20)
    assert (duties(lease, 119.9), duties(lease, 120)) == (set(), {"stop"})


def test_a_store_that_is_still_starting_delays_giving_up_but_not_the_fence():
    lease = Lease(TIMEOUT, 0)
    assert duties(lease, 85, keep_trying_until=500) == {"stop", "fence"}
    assert duties(lease, 499, keep_trying_until=500) == {"stop", "fence", "rejoin"}
    assert duties(lease, 500, keep_trying_until=500) == {"stop", "fence", "give_up"}


def test_a_suspended_node_gets_time_for_one_renewal():
    lease = Lease(TIMEOUT, 0)
    lease.extend_once(1000)
    assert duties(lease, 1000 + EXTENSION - 0.01) == set()
    assert lease.guardian_kills_at > 1000 + EXTENSION
    assert duties(lease, 1000 + EXTENSION) >= {"stop", "fence"}


def test_the_extension_is_given_once_for_each_silence():
    lease = Lease(TIMEOUT, 0)
    lease.extend_once(1000)
    lease.extend_once(1001)
    lease.extend_once(2000)
    assert lease.kill_at == 1000 + EXTENSION
    lease.renew(sent_at=2000)
    lease.extend_once(3000)
    assert lease.kill_at == 3000 + EXTENSION


def test_a_renewal_sent_before_the_extension_earns_no_second_one():
    lease = Lease(TIMEOUT, 0)
    lease.extend_once(1000)
    lease.renew(sent_at=10)
    lease.extend_once(2000)
    assert lease.kill_at == 1000 + EXTENSION


def test_an_extension_never_shortens_the_lease():
    lease = Lease(TIMEOUT, 0)
    lease.extend_once(10)
    assert (lease.stop_at, lease.kill_at) == (70, 85)
