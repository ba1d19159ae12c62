"""Which of their settings the nodes of a job need not share."""

import pytest

from rankwarden.cluster.admission import MAX_RESTARTS, NODE_RANGE, ROLES, objection
from rankwarden.cluster.messages import Limits, Offer


def offer(nodes=(2, 4), restarts=0, roles=("rank",), is_old=False):
    counts = dict.fromkeys(roles, 1)
    terms = {NODE_RANGE: str(nodes), MAX_RESTARTS: str(restarts), ROLES: str(roles)}
    limits = None if is_old else Limits(fewest=nodes[0], most=nodes[1], max_restarts=restarts)
    return Offer(id="a", host="a", address="a", counts=counts, counts_if_first=counts, terms=terms, limits=limits)


@pytest.mark.parametrize("difference", [{"nodes": (1, 2)}, {"restarts": 3}, {"roles": ("actor",)}])
def test_a_node_may_differ_unless_its_release_would_not_follow_the_board(difference):
    assert objection(offer(**difference), offer()) is None
    assert "must be the same" in objection(offer(**difference, is_old=True), offer())


@pytest.mark.parametrize("difference", [{"nodes": (5, 5)}, {"nodes": (1, 1)}, {"roles": ("rank", "sink")}])
def test_a_node_that_cannot_work_with_the_leader_is_turned_away(difference):
    assert "must be the same" in objection(offer(**difference), offer())
