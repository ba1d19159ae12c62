"""What the variables of Kubeflow, Volcano and LeaderWorkerSet say about a job's pods, for `--nnodes auto`."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ...plan import values as v
from ...plan.errors import PlanError
from ...plan.settings import Settings

T = TypeVar("T")


class Pods(NamedTuple):
    #: The variable that says how many there are.
    source: str
    nodes: tuple[int, int]
    #: This pod's, from 0.
    number: int | None
    first: str | None
    port: int | None


def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Fills in only what the user has left out."""
    if settings.nnodes != v.AUTO_NODES:
        return settings
    if (pods := _pods(environ)) is None:
        if "JOB_COMPLETION_INDEX" in environ:
            raise PlanError("--nnodes auto: an Indexed Job does not tell its pods how many they are; give the number")
        return settings
    settings = replace(settings, nnodes=pods.nodes)
    if pods.nodes == (1, 1):
        return settings
    if settings.node_rank is None:
        if pods.number is None and settings.rdzv_backend == "static":
            raise PlanError(f"--nnodes auto: {pods.source} is set, but no variable numbers this pod; give --node-rank")
        settings = replace(settings, node_rank=pods.number)
    if settings.rdzv_endpoint or settings.rdzv_backend.startswith("etcd"):
        return settings
    first, port = settings.master_addr or pods.first, settings.master_port or pods.port
    if first is None:
        raise PlanError(f"--nnodes auto: {pods.source} is set, but no variable names the first pod; give --master-addr")
    if settings.rdzv_backend == "static":
        return replace(settings, master_addr=first, master_port=port)
    return replace(settings, rdzv_endpoint=(first, port), master_addr=None, master_port=None)


def warnings(settings: Settings, environ: Mapping[str, str]) -> list[str]:
    if settings.nnodes in (None, (1, 1)) and not settings.standalone and not _is_under_a_launcher(environ):
        with contextlib.suppress(PlanError):
            if (pods := _pods(environ)) and pods.nodes[1] > 1:
                return [
                    f"{pods.source} says that there are {pods.nodes[1]} nodes, but this one runs a job of its own. "
                    "For one job, give --nnodes auto. --standalone turns this warning off"
                ]
    return []


def _pods(environ: Mapping[str, str]) -> Pods | None:
    def read(name: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(environ[name]) if environ.get(name) else None
        except PlanError as error:
            raise PlanError(f"--nnodes auto: {name}: {error}") from None

    def count(text: str) -> int:
        return v.integer(text, 1)

    port = read("MASTER_PORT", lambda text: v.integer(text, 1, 65535))
    # Kubeflow's other PET_ variables are in the settings already.
    if (nodes := read("PET_NNODES", v.node_range)) and nodes != v.AUTO_NODES:
        return Pods("PET_NNODES", nodes, read("RANK", v.integer), read("MASTER_ADDR", v.address), port)
    if size := read("LWS_GROUP_SIZE", count):
        index, first = read("LWS_WORKER_INDEX", v.integer), read("LWS_LEADER_ADDRESS", v.address)
        return Pods("LWS_GROUP_SIZE", (size, size), index, first, port)
    # Volcano's pytorch plug-in, and a PyTorchJob of an old release. These count pods.
    counts_pods = environ.get("MASTER_ADDR") and environ.get("RANK") and not _is_under_a_launcher(environ)
    if counts_pods and (size := read("WORLD_SIZE", count)):
        return Pods("WORLD_SIZE", (size, size), read("RANK", v.integer), read("MASTER_ADDR", v.address), port)
    return _volcano_tasks(environ, port)


def _volcano_tasks(environ: Mapping[str, str], port: int | None) -> Pods | None:
    """From its `svc` plug-in, which lists each task's pods."""
    lists = [name for name in environ if re.fullmatch("VC_.+_HOSTS", name) and environ[name]]
    lists.sort(key=lambda name: (name != "VC_MASTER_HOSTS", name))
    if not (hosts := [host.strip() for name in lists for host in environ[name].split(",")]):
        return None
    names = [host.partition(".")[0] for host in hosts]
    index = names.index(environ["HOSTNAME"]) if environ.get("HOSTNAME") in names else None
    if len(lists) == 1 and re.fullmatch("[0-9]{1,9}", in_task := environ.get("VC_TASK_INDEX", "")):
        index = int(in_task)
    return Pods(" with ".join(lists), (len(hosts), len(hosts)), index, hosts[0], port)


def _is_under_a_launcher(environ: Mapping[str, str]) -> bool:
    """Then RANK and WORLD_SIZE count processes."""
    return "LOCAL_RANK" in environ
