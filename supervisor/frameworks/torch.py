"""torch.distributed, with the variables that torchrun sets."""

import os
from collections.abc import Mapping

from ..plan.errors import PlanError
from ..plan.model import Plan
from .base import Framework, Seat, thread_limit


def environment(plan: Plan, seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    settings = plan.settings
    variables = {
        "RANK": seat.rank,
        "WORLD_SIZE": seat.world_size,
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_world_size,
        "GROUP_RANK": seat.node,
        "GROUP_WORLD_SIZE": seat.nodes,
        "ROLE_NAME": seat.role.name,
        "ROLE_RANK": seat.role_rank,
        "ROLE_WORLD_SIZE": seat.role_world_size,
        "MASTER_ADDR": seat.master_address,
        "MASTER_PORT": seat.master_port,
        "TORCHELASTIC_RUN_ID": plan.meeting.run_id,
        "TORCHELASTIC_RESTART_COUNT": seat.attempt,
        "TORCHELASTIC_MAX_RESTARTS": settings.max_restarts,
        "TORCHELASTIC_ERROR_FILE": seat.error_file,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(settings.signals_to_handle),
        "TORCHELASTIC_USE_AGENT_STORE": seat.launcher_serves_store,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    variables |= thread_limit(seat, inherited)
    for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME") if seat.interface else ():
        variables[name] = inherited.get(name, seat.interface)
    if inherited.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        # Nothing serves the timers, and their client raises unless it can write to this file.
        variables["TORCHELASTIC_TIMER_FILE"] = os.devnull
    if settings.virtual_local_rank:
        variables["LOCAL_RANK"] = 0
        variables["CUDA_VISIBLE_DEVICES"] = _own_gpu(seat.local_rank, inherited.get("CUDA_VISIBLE_DEVICES"))
    return {name: str(value) for name, value in variables.items()}


def _own_gpu(local_rank: int, visible: str | None) -> str:
    if visible is None:
        return str(local_rank)
    listed = visible.split(",")
    if local_rank >= len(listed):
        raise PlanError(f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has no GPU for rank {local_rank}")
    return listed[local_rank].strip()


FRAMEWORK = Framework(
    has_store=True,
    environment=environment,
    member_variables=(
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_USE_AGENT_STORE",
    ),
    fixed_variables=("TORCHELASTIC_USE_AGENT_STORE", "CUDA_VISIBLE_DEVICES"),
    peer_gone=(
        r"gloo.*(Connection closed by peer|Connection reset by peer|Broken pipe|Connection refused|Socket closed)",
        r"Gloo connectFullMesh failed|Application timeout caused pair closure",
        r"DistNetworkError: (Failed to recv|Connection reset|Broken pipe|Connection was likely closed)",
        r"ncclRemoteError|remote process exited or there was a network error|Connection closed by remote peer",
        r"NCCL communicator was aborted",
        r"(eof|ECONNRESET|EPIPE|ECONNREFUSED|pipe closed).*tensorpipe|RPC has already been shut down",
    ),
    peer_late=(
        r"Timed out waiting [0-9]+ms for (recv|send) operation",
        r"Watchdog caught collective operation timeout",
        r"failed to pass monitoredBarrier",
        r"DistStoreError: (Timed out|wait timeout)",
        r"retrieving ncclUniqueId from \[0\]|possible application crash on rank 0",
    ),
    # A script can catch running out of memory, and go on.
    device_fault=r"(CUDA|HIP) error: (?!out of memory).*|ncclUnhandledCudaError.*",
    watchdog=r"watchdog thread terminated with exception|taking the entire process down|watchdog got stuck for"
    r"|Received a dump signal due to a collective timeout|Observed flight recorder dump signal",
    # Under DDP the gradients are reduced inside the backward pass. send and recv are excluded because they involve only
    # one peer.
    collective_frame=r"torch/(distributed/(distributed_c10d|rendezvous)|nn/parallel/distributed)\.py:(?!i?send$|i?recv$)"
    r"|:(_engine_run_backward|_verify_param_shape_across_processes|_sync_params_and_buffers)$",
    worker_error=r"DataLoader worker \(pid(?:\(s\))? ([0-9]+)[0-9, ]*\) (.*?)\.? *(?m:$)",
)
