"""From a Plan to a Run: the last things that can refuse a job before anything starts."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

from ... import frameworks
from ...frameworks.base import Framework
from ...hosts.base import SECRET_VARIABLE, Host
from ...hosts.registry import AllHosts
from ...plan.errors import PlanError
from ...plan.model import Plan
from ...plan.rendezvous import MAX_NODES
from ...runs.folder import FolderInUse, jobs_folder
from ...runs.opening import OpenRun, open_run
from ...system import linux
from .availability import missing_variables
from .layout import RankLayout
from .run import Run

# Two pipes, two logs, a pidfd, a kill pipe and two for its probe.
_DESCRIPTORS_EACH = 8
# Logs are opened only when written to, and pidfds are optional.
_DESCRIPTORS_AT_LEAST = 4
_DESCRIPTORS_BESIDE = 40


def prepare(plan: Plan) -> Run:
    framework = frameworks.load(plan.settings.framework)
    plan = framework.adapt(plan)
    linux.fill_standard_descriptors()
    file_limit = linux.raise_file_limit()
    processes = plan.size
    if processes * _DESCRIPTORS_AT_LEAST + _DESCRIPTORS_BESIDE > file_limit[1]:
        raise PlanError(
            f"{processes} processes need up to {processes * _DESCRIPTORS_EACH + _DESCRIPTORS_BESIDE} open files, "
            f"but the hard limit is {file_limit[1]}. Raise it with `ulimit -Hn` or systemd's LimitNOFILE."
        )
    for problem in missing_variables(plan, os.environ):
        raise PlanError(problem)
    layout = RankLayout.alone(plan, framework)
    layout.validate(os.environ)
    if plan.settings.metrics_port:
        _check_metrics_port(*plan.settings.metrics_port)
    cpus, notes = _numa_binding(plan, layout.local_size)
    notes += _check_state_options(plan)
    torchrun_folder = _make_torchrun_folder(plan)
    (job_id, folder, folder_notes), node = _open_own_run(plan)
    notes += folder_notes
    host = AllHosts.claim(plan)
    return Run(
        plan=plan,
        job_id=job_id,
        folder=folder,
        shared_folder=folder.path.parent if node else folder.path,
        node_hint=node,
        secret=_claim_secret(plan, host),
        host=host,
        torchrun_folder=torchrun_folder,
        cpus=cpus,
        file_limit=file_limit,
        notes=[*plan.notes, *notes, *_unused_variables(), *host.warnings(), *_virtual_rank_warning(plan, framework)],
    )


def _check_metrics_port(host: str, port: int) -> None:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise PlanError(f"--metrics-port: cannot listen on {host}, port {port}: {error}") from None


def _check_state_options(plan: Plan) -> list[str]:
    """A folder that cannot be written to would otherwise be found out only when the state is about to be lost."""
    settings = plan.settings
    if settings.keep_state and not settings.probe:
        raise PlanError("--keep-state needs the probe; leave out --no-probe")
    if root := settings.state_dir:
        try:
            os.makedirs(root, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise PlanError(f"--state-dir: cannot write to {root}: {error.strerror}") from None
    return ["--state-copies has no effect on one node"] * (settings.state_copies > 1 and not plan.rendezvous)


def _open_own_run(plan: Plan) -> tuple[OpenRun, int]:
    """Also returns N, if the folder is `node-N`. A node without a rank of its own takes the next that is free."""
    root, rank = plan.settings.run_dir, plan.settings.node_rank
    if root is None or plan.rendezvous is None:
        return open_run(plan.name, root), 0
    has_own_rank = rank is not None and plan.settings.rdzv_backend == "static"
    for node in range(rank or 0, (rank or 0) + MAX_NODES):
        with contextlib.suppress(*[FolderInUse] * (not has_own_rank)):
            return open_run(plan.name, os.path.join(root, f"node-{node}") if node else root), node
    raise PlanError(f"--run-dir: {MAX_NODES} nodes are using {root} already")


def _claim_secret(plan: Plan, host: Host) -> str | None:
    """It leaves the environment, so that the job's own processes do not inherit it."""
    secret = os.environ.pop(SECRET_VARIABLE, None)
    return secret if secret or plan.rendezvous is None else host.shared_secret(jobs_folder().parent)


def _make_torchrun_folder(plan: Plan) -> Path | None:
    """`<log-dir>/<run id>_<random>`, if the user has asked for torchrun's layout."""
    root = plan.settings.log_dir
    if root is None or root == os.devnull:
        return None
    try:
        os.makedirs(root, exist_ok=True)
        prefix = plan.meeting.run_id.replace("/", "_")[:200] + "_"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=os.path.abspath(root)))
    except OSError as error:
        raise PlanError(f"--log-dir: cannot make a folder in {root}: {error.strerror}") from None


def _numa_binding(plan: Plan, ranks: int) -> tuple[list[frozenset[int]], list[str]]:
    if (mode := plan.settings.numa_binding) is None:
        return [], []
    from ...system import devices, numa

    gpus = devices.visible_gpus(devices.installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        if len(gpus) < ranks:
            raise PlanError(f"it binds each rank near its GPU, and there are {len(gpus)} GPUs for {ranks} ranks")
        return numa.cpus_near(mode, gpus, os.sched_getaffinity(0)), []
    except PlanError as error:
        return [], [f"--numa-binding has no effect: {error}"]


def _unused_variables() -> list[str]:
    asked = ("TORCHELASTIC_ENABLE_FILE_TIMER", "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT")
    return [f"{name} has no effect under rankwarden" for name in asked if os.environ.get(name, "0") not in ("", "0")]


def _virtual_rank_warning(plan: Plan, framework: Framework) -> list[str]:
    has_no_effect = plan.settings.virtual_local_rank and "CUDA_VISIBLE_DEVICES" not in framework.fixed_variables
    return [f"--virtual-local-rank has no effect with --framework {plan.settings.framework}"] * has_no_effect
