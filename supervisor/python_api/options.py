"""The options of `launch` and `start`: their types, and how Python's values become those that `Settings` reads."""

import numbers
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Literal, TypedDict

from ..plan.errors import PlanError, suggestion
from ..plan.keys import flag_of, keys_of
from ..plan.settings import Settings, read_flags
from .errors import LaunchError

AnyPath = str | os.PathLike[str]
Duration = float | str | timedelta
Texts = str | Collection[str]
Integers = int | str | Collection[int]
Streams = int | str | Mapping[int, int]


class Options(TypedDict, total=False):
    """The flags of `rankwarden run`, and `env`. None stands for the default."""

    env: Mapping[str, AnyPath | int | None] | None

    name: str | None
    run_dir: AnyPath | None
    grace: Duration | None
    stop_deadline: Duration | None
    kill_timeout: Duration | None
    fatal_exit_codes: Integers | None
    fatal_status: int | None
    on_finish: str | Sequence[AnyPath | int] | Mapping[str, object] | None
    on_event: str | Sequence[AnyPath | int] | Mapping[str, object] | None
    preflight: str | Mapping[str, object] | None
    max_backoff: Duration | None
    hang_timeout: Duration | None
    start_timeout: Duration | None
    hang_warning: Duration | None
    exit_timeout: Duration | None
    keep_state: bool | None
    state_interval: int | Literal["auto", "off"] | None
    state_copies: int | None
    state_dir: AnyPath | None
    probe: bool | None
    start: Literal["auto", "warm", "cold"] | None
    preload: Texts | None
    loader_start: Literal["script", "pool", "spawn", "forkserver"] | None
    ranks_store: Literal["launcher", "rank0"] | None
    keep_shm: Texts | None
    framework: str | None
    label: bool | None
    log_format: Literal["console", "json"] | None
    log_max_size: int | str | None
    log_backups: int | None
    log_attempts: int | None
    metrics_port: int | str | tuple[str, int] | None
    cgroup: bool | None
    node_timeout: Duration | None
    on_node_stop: Literal["stop", "wait"] | None
    warning_signal: int | str | None
    max_requeues: int | None

    nproc_per_node: int | str | None
    max_restarts: int | None
    shutdown_timeout: Duration | None
    signals_to_handle: str | Collection[str | signal.Signals] | None
    module: bool | None
    no_python: bool | None
    run_path: bool | None
    role: str | None
    log_dir: AnyPath | None
    redirects: Streams | None
    tee: Streams | None
    local_ranks_filter: Integers | None
    duplicate_stdout_filters: Texts | None
    duplicate_stderr_filters: Texts | None
    numa_binding: Literal["node", "socket", "exclusive", "core-complex"] | None
    virtual_local_rank: bool | None
    nnodes: int | str | tuple[int, int] | None
    node_rank: int | None
    standalone: bool | None
    master_addr: str | None
    master_port: int | None
    local_addr: str | None
    rdzv_backend: str | None
    rdzv_endpoint: AnyPath | tuple[str, int] | None
    rdzv_id: str | int | None
    rdzv_conf: str | Mapping[str, object] | None
    event_log_handler: str | None
    monitor_interval: Duration | None
    start_method: Literal["spawn", "fork", "forkserver"] | None
    logs_specs: str | None


#: A service's messages to systemd are the caller's to send.
_NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


def flags_of(options: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, object]:
    """The options as `read_flags` takes them, each checked by itself."""
    known = [name for name in keys_of(Settings) if name != "detach"]
    for name in options:
        if name == "detach":
            raise TypeError("detach is not an option here: rankwarden.start returns while the job runs")
        if name not in known:
            raise TypeError(f"{name!r} is not an option. {suggestion(name, [*known, 'env'])}")
    flags = {name: _spelt(name, plain(value)) for name, value in options.items() if value is not None}
    try:
        read_flags(flags, environ)
    except PlanError as error:
        raise refusal(str(error)) from None
    return flags


def environment_with(changes: object) -> dict[str, str]:
    if not isinstance(changes, Mapping | None):
        raise TypeError(f"env must be a dict of variables, not {type(changes).__name__}")
    environ = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    for name, value in (changes or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise LaunchError(f"env: {name!r} cannot be the name of a variable")
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = word_of(value, f"env[{name!r}]")
    return environ


def word_of(value: object, what: str) -> str:
    """An argument of a script, or a variable's value."""
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | numbers.Real):
        raise TypeError(f"{what} must be text, a path or a number, not {type(value).__name__}")
    if "\0" in str(value):
        raise LaunchError(f"{what} has a NUL character")
    return "".join(value) if isinstance(value, str) else str(value)


def refusal(message: str) -> LaunchError:
    """With the flags in the message spelt as options."""
    names = {flag_of(name): name for name in keys_of(Settings)} | {"--no-probe": "probe=False"}
    return LaunchError(re.sub(r"(?<![\w'/-])--[a-z-]+", lambda flag: names.get(flag[0], flag[0]), message))


def plain(value: object) -> object:
    """As a job file would have it."""
    match value:
        case bool() | None:
            return value
        case str():
            # The text itself, also of an enum's member.
            return "".join(value)
        case signal.Signals():
            return value.name
        case bytes() | os.PathLike():
            return os.fsdecode(value)
        case timedelta():
            return value.total_seconds() if value.microseconds else int(value.total_seconds())
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
        case Mapping():
            return {str(plain(key)): plain(item) for key, item in value.items()}
        case Collection():
            return [plain(item) for item in value]
    return value


def _spelt(name: str, value: object) -> object:
    """For the options whose readers take only text."""
    match name, value:
        case "nnodes", [fewest, most]:
            return f"{fewest}:{most}"
        case "rdzv_endpoint" | "metrics_port", [str(host), port]:
            return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
        case "redirects" | "tee", dict(by_rank):
            return ",".join(f"{rank}:{streams}" for rank, streams in by_rank.items()) or 0
        case "rdzv_id", int():
            return str(value)
    return value
