"""The job-wide settings: each is a flag of `run` and `up`, and a key of the job file."""

import os
import signal
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Struct

from . import values as v
from .commands import HOOK, Hook
from .errors import PlanError
from .keys import Key, flag_of, keys_of
from .preflight import PREFLIGHT, Preflight

#: One for each module there, so that a new module is all that a new framework takes.
FRAMEWORKS = tuple(
    name.removesuffix(".py").replace("_", "-")
    for name in sorted(os.listdir(os.path.join(os.path.dirname(os.path.dirname(__file__)), "frameworks")))
    if name.endswith(".py") and name not in ("__init__.py", "base.py")
)


def _torchrun(reader: v.Reader, help: str, short_flag: str | None = None, script_only: bool = False) -> Key:
    return Key(reader, help, short_flag, torchrun=True, script_only=script_only)


class Settings(Struct, frozen=True, kw_only=True):
    name: Annotated[str | None, Key(v.TEXT, "The job's name. Default: the script's or file's stem.")] = None
    run_dir: Annotated[
        str | None,
        Key(v.FOLDER, "Folder for the logs and the result. Default: a new one in ~/.local/state/rankwarden."),
    ] = None
    detach: Annotated[
        bool,
        Key(v.SWITCH, "Run in the background: print the job's id once it has started, and return.", flag_only=True),
    ] = False
    grace: Annotated[
        float, Key(v.DURATION, "Time to save and exit after a stop signal, before SIGKILL. Default: 30s.")
    ] = 30.0
    stop_deadline: Annotated[
        float | None,
        Key(v.POSITIVE_DURATION, "The longest that a whole stop may take. Default: what Slurm or Kubernetes allows."),
    ] = None
    kill_timeout: Annotated[
        float,
        Key(v.POSITIVE_DURATION, "Give up on a process that is still there this long after SIGKILL. Default: 30s."),
    ] = 30.0
    fatal_exit_codes: Annotated[
        tuple[int, ...], Key(v.list_of(v.integer_in(1, 255, "CODE")), "Never restart after these exit codes.")
    ] = ()
    fatal_status: Annotated[
        int | None, Key(v.integer_in(1, 255, "CODE"), "Exit with this code after a fatal exit code.")
    ] = None
    on_finish: Annotated[Hook | None, Key(HOOK, "A command to run when the job is over.")] = None
    on_event: Annotated[
        Hook | None, Key(HOOK, "A command to run when the job starts, fails, restarts, stalls or ends. JSON on stdin.")
    ] = None
    preflight: Annotated[
        Preflight | None, Key(PREFLIGHT, "Check each node before every start, such as shm=8G,gpus=8.")
    ] = None
    max_backoff: Annotated[float, Key(v.DURATION, "The longest wait before a restart. Default: 10s.")] = 10.0
    hang_timeout: Annotated[
        float | None,
        Key(v.POSITIVE_DURATION, "Count it as a failure if training stands still for this long. Default: only warn."),
    ] = None
    start_timeout: Annotated[
        float | None,
        Key(
            v.POSITIVE_DURATION, "Count it as a failure if training has not begun after this long. Default: only warn."
        ),
    ] = None
    hang_warning: Annotated[
        float, Key(v.DURATION, "Wait at least this long before warning of a hang; 0 for no warning. Default: 20s.")
    ] = 20.0
    exit_timeout: Annotated[
        float | None, Key(v.POSITIVE_DURATION, "Kill a rank that is still there this long after its script has ended.")
    ] = None
    keep_state: Annotated[
        bool,
        Key(
            v.SWITCH,
            "After a failure, resume a Transformers or Lightning Trainer from memory, at the step it had reached.",
        ),
    ] = False
    #: None for `auto`, and 0 for `off`.
    state_interval: Annotated[
        int | None,
        Key(v.INTERVAL, "Steps between copies of the training state. Default: auto, which costs under 2% of the time."),
    ] = None
    state_copies: Annotated[
        int,
        Key(
            v.integer_in(1, 8),
            "Nodes that hold each rank's training state. With 2, it survives a lost node. Default: 1.",
        ),
    ] = 1
    state_dir: Annotated[
        str | None, Key(v.FOLDER, "Write the training state here when the job is stopped or fails, and resume from it.")
    ] = None
    probe: Annotated[
        bool, Key(v.SWITCH, "Load a small module into each rank, to find hangs and protect checkpoints. Default: on.")
    ] = True
    start: Annotated[
        str,
        Key(
            v.one_of("auto", "warm", "cold"),
            "warm imports the libraries once for all ranks; cold, in each. Default: auto, warm where it is safe.",
        ),
    ] = "auto"
    preload: Annotated[tuple[str, ...], Key(v.list_of(v.MODULE), "More modules to import once for all ranks.")] = ()
    loader_start: Annotated[
        str,
        Key(
            v.one_of("script", "pool", "spawn", "forkserver"),
            "How DataLoader workers start; pool has rankwarden start them. Default: as the script says.",
        ),
    ] = "script"
    ranks_store: Annotated[
        str, Key(v.one_of("launcher", "rank0"), "Who serves torch's TCPStore at MASTER_PORT. Default: launcher.")
    ] = "launcher"
    keep_shm: Annotated[
        tuple[str, ...], Key(v.list_of(v.TEXT), "Never remove names in /dev/shm that match these patterns.")
    ] = ()
    framework: Annotated[
        str, Key(v.one_of(*FRAMEWORKS), "The framework whose environment variables are set. Default: torch.")
    ] = "torch"
    label: Annotated[
        bool | None, Key(v.SWITCH, "Prefix lines with role and rank. Default: on a terminal, and for `up`.")
    ] = None
    log_format: Annotated[
        str, Key(v.one_of("console", "json"), "The form of rankwarden's own messages, on stderr.")
    ] = "console"
    log_max_size: Annotated[int, Key(v.SIZE, "Rotate a log file at this size. Default: 64M.")] = 64 * 2**20
    log_backups: Annotated[int, Key(v.integer_in(0, 1000), "Rotated files to keep for each stream. Default: 3.")] = 3
    log_attempts: Annotated[
        int,
        Key(v.integer_in(1, 10**9), "Keep the logs of the first start and of this many latest restarts. Default: 100."),
    ] = 100
    metrics_port: Annotated[
        tuple[str, int] | None,
        Key(v.LISTENING_ADDRESS, "Serve Prometheus metrics, on loopback unless an address is given."),
    ] = None
    cgroup: Annotated[bool, Key(v.SWITCH, "Put the job in a cgroup where one can be made. Default: on.")] = True

    node_timeout: Annotated[
        float, Key(v.POSITIVE_DURATION, "A node that is silent for this long is lost. Default: 15s.")
    ] = 15.0
    on_node_stop: Annotated[
        str,
        Key(
            v.one_of("stop", "wait"),
            "After SIGTERM to one node: stop the job, or wait for a replacement. Default: stop.",
        ),
    ] = "stop"
    warning_signal: Annotated[
        int, Key(v.SIGNAL, "The signal that sbatch --signal sends before the time limit. Default: USR1.")
    ] = int(signal.SIGUSR1)
    max_requeues: Annotated[int, Key(v.INTEGER, "Requeue the Slurm job at most this many times. Default: 100.")] = 100
    nproc_per_node: Annotated[
        int | str | None, _torchrun(v.COUNT, "Ranks on this node; gpu gives one for each GPU. Default: 1.")
    ] = None
    max_restarts: Annotated[
        int, _torchrun(v.LARGE_INTEGER, "After a failure, restart all ranks, up to this many times. Default: 0.")
    ] = 0
    shutdown_timeout: Annotated[None, Key(v.DURATION, "The same as --grace.", torchrun=True, alias_of="grace")] = None
    signals_to_handle: Annotated[
        tuple[str, ...],
        _torchrun(v.list_of(v.TEXT), "Signals that stop the job, beside TERM, INT, HUP, QUIT."),
    ] = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    module: Annotated[bool, _torchrun(v.SWITCH, "SCRIPT is a module, as in `python -m`.", "-m", True)] = False
    no_python: Annotated[bool, _torchrun(v.SWITCH, "SCRIPT is a program; run it directly.", None, True)] = False
    run_path: Annotated[bool, _torchrun(v.SWITCH, "Run SCRIPT in rankwarden's Python.", None, True)] = False
    role: Annotated[str, _torchrun(v.TEXT, "The ranks' role name. Default: default.", None, True)] = "default"
    log_dir: Annotated[str | None, _torchrun(v.FOLDER, "Also keep logs here, in torchrun's layout.")] = None
    redirects: Annotated[
        v.StreamChoice,
        _torchrun(v.STREAMS, "Send output to files alone: 1 stdout, 2 stderr, 3 both, or by rank as 0:1,1:3.", "-r"),
    ] = v.StreamChoice()
    tee: Annotated[v.StreamChoice, _torchrun(v.STREAMS, "As --redirects, but also to the console.", "-t")] = (
        v.StreamChoice()
    )
    local_ranks_filter: Annotated[
        tuple[int, ...], _torchrun(v.list_of(v.SIGNED_INTEGER), "Show only these local ranks on the console.")
    ] = ()
    duplicate_stdout_filters: Annotated[
        tuple[str, ...], _torchrun(v.SUBSTRINGS, "With --tee, copy matching lines to filtered_stdout.log.")
    ] = ()
    duplicate_stderr_filters: Annotated[
        tuple[str, ...], _torchrun(v.SUBSTRINGS, "With --tee, copy matching lines to filtered_stderr.log.")
    ] = ()
    numa_binding: Annotated[
        str | None,
        _torchrun(v.one_of("node", "socket", "exclusive", "core-complex"), "Bind each rank near its GPU."),
    ] = None
    virtual_local_rank: Annotated[bool, _torchrun(v.SWITCH, "Give each rank LOCAL_RANK=0 and one visible GPU.")] = False
    nnodes: Annotated[
        tuple[int, int] | None, _torchrun(v.NODE_RANGE, "Nodes in the job; `auto` asks the scheduler. Default: 1.")
    ] = None
    node_rank: Annotated[int | None, _torchrun(v.INTEGER, "This node's place among the nodes, from 0.")] = None
    standalone: Annotated[bool, _torchrun(v.SWITCH, "One node, a free port and a random run id.")] = False
    master_addr: Annotated[str | None, _torchrun(v.ADDRESS, "The first node's address, for --rdzv-backend static.")] = (
        None
    )
    master_port: Annotated[
        int | None, _torchrun(v.integer_in(0, 65535, "PORT"), "Where the nodes meet; on one node, MASTER_PORT.")
    ] = None
    local_addr: Annotated[str | None, _torchrun(v.ADDRESS, "The address that this node advertises.")] = None
    rdzv_backend: Annotated[str, _torchrun(v.WORD, "static, c10d, etcd or etcd-v2. Default: static.")] = "static"
    rdzv_endpoint: Annotated[tuple[str, int | None] | None, _torchrun(v.ENDPOINT, "Where nodes meet.")] = None
    rdzv_id: Annotated[str | None, _torchrun(v.TEXT, "The job's id among the nodes, and TORCHELASTIC_RUN_ID.")] = None
    rdzv_conf: Annotated[Mapping[str, str], _torchrun(v.PAIRS, "How nodes meet, such as join_timeout=600.")] = {}
    event_log_handler: Annotated[str, _torchrun(v.WORD, "`console` is the same as --log-format json.")] = "null"
    monitor_interval: Annotated[float | None, _torchrun(v.DURATION, "No effect: nothing is polled.")] = None
    start_method: Annotated[
        str | None, _torchrun(v.one_of("spawn", "fork", "forkserver"), "No effect.", None, True)
    ] = None
    logs_specs: Annotated[str, _torchrun(v.WORD, "No effect: plug-ins are not loaded.")] = "default"

    @property
    def hooks(self) -> dict[str, Hook]:
        """Those that are given, by key."""
        return {key: hook for key, hook in (("on_finish", self.on_finish), ("on_event", self.on_event)) if hook}


#: The two torchrun flags that have no PET_ variable.
_NO_FALLBACK = ("logs_specs", "numa_binding")


def read_flags(flags: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, Any]:
    """The settings given on the command line, with torchrun's environment variables as fallbacks."""
    keys = keys_of(Settings)
    given: list[tuple[str, str, object]] = []
    for name, key in keys.items():
        variable = f"PET_{name.upper()}"
        if name == "shutdown_timeout" and not environ.get(variable):
            variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        overridden = any(flags.get(spelling) is not None for spelling in (name, key.alias_of or name))
        if key.torchrun and name not in _NO_FALLBACK and environ.get(variable) and not overridden:
            given.append((name, variable, environ[variable]))
    given += [(name, flag_of(name), value) for name, value in flags.items() if value is not None]

    found: dict[str, Any] = {}
    errors: dict[str, str] = {}
    for name, origin, raw in given:
        try:
            value = keys[name].reader.read(raw)
        except PlanError as error:
            errors[name] = f"{origin}: {error}"
            continue
        target = keys[name].alias_of or name
        if found.setdefault(target, value) != value:
            raise PlanError(f"{flag_of(target)} and its other name disagree; give only one of them")
    for name in errors:
        if name not in _never_read(found):
            raise PlanError(errors[name])
    return found


def _never_read(found: Mapping[str, Any]) -> tuple[str, ...]:
    """The flags whose values torchrun does not look at beside these, so that launch lines get away with any."""
    if found.get("standalone"):
        return "node_rank", "master_port", "rdzv_endpoint"
    if found.get("rdzv_backend", "static") != "static":
        return "node_rank", "master_port"
    if found.get("rdzv_endpoint"):
        return ("master_port",)
    return ("node_rank",) if found.get("nnodes", (1, 1)) == (1, 1) and "master_port" not in found else ()
