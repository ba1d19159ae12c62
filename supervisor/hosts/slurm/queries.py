"""What we ask squeue and scontrol about the job, and how their answers are read. Nothing here runs a command."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .hostlist import hosts_in

CONFIG = ("scontrol", "show", "config")
#: squeue prints a flag in place of RUNNING while one is set: SIGNALING during a SIGCONT, as at the start of
#: GraceTime, and RESIZING while a lost node is removed. COMPLETING is printed before any other flag.
_NOT_ENDING = frozenset({"RUNNING", "SIGNALING", "RESIZING", "CONFIGURING", "SUSPENDED", "STOPPED"})


class Component(NamedTuple):
    """A job, or one part of a heterogeneous job."""

    #: For `scontrol requeue`. The plain id of an array's last task would mean the whole array.
    name: str
    nodes: tuple[str, ...]
    #: How many GPUs the job holds on each node. Empty if Slurm did not say.
    gpus: tuple[int, ...] = ()
    #: The generic resources that it asked for on each node, as --gres takes them.
    gres: tuple[str, ...] = ()
    partition: str = ""
    is_running: bool = False
    #: Where the batch script runs. Empty under salloc.
    batch_host: str = ""
    #: It is running, and is a batch job that allows a requeue.
    may_requeue: bool = False
    #: Its GraceTime has begun.
    is_preempted: bool = False


def state_query(environ: Mapping[str, str]) -> list[str]:
    # A user's SQUEUE_NAMES or SQUEUE_PARTITION would hide the job.
    unset = [word for name in environ if name.startswith("SQUEUE_") for word in ("-u", name)]
    squeue = ["squeue", "--noheader", "--states=all", "--format=%A %T", f"--jobs={environ['SLURM_JOB_ID']}"]
    return ["env", *unset, *squeue] if unset else squeue


def is_ending(states: str, environ: Mapping[str, str]) -> bool | None:
    """From the answer to `state_query`, which may list other components or array tasks. None if it lacks the job."""
    state = _first(rf"^{re.escape(environ['SLURM_JOB_ID'])} ([A-Z_]+)$", states)
    return state not in _NOT_ENDING if state else None


def job_query(environ: Mapping[str, str]) -> list[str]:
    return ["scontrol", "--details", "show", "job", environ["SLURM_JOB_ID"]]


def components_in(text: str, environ: Mapping[str, str]) -> list[Component]:
    """From the answer to `job_query`, in the order of srun's --het-group."""
    found = {}
    for record in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE)[1:]:
        # The first line ends with the job's name, which may look like a field.
        title, _, fields = record.partition("\n")
        ids = title.partition("JobName=")[0]
        if environ["SLURM_JOB_ID"] in (_field("JobId", ids), _field("HetJobId", ids)):
            array, task = _field("ArrayJobId", ids), _field("ArrayTaskId", ids)
            name = f"{array}_{task}" if array else _field("JobId", ids)
            found[int(_field("HetJobOffset", ids) or 0)] = _component(name, fields)
    return [found[offset] for offset in sorted(found)]


def components_from_variables(environ: Mapping[str, str]) -> list[Component]:
    """For when scontrol does not answer. These do not change when a node is lost."""
    name = environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in environ:
        name = f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    lists = [environ["SLURM_JOB_NODELIST"]]
    while more := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(more)
    first, *others = (Component(name, tuple(hosts_in(each))) for each in lists)
    by_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    if (by_task or "SLURM_NTASKS_PER_GPU" in environ) and environ.get("SLURM_GPUS_ON_NODE", "").isdecimal():
        # The step cannot inherit such a request, so take the other nodes to be like this one.
        first = first._replace(gpus=(int(environ["SLURM_GPUS_ON_NODE"]),) * len(first.nodes))
    return [first, *others]


def kill_wait_in(config: str) -> float | None:
    """From the answer to `CONFIG`, as are the next three."""
    seconds = _first(r"^KillWait\s*=\s*([0-9]{1,9})", config)
    return float(seconds) if seconds else None


def node_timeout_in(config: str) -> float:
    return float(_first(r"^SlurmdTimeout\s*=\s*([0-9]{1,9})", config) or 300)


def handles_exit_in_grace_time(config: str) -> bool:
    """Before 24.05, Slurm takes a job that exits during its GraceTime to have failed."""
    version = _first(r"^SLURM_VERSION\s*=\s*([0-9]{1,9}\.[0-9]{1,9})", config) or "0.0"
    return tuple(map(int, version.split("."))) >= (24, 5)


def preempts_by_partition(config: str) -> bool:
    return _first(r"^PreemptType\s*=\s*(\S+)", config).endswith("partition_prio")


def preempt_modes_in(partition: str) -> list[str]:
    """From the output of `scontrol show partition`."""
    return _field("PreemptMode", partition).split(",")


def _component(name: str, record: str) -> Component:
    nodes = _field("NodeList", record)
    groups = re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", record, re.MULTILINE)
    # Slurm writes gres:gpu:4 up to 23.02, and gres/gpu:4 since.
    asked = (re.sub("^gres[:/]", "", each) for each in _field("TresPerNode", record).split(","))
    is_batch = _field("BatchFlag", record) not in ("", "0")
    is_running = _field("JobState", record) in _NOT_ENDING
    return Component(
        name=name,
        nodes=tuple(hosts_in(nodes)) if nodes not in ("", "(null)") else (),
        gpus=tuple(_gpus_in(gres) for hosts, gres in groups for _ in hosts_in(hosts)),
        gres=tuple(filter(None, asked)),
        partition=_field("Partition", record),
        is_running=is_running,
        batch_host=_field("BatchHost", record) if is_batch else "",
        may_requeue=is_batch and is_running and _field("Requeue", record) == "1",
        is_preempted=_field("PreemptTime", record) not in ("", "None"),
    )


def _gpus_in(gres: str) -> int:
    """As in `gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic:1(IDX:0)`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,]+:)?([0-9]{1,9})(?=[(,]|$)", gres)))


def _field(name: str, record: str) -> str:
    return _first(rf"(?<!\S){name}=(\S*)", record)


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else ""
