"""The srun command of `rankwarden slurm`: one task on each node, with all that the job holds there.

The batch script has asked for resources by the task, and expects several tasks on a node. srun reads those
requests from its variables, and the controller copies the job's GPU request to a step that makes none.
"""

import json
import re
import shlex
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

from ...plan.errors import PlanError
from .queries import Component

#: Holds, as JSON, the `_AMOUNTS` that srun did not see.
_HIDDEN_VARIABLE = "RANKWARDEN_SLURM_HIDDEN"
#: Hidden from srun, and given back to the job, since scripts size their loaders and thread pools by them.
_AMOUNTS = re.compile("CPUS_PER_(TASK|GPU)|TRES_PER_TASK|GPUS(_PER_(NODE|SOCKET|TASK))?|MEM_PER_(CPU|GPU|NODE)")
#: Hidden from srun, and untrue of our step.
_LAYOUT = re.compile(
    "NTASKS(_PER_[A-Z]+)?|NPROCS|NCORES_PER_SOCKET|NSOCKETS_PER_NODE|THREADS_PER_CORE|HINT|EXACT|EXCLUSIVE|OVERCOMMIT"
    "|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|ARBITRARY_NODELIST|GRES(_FLAGS)?|STEP_GRES|(CPU|MEM|GPU|TRES)_BIND"
    "|SRUN_MULTI|OOM_KILL_STEP"
)
_GPU_OPTIONS = ("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task")
_REFUSED_OPTIONS = {
    "--input": "the supervisors get their signals on stdin",
    "-i": "the supervisors get their signals on stdin",
    "--pty": "the supervisors get their signals on stdin",
    "--multi-prog": "every node runs the same supervisor",
    "--ntasks": "each node runs one supervisor; give --nodes for fewer nodes",
    "-n": "each node runs one supervisor; give --nodes for fewer nodes",
    "--ntasks-per-node": "each node runs one supervisor, which starts the ranks",
}


class Part(NamedTuple):
    """One component, as srun is to use it."""

    #: None unless the job is heterogeneous.
    group: int | None
    component: Component
    nodes: int


def read_arguments(texts: Sequence[str]) -> list[str]:
    """The words of --srun-args, split as a shell would split them, with nothing expanded."""
    try:
        words = [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise PlanError(f"--srun-args: {str(error).lower()}") from None
    if (words and not words[0].startswith("-")) or {"--", ":"} & set(words):
        raise PlanError("--srun-args takes only srun's options, such as --srun-args='--mpi=pmix --label'")
    for option, reason in _REFUSED_OPTIONS.items():
        if _has(words, option):
            raise PlanError(f"--srun-args: {option} cannot be used, because {reason}")
    if (exported := _value_of(words, "--export")) is not None and exported.upper().split(",")[0] != "ALL":
        raise PlanError("--srun-args: --export has to begin with ALL, because the supervisors need their variables")
    return words


def parts_of(components: Sequence[Component], arguments: Sequence[str]) -> list[Part]:
    """All nodes of all components, unless the user's --het-group or --nodes asks for fewer."""
    groups: Sequence[int] = range(len(components))
    if (named := _value_of(arguments, "--het-group")) is not None:
        ranges = [re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", each) for each in named.strip("[]").split(",")]
        bounds = [(int(each[1]), int(each[2] or each[1])) for each in ranges if each]
        if len(bounds) < len(ranges) or not all(first <= last < len(components) for first, last in bounds):
            raise PlanError(f"--srun-args: --het-group={named}: this job's components are 0 to {len(components) - 1}")
        groups = [group for group in groups if any(first <= group <= last for first, last in bounds)]
    nodes, most = _value_of(arguments, "--nodes", "-N"), min(len(components[group].nodes) for group in groups)
    if nodes is not None and nodes not in map(str, range(1, most + 1)):
        raise PlanError(f"--srun-args: --nodes takes a number from 1 to {most}")
    return [
        Part(group if len(components) > 1 else None, components[group], int(nodes or len(components[group].nodes)))
        for group in groups
    ]


def command(
    parts: Sequence[Part], arguments: Sequence[str], task: Sequence[str], environ: Mapping[str, str]
) -> list[str]:
    """The task has to pass its arguments through `unescape`."""
    words = ["srun"]
    for index, part in enumerate(parts):
        words += [
            *[":"] * (index > 0),
            f"--nodes={part.nodes}",
            f"--ntasks={part.nodes}",
            "--ntasks-per-node=1",
            *["--whole"] * (not _has(arguments, "--exact", "--cpus-per-task", "-c", "--cpus-per-gpu")),
            # A site's default may bind a task to one core. This binds it to all that the job has on the node.
            *["--cpu-bind=none"] * (not _has(arguments, "--hint")),
            *([] if _asks_for_gpus(arguments) else _gpu_options(part)),
            # The shell of `srun --pty` is a step that holds the resources until it exits.
            *["--overlap"] * ("SLURM_PTY_PORT" in environ and not _has(arguments, "--exclusive")),
            "--export=ALL",
            # The supervisors end each other, in order, and know whose exit code counts.
            "--kill-on-bad-exit=0",
            "--wait=0",
            "--no-kill",
            # Of two values, srun takes the later.
            *arguments,
            *[f"--het-group={part.group}"] * (part.group is not None),
            "--input=all",
            # srun takes a lone colon, even among the task's arguments, to begin another component.
            *(f":{word}" if set(word) == {":"} else word for word in task),
        ]
    return words


def unescape(words: Sequence[str]) -> list[str]:
    return [word[1:] if set(word) == {":"} else word for word in words]


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For srun."""
    kept, amounts = {}, {}
    for name, value in environ.items():
        found = re.fullmatch("(?:SLURM|SRUN)_(.*?)(?:_(?:HET|PACK)_GROUP_[0-9]+)?", name)
        if found and _AMOUNTS.fullmatch(found[1]):
            amounts[name] = value
        elif not (found and _LAYOUT.fullmatch(found[1])):
            kept[name] = value
    # With OOMKillStep, one process that runs out of memory would end every supervisor. An srun before 24.11
    # would refuse the option, but ignores the variable.
    return kept | {"SLURM_OOM_KILL_STEP": "0", _HIDDEN_VARIABLE: json.dumps(amounts)}


def restore_variables(environ: MutableMapping[str, str]) -> None:
    """In the task. Where srun has set a variable, its value is the true one."""
    for name, value in json.loads(environ.pop(_HIDDEN_VARIABLE, "{}")).items():
        environ.setdefault(name, value)


def _asks_for_gpus(arguments: Sequence[str]) -> bool:
    return _has(arguments, *_GPU_OPTIONS) or "gres" in (_value_of(arguments, "--tres-per-task") or "")


def _gpu_options(part: Part) -> list[str]:
    gpus, gres = part.component.gpus, part.component.gres
    if not any(gpus):
        return []
    # A step that asks for one generic resource inherits none of the others.
    others = [each for each in gres if not re.match("gpu(:|=|$)", each)]
    if len(set(gpus)) > 1 and part.nodes == len(gpus):
        return [f"--gpus={sum(gpus)}", *[f"--gres={','.join(others)}"] * bool(others)]
    # Of the ways to ask, only --gres works with every select plug-in.
    return [f"--gres={','.join([f'gpu:{min(gpus)}', *others])}"]


def _has(words: Sequence[str], *options: str) -> bool:
    return _value_of(words, *options) is not None


def _value_of(words: Sequence[str], *options: str) -> str | None:
    """The last value of any of these options. None if none is there."""
    value = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        for option in options:
            if word == option:
                value = following
            elif word.startswith(f"{option}=" if option.startswith("--") else option):
                value = word.removeprefix(option).removeprefix("=")
    return value
