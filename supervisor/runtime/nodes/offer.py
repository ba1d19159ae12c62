"""What this node says about itself when it joins."""

from ...cluster.admission import MAX_RESTARTS, NODE_RANGE, ROLES
from ...cluster.messages import Limits, Offer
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
    is_static, is_local = settings.rdzv_backend == "static", is_host or network.is_loopback(address)
    # torchrun's static back end does not read --local-addr, and gives the ranks the endpoint.
    given = None if is_static and is_host else settings.local_addr
    if membership.is_proxied and not is_static:
        given = given or address
    elif is_host:
        address = membership.store_host
    elif is_local and rendezvous.store == "etcd" and membership.own_name_is_reachable:
        # This node reaches etcd by loopback, which is no address for the other nodes to reach it by.
        address = host_name()
    return Offer(
        id=membership.id,
        host=host_name(),
        address=given or address,
        is_at_endpoint=is_local and not given and (rendezvous.store == "tcp" or network.is_loopback(address)),
        node_rank=settings.node_rank or 0 if is_static else settings.node_rank,
        may_share_rank=not is_static,
        started_at=started_at,
        hint=run.node_hint,
        is_vital=is_host or run.host.is_vital,
        is_replaceable=settings.on_node_stop == "wait" and not run.host.is_vital,
        terms=_shared_terms(plan, rendezvous),
        limits=Limits(fewest=rendezvous.fewest, most=rendezvous.most, max_restarts=settings.max_restarts),
        counts_if_first=plan.counts(),
        counts=plan.counts(first_node=False),
        named_ports=named_ports,
    )


def _shared_terms(plan: Plan, terms: Rendezvous) -> dict[str, str]:
    return {
        NODE_RANGE: f"{terms.fewest}:{terms.most}",
        MAX_RESTARTS: str(plan.settings.max_restarts),
        "--node-timeout": f"{plan.settings.node_timeout:g}",
        "--framework": plan.settings.framework,
        ROLES: " < ".join(",".join(role.name for role in stage) for stage in plan.stages),
    }
