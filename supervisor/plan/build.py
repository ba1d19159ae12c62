"""Check settings and roles against each other, and make the Plan."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from . import placeholders
from .errors import PlanError
from .model import Meeting, Plan, Rendezvous, Role
from .rendezvous import c10d_port, check_host, is_on_one_node, node_timeout_of, rendezvous_of
from .settings import Settings
from .stages import order_stages
from .values import AUTO_NODES, MAX_PROCESSES, signal_number, word

#: Returns how many devices of a kind (`gpu`, `cpu`, `auto`, ...) this node has.
DeviceCounter = Callable[[str], int]

MAX_PORTS = 256
ALWAYS_STOP = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
_NEVER_STOP = frozenset({signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGSEGV})
_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
_PLACEHOLDERS = {
    "on_finish": placeholders.AT_FINISH,
    "on_event": placeholders.AT_AN_EVENT,
    "preflight": placeholders.BEFORE_START,
}
_LOOPBACK = "127.0.0.1"


def plan_script(
    settings: Settings,
    script: str,
    arguments: Sequence[str],
    *,
    own_python: str,
    environ: Mapping[str, str],
    count_devices: DeviceCounter,
) -> Plan:
    """The plan of `rankwarden run`: one role of ranks."""
    notes = []
    if settings.run_path and (settings.module or settings.no_python):
        notes.append("--run-path overrides --module and --no-python")
        settings = replace(settings, module=False, no_python=False)
    if settings.module and settings.no_python:
        raise PlanError("--module and --no-python exclude each other; give only one of them")
    if not script:
        raise PlanError("the script's name is empty")

    if settings.no_python:
        command = [placeholders.literal(script)]
    else:
        python = own_python if settings.run_path else environ.get("PYTHON_EXEC") or own_python
        command = [placeholders.literal(python), "-u", *["-m"] * settings.module]
        command.append(placeholders.from_torchrun(script))
    role = Role(
        name=settings.role,
        command=(*command, *map(placeholders.from_torchrun, arguments)),
        grace=settings.grace,
        count=resolve_count(settings.nproc_per_node or 1, count_devices, "--nproc-per-node"),
        script=None if settings.no_python or settings.module else command[-1],
    )
    stem = script if settings.module else os.path.splitext(os.path.basename(script.rstrip("/")))[0]
    plan = make_plan(settings.name or stem or "job", settings, [role], notes)
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and environ.get("MASTER_PORT") == str(plan.meeting.port):
        # We run inside a rank, whose launcher has that port. torchrun would share that launcher's store.
        return replace(plan, meeting=replace(plan.meeting, port=None, endpoint_port=plan.meeting.port))
    return plan


def resolve_count(count: int | str, count_devices: DeviceCounter, origin: str) -> int:
    try:
        return count if isinstance(count, int) else count_devices(count)
    except PlanError as error:
        raise PlanError(f"{origin}: {error}") from None


def make_plan(
    name: str, settings: Settings, roles: Sequence[Role], notes: Sequence[str] = (), folder: str | None = None
) -> Plan:
    if settings.nnodes == AUTO_NODES:
        notes = [*notes, "--nnodes auto: no scheduler's variables tell of other nodes here, so the job has one"]
        settings = replace(settings, nnodes=(1, 1))
    plug_in_notes = _check_plug_ins(settings)
    _reject_unsupported(settings)
    settings = replace(settings, node_timeout=node_timeout_of(settings))
    if (total := sum(role.count for role in roles)) > MAX_PROCESSES:
        raise PlanError(f"the job has {total} processes on one node; the limit is {MAX_PROCESSES}")
    if settings.event_log_handler == "console":
        settings = replace(settings, log_format="json")
    rendezvous, rendezvous_notes = rendezvous_of(settings)
    stop_signals, signal_notes = _stop_signals(settings.signals_to_handle)
    plan = Plan(
        folder=folder,
        name=name,
        settings=settings,
        roles=tuple(roles),
        stages=order_stages(roles),
        meeting=_meeting_of_nodes(settings, rendezvous) if rendezvous else _meeting(settings),
        rendezvous=rendezvous,
        stop_signals=stop_signals,
        notes=(
            *notes,
            *plug_in_notes,
            *signal_notes,
            *_without_effect(settings),
            *(rendezvous_notes if rendezvous else _unused_on_one_node(settings)),
        ),
    )
    for where, template in plan.templates():
        try:
            placeholders.check(template, _PLACEHOLDERS.get(where, placeholders.PER_PROCESS))
        except PlanError as error:
            raise PlanError(f"{where}: {error}") from None
    if len(plan.port_names) > MAX_PORTS:
        raise PlanError(f"the job names {len(plan.port_names)} ports; the limit is {MAX_PORTS}")
    return plan


def _check_plug_ins(settings: Settings) -> list[str]:
    """Returns a warning for each plug-in that torchrun would load, and that the job can do without."""
    notes = []
    backend = "c10d" if settings.standalone else settings.rdzv_backend
    for flag, chosen, built_in, group in (
        ("--rdzv-backend", backend, _BACKENDS, "torchrun.handlers" if is_on_one_node(settings) else None),
        ("--logs-specs", settings.logs_specs, ("default",), "torchrun.logs_specs"),
        ("--event-log-handler", settings.event_log_handler, ("null", "console"), None),
    ):
        if chosen in built_in:
            continue
        if group is None or not _is_installed(group, chosen):
            raise PlanError(
                f"{flag}: {chosen!r} is not built in, and rankwarden does not load torchrun plug-ins. "
                f"Choose from: {', '.join(built_in)}."
            )
        notes.append(f"{flag} has no effect: rankwarden does not load torchrun plug-ins")
    return notes


def _is_installed(group: str, name: str) -> bool:
    from importlib.metadata import entry_points

    return any(word(each.name) == name for each in entry_points(group=group))


def _reject_unsupported(settings: Settings) -> None:
    if not settings.probe and (settings.start == "warm" or settings.loader_start != "script"):
        raise PlanError(f"--no-probe rules out {'--start warm' if settings.start == 'warm' else '--loader-start'}")
    if settings.node_rank and settings.nnodes in (None, (1, 1)) and _is_static(settings):
        raise PlanError(f"--node-rank: a job on one node has no node {settings.node_rank}; give --nnodes too")


def _is_static(settings: Settings) -> bool:
    """Whether the user set the ranks' address and port, as with torchrun's static back end."""
    has_address = settings.rdzv_endpoint is not None or settings.master_port is not None
    return settings.rdzv_backend == "static" and has_address and not settings.standalone


def _meeting_of_nodes(settings: Settings, rendezvous: Rendezvous) -> Meeting:
    return Meeting(settings.rdzv_id or "none", _LOOPBACK, None, rendezvous.port if rendezvous.store == "tcp" else None)


def _meeting(settings: Settings) -> Meeting:
    standalone = settings.standalone or (settings.rdzv_backend == "static" and not _is_static(settings))
    run_id = settings.rdzv_id or (_random_uuid() if standalone else "none")
    if not _is_static(settings):
        return Meeting(run_id, settings.local_addr or _LOOPBACK, None, c10d_port(settings))
    address, port = settings.rdzv_endpoint or (settings.master_addr or _LOOPBACK, settings.master_port)
    check_host(address)
    if port is None:
        raise PlanError(f"--rdzv-endpoint: the static back end needs a port, as in {address}:29500")
    return Meeting(run_id, address, port or None)


def _random_uuid() -> str:
    import uuid

    return str(uuid.uuid4())


def _stop_signals(names: Sequence[str]) -> tuple[frozenset[int], list[str]]:
    listed, notes = set(), []
    for name in names:
        try:
            number = signal_number(name)
        except PlanError:
            notes.append(f"--signals-to-handle: {name!r} is not a signal, and is left out")
            continue
        if number in _NEVER_STOP:
            notes.append(f"--signals-to-handle: {name} cannot stop a job in order, and is left out")
        else:
            listed.add(number)
    if unlisted := sorted(ALWAYS_STOP - listed):
        notes.append(f"--signals-to-handle: the job also stops on {', '.join(s.name for s in unlisted)}")
    return frozenset(listed) | ALWAYS_STOP, notes


def _without_effect(settings: Settings) -> list[str]:
    filters = settings.duplicate_stdout_filters or settings.duplicate_stderr_filters
    teed = settings.tee.for_all or settings.tee.by_local_rank
    cold = settings.start == "cold" and settings.loader_start != "pool"
    reasons = {
        "--monitor-interval": settings.monitor_interval is not None and "exits are noticed as they happen",
        "--start-method": settings.start_method and "each rank is a program of its own",
        "--preload": settings.preload and cold and "the start is cold",
        "a --duplicate-*-filters flag": filters and not teed and "only lines chosen by --tee are copied",
    }
    return _no_effect_notes(reasons)


def _unused_on_one_node(settings: Settings) -> list[str]:
    static = _is_static(settings)
    uses_master_flags = static and settings.rdzv_endpoint is None
    one_node = "one node needs no rendezvous"
    overridden = "--rdzv-endpoint overrides it" if static else "the ranks meet on a free port of this node"
    reasons = {
        "--rdzv-conf": settings.rdzv_conf and one_node,
        "--rdzv-backend": settings.rdzv_backend.startswith("etcd") and one_node,
        "--node-rank": settings.node_rank and one_node,
        "--master-addr": settings.master_addr not in (None, _LOOPBACK) and not uses_master_flags and overridden,
        "--master-port": settings.master_port and not uses_master_flags and overridden,
        "--local-addr": settings.local_addr and static and "the static back end sets the address",
    }
    return _no_effect_notes(reasons)


def _no_effect_notes(reasons: Mapping[str, object]) -> list[str]:
    return [f"{flag} has no effect: {reason}" for flag, reason in reasons.items() if reason]
