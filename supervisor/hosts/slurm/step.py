"""What a supervisor learns from the Slurm step that it runs in."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ...plan.errors import PlanError
from ...plan.settings import Settings
from ...plan.values import AUTO_NODES
from .hostlist import hosts_in

#: Set by `rankwarden slurm` for the supervisors that it starts: the store's port, and a file for the job's ending.
PORT_VARIABLE, ENDING_VARIABLE = "RANKWARDEN_SLURM_PORT", "RANKWARDEN_SLURM_ENDING"
#: Names the step that a supervisor runs in, so that a rankwarden nested in its job does not take it over.
OWNER_VARIABLE = "RANKWARDEN_SLURM_STEP"


def number(environ: Mapping[str, str], name: str) -> int:
    return int(environ[name]) if re.fullmatch("[0-9]{1,18}", environ.get(name, "")) else 0


def step_name(environ: Mapping[str, str]) -> str:
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    return "slurm-" + ".".join(str(number(environ, name)) for name in names)


def size(environ: Mapping[str, str]) -> tuple[int, int]:
    """The nodes and tasks of the step. Both are 0 unless srun has started this command in each task."""
    # An interactive shell is a step too, and a nested rankwarden inherits our step's variables.
    is_in_shell = "SLURM_PTY_PORT" in environ and number(environ, "SLURM_TASK_PID") != os.getpid() and _has_terminal()
    if is_in_shell or environ.get(OWNER_VARIABLE) == step_name(environ) or _is_in_batch_script(environ):
        return 0, 0
    return number(environ, "SLURM_STEP_NUM_NODES"), number(environ, "SLURM_STEP_NUM_TASKS")


def default_endpoint(environ: Mapping[str, str]) -> tuple[str, int]:
    job, step = number(environ, "SLURM_JOB_ID"), number(environ, "SLURM_STEP_ID")
    port = number(environ, PORT_VARIABLE) or 15000 + (job * 16 + step) % 4999
    return next(hosts_in(environ.get("SLURM_STEP_NODELIST", ""))), port


def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Fill in what the user left out, if srun has started one supervisor on each of several nodes."""
    nodes, tasks = size(environ)
    if settings.nnodes == AUTO_NODES and nodes:
        settings = replace(settings, nnodes=(nodes, nodes))
    elif settings.nnodes == AUTO_NODES and (allocated := number(environ, "SLURM_JOB_NUM_NODES")) > 1:
        raise PlanError(
            f"--nnodes auto: this Slurm job has {allocated} nodes, and srun has not started this command on them. "
            "Use `rankwarden slurm run`, or `srun --ntasks-per-node=1 rankwarden run`."
        )
    if nodes < 2 or settings.standalone or settings.nnodes == (1, 1):
        return settings
    if settings.nnodes is None and (tasks != nodes or _stays_on_one_node(settings)):
        # As under torchrun, each task is a job of its own.
        return settings
    has_endpoint = settings.rdzv_endpoint is not None or settings.master_addr is not None
    if tasks != nodes and has_endpoint:
        return settings
    if tasks != nodes:
        raise PlanError(
            f"srun has started {tasks} tasks on {nodes} nodes, and rankwarden starts the ranks itself. "
            "Give srun --ntasks-per-node=1, or leave out --nnodes for a separate job in each task."
        )
    node = number(environ, "SLURM_NODEID")
    fewest, most = settings.nnodes or (nodes, nodes)
    is_etcd = settings.rdzv_backend.startswith("etcd")
    # `rankwarden slurm` gives every node the same arguments, so there --node-rank cannot be right.
    node_rank = node if settings.node_rank is None or ENDING_VARIABLE in environ else settings.node_rank
    run_id = settings.rdzv_id or step_name(environ)
    if most > nodes and (has_endpoint or is_etcd):
        # Nodes may come from outside this step, so we fill in only what the back end cannot do without.
        if settings.rdzv_backend == "static":
            return replace(settings, node_rank=node_rank)
        return replace(settings, rdzv_id=run_id) if is_etcd else settings
    # No other node can come, so a lost one is not waited for long.
    conf = {"rejoin_timeout": f"{2 * settings.node_timeout}", **settings.rdzv_conf}
    settings = replace(settings, nnodes=(fewest, most), rdzv_conf=conf, rdzv_id=run_id)
    if has_endpoint or is_etcd:
        return replace(settings, node_rank=node_rank)
    if fewest > nodes:
        raise PlanError(f"--nnodes: the job needs {fewest} nodes, and this Slurm step has {nodes}")
    host, port = default_endpoint(environ)
    return replace(
        settings,
        nnodes=(fewest, min(most, nodes)),
        node_rank=node,
        rdzv_backend="c10d",
        rdzv_endpoint=(host, settings.master_port or port),
        rdzv_conf={**conf, "is_host": str(node == 0)},
        master_port=None,
    )


def warnings(placed: Settings, environ: Mapping[str, str]) -> list[str]:
    _, tasks = size(environ)
    if tasks < 2 or placed.nnodes or placed.standalone or number(environ, "SLURM_PROCID"):
        return []
    return [
        f"srun has started {tasks} tasks, and each runs a job of its own. For one job, give srun "
        "--ntasks-per-node=1 and no endpoint on localhost. --standalone turns this warning off"
    ]


def _stays_on_one_node(settings: Settings) -> bool:
    """Whether the user's endpoint is one that other nodes cannot reach."""
    host, port = settings.rdzv_endpoint or (settings.master_addr or "", settings.master_port)
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    return is_loopback or (bool(host) and port == 0)


def _is_in_batch_script(environ: Mapping[str, str]) -> bool:
    """A job that was submitted from a step inherits that step's variables. Only slurmstepd's title tells."""
    try:
        stat = Path(f"/proc/{number(environ, 'SLURM_TASK_PID')}/stat").read_bytes()
        title = Path(f"/proc/{int(stat.rpartition(b')')[2].split()[1])}/cmdline").read_bytes()
    except (OSError, ValueError, IndexError):
        return False
    return title.startswith(b"slurmstepd") and b".batch" in title


def _has_terminal() -> bool:
    """Also true under nohup, and with stdin redirected."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.isatty(0)
    return True
