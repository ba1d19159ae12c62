"""The secret of supervisors that a bare srun has started. Nodes that arrive at different secrets never meet."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...plan.model import Plan
from . import step

_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "fuse.glusterfs", "cifs")


class StepSecret(NamedTuple):
    #: Values that all tasks of the step know.
    known: str
    uses_key_file: bool

    def read(self, state_folder: Path) -> str:
        return f"{self.known} {_shared_key(state_folder) if self.uses_key_file else ''}"


def step_secret(plan: Plan, environ: Mapping[str, str]) -> StepSecret | None:
    """None unless all of the job's nodes are in this step."""
    nodes, tasks = step.size(environ)
    if nodes < 2 or plan.rendezvous is None or plan.rendezvous.most > tasks:
        return None
    names = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SUBMIT_DIR"]
    # Each component of a heterogeneous step has ports of its own.
    if "SLURM_HET_SIZE" not in environ:
        names += ["SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT"]
    # A line that torchrun runs must work even if the nodes mount the home folder in different ways.
    is_ours = "SLURM_STEP_NODELIST" in environ and plan.settings.rdzv_endpoint == step.default_endpoint(environ)
    return StepSecret(" ".join(environ.get(name, "") for name in names), uses_key_file=is_ours)


def _shared_key(folder: Path) -> str:
    """Made only on a network file system, but read anywhere, because this node may be the one that serves it."""
    key = folder / "key"
    with contextlib.suppress(OSError):
        if not key.exists() and _is_on_the_network(folder):
            _make_key(key)
    with contextlib.suppress(OSError):
        return key.read_text()
    return ""


def _is_on_the_network(folder: Path) -> bool:
    import psutil

    place = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if place.is_relative_to(each.mountpoint)]
    # Of two mounts in one place, as under autofs, the later is on top.
    top = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return top is not None and top.fstype.startswith(_SHARED_FILE_SYSTEMS)


def _make_key(key: Path) -> None:
    key.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = key.with_name(f".key.{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(os.urandom(32).hex())
        # Only the first node's link succeeds, and no node can read a partly written key.
        os.link(draft, key)
    finally:
        draft.unlink(missing_ok=True)
