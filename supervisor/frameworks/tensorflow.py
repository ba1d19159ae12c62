"""TensorFlow's distribution strategies, which read the whole cluster from TF_CONFIG."""

import json
from collections.abc import Mapping

from ..plan.errors import PlanError
from ..plan.model import Kind, Plan, Role
from .base import Framework, Seat

_TASK_TYPES = ("chief", "worker", "ps", "evaluator")


def _task_type(plan: Plan, role: Role) -> str:
    if role.name.lower() in _TASK_TYPES:
        return role.name.lower()
    if role.kind is Kind.RPC:
        raise PlanError(f"roles.{role.name}: TensorFlow knows a server by its role's name; call it ps or worker")
    return "chief" if any(each.kind is Kind.RPC for each in plan.roles) else "worker"


def environment(plan: Plan, seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    cluster: dict[str, list[str]] = {}
    for member in seat.world:
        cluster.setdefault(_task_type(plan, member.role), []).append(str(member))
    if len(cluster.get("chief", ())) > 1:
        raise PlanError('TensorFlow takes one chief; give its role count = 1 and on = "first"')
    own_type = _task_type(plan, seat.role)
    index = sum(_task_type(plan, member.role) == own_type for member in seat.world[: seat.rank])
    # An evaluator only reads checkpoints, and the others must not wait for it.
    cluster.pop("evaluator", None)
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": own_type, "index": index}})}


FRAMEWORK = Framework(
    world=(Kind.RPC, Kind.RANK),
    members_listen=True,
    servers_never_return=True,
    environment=environment,
    member_variables=("TF_CONFIG",),
    peer_gone=(
        r"UnavailableError|PSUnavailableError|AbortedError|failed to connect to all addresses|Socket closed",
        r"Collective ops is aborted|stopped sending heartbeats|Error reported from /job:",
    ),
    peer_late=("DeadlineExceededError",),
    preemption_listeners=("PreemptionCheckpointHandler", "PreemptionWatcher"),
)
