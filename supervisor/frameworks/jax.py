"""JAX's multi-process mode."""

from collections.abc import Mapping

from ..plan.model import Plan
from .base import Endpoint, Framework, Seat


def environment(plan: Plan, seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    coordinator = str(Endpoint(seat.role, seat.master_address, seat.master_port))
    variables = {
        "JAX_COORDINATOR_ADDRESS": coordinator,
        # JAX reads neither of these two; the script passes them to `jax.distributed.initialize`.
        "JAX_NUM_PROCESSES": str(seat.world_size),
        "JAX_PROCESS_ID": str(seat.rank),
        # The preemption service swallows SIGTERM, which helps only a script that polls the service.
        "JAX_ENABLE_PREEMPTION_SERVICE": inherited.get("JAX_ENABLE_PREEMPTION_SERVICE", "false"),
    }
    if seat.nodes == 1:
        variables["JAX_COORDINATOR_BIND_ADDRESS"] = coordinator
    if seat.local_world_size > 1:
        variables["JAX_LOCAL_DEVICE_IDS"] = str(seat.local_rank)
    return variables


FRAMEWORK = Framework(
    environment=environment,
    member_variables=("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"),
    peer_gone=(
        r"Gloo .*(Connection closed by peer|Connection reset by peer|Broken pipe|Socket closed)",
        r"JAX distributed service detected fatal errors|stopped sending heartbeats|Shutdown barrier .* failed",
    ),
    peer_late=("DEADLINE_EXCEEDED",),
    collective_frame=r"jax/experimental/multihost_utils\.py:",
    # JAX's exit hook waits for minutes for all the other processes to reach it.
    futile_frame=r"jax/_src/distributed\.py:shutdown$",
)
