"""Several nodes' cores and the real protocol between them. `cluster_checks.py` checks each action as it comes."""

import collections
import signal

import pytest

from cluster_simulation import World
from rankwarden.core.records import events as ev
from rankwarden.core.records.outcome import Outcome


@pytest.mark.parametrize("batch", range(2))
def test_nodes_keep_one_group_one_order_and_one_outcome(batch):
    seen = collections.Counter()
    for seed in range(batch * 400, (batch + 1) * 400):
        try:
            world = World(seed).run()
            seen.update(check_endings(world))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        seen["fenced"] += bool(world.checks.fenced_ranks)
        seen["stranded"] += any(machine.is_stranded for machine in world.ended)
        seen["rejoined"] += any(machine.opened and machine.opened_as not in world.machines for machine in world.ended)
        seen["healed"] += world.is_healthy and any(machine.heals_at for machine in world.ended)
    assert min(seen[outcome] for outcome in (Outcome.COMPLETED, Outcome.FAILED, Outcome.STOPPED)) > 10
    assert min(seen[each] for each in ("fenced", "stranded", "rejoined", "healed")) > 10, seen


def test_nodes_that_are_stopped_are_replaced_at_no_cost_in_restarts():
    replaced = 0
    for seed in range(200):
        world = World(seed, on_node_stop="wait")
        world.trouble, world.partitions, world.partitions_left, world.longest_life = 0, (), 0, 20
        stops = iter(range(world.rng.randint(1, 3)))

        def stop_a_node(machine, luck, world=world, stops=stops):
            has_company = sum(not each.core.is_ending for each in world.living) > 1
            if luck < 0.05 and has_company and not machine.core.is_ending and next(stops, None) is not None:
                world.checks.signalled.add(machine)
                machine.post(ev.StopRequested(signal.SIGTERM))

        world.inject = stop_a_node
        world.run()
        stayers = [each for each in world.ended if each not in world.checks.signalled]
        assert {(each.ending.outcome, each.obeyed.restarts_used) for each in stayers} == {(Outcome.COMPLETED, 0)}, seed
        replaced += any(each.id.startswith("r") and each.opened for each in stayers)
    assert replaced > 50


def test_a_free_retry_does_not_overlap_the_group_of_a_lost_node():
    world = World(222)
    world.trouble, world.lost_ports, world.ignored_sigterms, world.longest_life = 0.5, 1, 0.5, 90
    world.partitions, world.partitions_left = (10,), 1
    world.run()


def check_endings(world):
    """Returns the outcomes of the nodes that stayed to the end: one, or none."""
    checks = world.checks
    leavers = {*checks.signalled, *checks.refused, *(machine for machine in world.ended if machine.is_stranded)}
    stayers = [machine for machine in world.ended if machine.obeyed.ending and machine not in leavers]
    endings = {machine.ending for machine in stayers}
    assert len(endings) <= 1
    assert all(machine.obeyed.restarts_used <= world.plan.settings.max_restarts for machine in stayers)
    assert all(machine in leavers or machine in stayers for machine in world.ended)
    assert all(machine.was_silent for machine in world.ended if machine.is_stranded)
    for machine in world.ended:
        if machine.ending.outcome is Outcome.COMPLETED:
            assert checks.all_ranks_completed(checks.rounds[machine.obeyed.round]), (
                "completed, with a rank that did not"
            )
        elif machine.ending.outcome is Outcome.STOPPED:
            assert checks.signalled
    if world.is_healthy:
        assert {machine.ending.outcome for machine in world.ended} == {Outcome.COMPLETED}
        assert list(checks.rounds) == [1]
        assert checks.signals_to_live_ranks == 0
    return {ending.outcome for ending in endings}
