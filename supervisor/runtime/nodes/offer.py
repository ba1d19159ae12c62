"""What this node says about itself when it joins."""

from ...cluster.messages import Offer
from ...plan.model import Plan, Rendezvous
from ...system import network
from ...system.linux import host_name
from ..startup.run import Run
from .membership import Membership


def offer_of(
    run: Run, membership: Membership, address: str, is_host: bool, named_ports: dict[str, int], started_at: float
) -> Offer:
    """`address` is this node's own, on the route to the store."""
    plan, rendezvous, settings = run.plan, run.plan.rendezvous, run.plan.settings
    assert rendezvous
    if rendezvous.store == "etcd" and network.is_loopback(address) and membership.own_name_is_reachable:
        # This node reaches etcd by loopback, which is no address for the other nodes to reach it by.
        address = host_name()
    is_static = settings.rdzv_backend == "static"
    return Offer(
        id=membership.id,
        host=host_name(),
        address=settings.local_addr or (rendezvous.host if is_host else address),
        node_rank=settings.node_rank or 0 if is_static else settings.node_rank,
        may_share_rank=not is_static,
        started_at=started_at,
        hint=run.node_hint,
        is_vital=is_host or run.host.is_vital,
        terms=_shared_terms(plan, rendezvous),
        counts_if_first=plan.counts(),
        counts=plan.counts(first_node=False),
        named_ports=named_ports,
    )


def _shared_terms(plan: Plan, terms: Rendezvous) -> dict[str, str]:
    return {
        "--nnodes": f"{terms.fewest}:{terms.most}",
        "--max-restarts": str(plan.settings.max_restarts),
        "--node-timeout": f"{plan.settings.node_timeout:g}",
        "--framework": plan.settings.framework,
        "the order of roles": " < ".join(",".join(role.name for role in stage) for stage in plan.stages),
    }
