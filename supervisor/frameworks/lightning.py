"""Lightning. With torchrun's variables set, it takes its ranks from them and not from Slurm."""

from collections.abc import Mapping

from msgspec.structs import replace

from ..plan.model import Plan
from . import torch
from .base import Seat


def environment(plan: Plan, seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    # Lightning prefers NODE_RANK to GROUP_RANK, and an inherited value may be stale after the nodes change.
    return torch.environment(plan, seat, inherited) | {"NODE_RANK": str(seat.node)}


FRAMEWORK = replace(
    torch.FRAMEWORK,
    environment=environment,
    member_variables=(*torch.FRAMEWORK.member_variables, "NODE_RANK"),
    # Raised by Aim's client when its server has gone.
    peer_gone=(*torch.FRAMEWORK.peer_gone, "Failed to connect to Aim Server", "websockets.exceptions.ConnectionClosed"),
)
