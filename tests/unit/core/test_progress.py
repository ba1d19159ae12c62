"""What starts the hang clock, and what resets it."""

from rankwarden.core.health.progress import ProgressClock
from rankwarden.core.records.probe_messages import Counts


def after_collectives(moments, each, **counts):
    clock = ProgressClock(0, timeout=5, least_warning=20)
    for moment in range(moments):
        clock.on_counts(moment + 1, Counts(), Counts(collectives=(moment + 1) * each, **counts))
    return clock


def test_output_stops_counting_once_collectives_have_a_pace():
    clock = after_collectives(20, each=10)
    clock.on_output(23, 1)
    assert clock.fails_at == 25


def test_output_counts_until_an_optimizer_has_stepped():
    clock = after_collectives(20, each=10, expects_steps=True)
    clock.on_output(23, 1)
    assert clock.fails_at == 28


def test_a_frameworks_banner_does_not_start_the_clock_but_steady_output_does():
    clock = ProgressClock(0, timeout=5, least_warning=20)
    clock.has_framework = True
    clock.on_output(1, 200)
    assert clock.fails_at is None
    for tick in range(100):
        clock.on_output(2 + tick / 50, 201 + tick)
    assert clock.fails_at is not None
