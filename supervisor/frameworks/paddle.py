"""PaddlePaddle: parameter-server mode if the job has an rpc role, and collective mode if not."""

from collections.abc import Mapping

from ..plan.model import Kind, Plan
from .base import Framework, Seat, thread_limit


def environment(plan: Plan, seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    servers = [member for member in seat.world if member.role.kind is Kind.RPC]
    trainers, own = seat.world[len(servers) :], seat.world[seat.rank]
    variables = {
        "POD_IP": own.address,
        "PADDLE_PORT": own.port,
        "PADDLE_CURRENT_ENDPOINT": own,
        "PADDLE_TRAINERS_NUM": len(trainers),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(map(str, trainers)),
    }
    if seat.role.kind is Kind.RANK:
        variables["PADDLE_TRAINER_ID"] = seat.rank - len(servers)
    if servers:
        variables["TRAINING_ROLE"] = "TRAINER" if seat.role.kind is Kind.RANK else "PSERVER"
        variables["PADDLE_PSERVERS_IP_PORT_LIST"] = ",".join(map(str, servers))
    else:
        variables |= {
            "MASTER_ADDR": seat.master_address,
            "MASTER_PORT": seat.master_port,
            "PADDLE_LOCAL_RANK": seat.local_rank,
            "PADDLE_RANK_IN_NODE": seat.local_rank,
            "PADDLE_LOCAL_SIZE": seat.local_world_size,
            "PADDLE_NNODES": seat.nodes,
            "FLAGS_selected_gpus": inherited.get("FLAGS_selected_gpus", 0)
            if seat.local_world_size == 1
            else seat.local_rank,
        }
    variables |= thread_limit(seat, inherited)
    return {name: str(value) for name, value in variables.items()}


FRAMEWORK = Framework(
    world=(Kind.RPC, Kind.RANK),
    members_listen=True,
    # From 3.0 on, a trainer dies at once if its server is not there yet.
    servers_gate_ranks=True,
    environment=environment,
    member_variables=("TRAINING_ROLE", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_PSERVERS_IP_PORT_LIST"),
    peer_gone=(
        r"Connection (refused|reset by peer|closed by peer)|Not connected to|Got EOF of Socket|Host is down",
        r"gloo::IoException|fleet (pull|push) \w+ failed",
    ),
    collective_frame=r"paddle/distributed/(communication|parallel|collective)",
)
