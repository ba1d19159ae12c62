"""What a supervisor learns from the Slurm step that it runs in."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ...plan.errors import PlanError
from ...plan.settings import Settings
from .hostlist import hosts_in

#: Set by `rankwarden slurm` for the supervisors that it starts: the store's port, and a file for the job's ending.
PORT_VARIABLE, ENDING_VARIABLE = "RANKWARDEN_SLURM_PORT", "RANKWARDEN_SLURM_ENDING"
#: Names the step that a supervisor runs in, so that a rankwarden nested in its job does not take it over.
OWNER_VARIABLE = "RANKWARDEN_SLURM_STEP"
USUAL_KILL_WAIT = 30.0
_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "fuse.glusterfs", "cifs")


def _number(environ: Mapping[str, str], name: str) -> int:
    return int(environ[name]) if re.fullmatch("[0-9]{1,18}", environ.get(name, "")) else 0


def step_name(environ: Mapping[str, str]) -> str:
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
    return "slurm-" + ".".join(str(_number(environ, name)) for name in names)


def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Fill in what the user left out, if srun has started one supervisor on each of several nodes."""
    nodes, tasks = _number(environ, "SLURM_STEP_NUM_NODES"), _number(environ, "SLURM_STEP_NUM_TASKS")
    # An interactive shell is a step too, and a nested rankwarden inherits our step's variables.
    is_shell = "SLURM_PTY_PORT" in environ and os.isatty(0)
    is_task = not is_shell and environ.get(OWNER_VARIABLE) != step_name(environ)
    if nodes < 2 or not is_task or settings.standalone or settings.nnodes == (1, 1):
        return settings
    has_endpoint = settings.rdzv_endpoint is not None or settings.master_addr is not None
    if tasks != nodes and has_endpoint:
        return settings
    if tasks != nodes:
        raise PlanError(
            f"srun has started {tasks} tasks on {nodes} nodes, and rankwarden starts the ranks itself. "
            "Give srun --ntasks-per-node=1, or give rankwarden --standalone for a separate job in each task."
        )
    node = _number(environ, "SLURM_NODEID")
    fewest, most = settings.nnodes or (nodes, nodes)
    # No other node can come, so a lost one is not waited for long.
    conf = {"rejoin_timeout": f"{2 * settings.node_timeout}", **settings.rdzv_conf}
    job, step = _number(environ, "SLURM_JOB_ID"), _number(environ, "SLURM_STEP_ID")
    settings = replace(settings, nnodes=(fewest, most), rdzv_conf=conf, rdzv_id=settings.rdzv_id or step_name(environ))
    if has_endpoint or settings.rdzv_backend.startswith("etcd"):
        return replace(settings, node_rank=node if settings.node_rank is None else settings.node_rank)
    if fewest > nodes:
        raise PlanError(f"--nnodes: the job needs {fewest} nodes, and this Slurm step has {nodes}")
    port = settings.master_port or _number(environ, PORT_VARIABLE) or 15000 + (job * 16 + step) % 4999
    return replace(
        settings,
        nnodes=(fewest, min(most, nodes)),
        node_rank=node,
        rdzv_backend="c10d",
        rdzv_endpoint=(next(hosts_in(environ.get("SLURM_STEP_NODELIST", ""))), port),
        rdzv_conf={**conf, "is_host": str(node == 0)},
        master_port=None,
    )


def step_secret(environ: Mapping[str, str], state_folder: Path) -> str | None:
    """For a bare srun: values that all its tasks know, and the user's key file if all nodes can read that."""
    if _number(environ, "SLURM_STEP_NUM_NODES") < 2:
        return None
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT", "SLURM_SUBMIT_DIR")
    return " ".join([*(environ.get(name, "") for name in names), _shared_key(state_folder)])


def _shared_key(folder: Path) -> str:
    import psutil

    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    if not mounts or not max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(_SHARED_FILE_SYSTEMS):
        return ""
    key, draft = folder / "key", folder / f".key.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
            # Only the first node's link succeeds, and no node can read a partly written key.
            with contextlib.suppress(FileExistsError):
                os.link(draft, key)
        finally:
            draft.unlink(missing_ok=True)
        return key.read_text()
    return ""


def kill_wait_in(config: str) -> float:
    """From the output of `scontrol show config`."""
    found = re.search(r"^KillWait\s*=\s*([0-9]{1,9})", config, re.MULTILINE)
    return float(found[1]) if found else USUAL_KILL_WAIT


def own_job(environ: Mapping[str, str]) -> str:
    """This job's id for squeue and scontrol. For an array's last task, SLURM_JOB_ID would mean the whole array."""
    if "SLURM_ARRAY_TASK_ID" in environ:
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ["SLURM_JOB_ID"]


def state_query(environ: Mapping[str, str]) -> list[str]:
    return ["squeue", "--noheader", "--format=%T", f"--jobs={own_job(environ)}"]
