"""From torchrun's flags for several nodes to a Rendezvous."""

import os
from typing import Any

from . import values as v
from .errors import PlanError, suggestion
from .model import Rendezvous
from .settings import Settings

MAX_NODES = 4096
#: With a shorter timeout, a busy node would be declared lost. It is also etcd's shortest lease.
MIN_NODE_TIMEOUT = 2.0
_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
#: torchrun's defaults.
_JOIN_TIMEOUT, _STATIC_TIMEOUT, _READ_TIMEOUT, _KEEP_ALIVE_INTERVAL, _KEEP_ALIVE_ATTEMPTS = 600.0, 900.0, 60.0, 5.0, 3

#: torch's two etcd back ends spell these differently.
_ETCD_FILES = {"ca_cert": "ca", "cacert": "ca", "ssl_cert": "cert", "cert": "cert", "ssl_cert_key": "key", "key": "key"}
_ETCD_OPTIONS = ("protocol", "etcd_prefix")
_ANY, _DYNAMIC, _ETCD = ("static", "c10d", "etcd"), ("c10d", "etcd"), ("etcd",)
#: How to read each key of --rdzv-conf, and the back ends that use it.
_KEYS = {
    "timeout": (v.positive_duration, _ANY),
    "join_timeout": (v.positive_duration, _ANY),
    "rejoin_timeout": (v.positive_duration, _ANY),
    "last_call_timeout": (v.duration, _ANY),
    "read_timeout": (v.positive_duration, _DYNAMIC),
    "keep_alive_interval": (v.duration, _DYNAMIC),
    "keep_alive_max_attempt": (v.integer, _DYNAMIC),
    "is_host": (v.switch, ("c10d",)),
    "store_type": (v.one_of("tcp", "file").read, ("c10d",)),
    "protocol": (v.one_of("http", "https").read, _ETCD),
    "etcd_prefix": (v.text, _ETCD),
    **dict.fromkeys(_ETCD_FILES, (v.text, _ETCD)),
    **dict.fromkeys(("close_timeout", "heartbeat_timeout", "rank"), (v.text, ())),
}


def is_on_one_node(settings: Settings) -> bool:
    """Also true of a range from 1 whose store no other node could find."""
    fewest, most = settings.nnodes or (1, 1)
    has_any_port = settings.rdzv_endpoint is not None and settings.rdzv_endpoint[1] == 0
    is_a_file = _family_of(settings) == "c10d" and settings.rdzv_conf.get("store_type", "").lower() == "file"
    has_any_file = is_a_file and settings.rdzv_endpoint is None
    return most == 1 or (fewest == 1 and (settings.standalone or has_any_port or has_any_file))


def rendezvous_of(settings: Settings) -> tuple[Rendezvous | None, list[str]]:
    """Returns the Rendezvous, or None for a job on one node, and warnings about the flags."""
    if is_on_one_node(settings):
        return None, []
    fewest, most = settings.nnodes or (1, 1)
    if fewest > MAX_NODES:
        raise PlanError(f"--nnodes: the limit is {MAX_NODES}")
    if settings.standalone:
        raise PlanError("--standalone is for one node, and --nnodes asks for more; give only one of them")
    if settings.node_timeout < MIN_NODE_TIMEOUT:
        raise PlanError(f"--node-timeout: the least is {MIN_NODE_TIMEOUT:g} s")
    backend, (conf, notes) = _family_of(settings), _read_conf(settings)
    if backend == "static" and (node_rank := settings.node_rank or 0) >= most:
        raise PlanError(f"--node-rank: a job on {most} nodes has no node {node_rank}; they count from 0")
    if backend == "etcd" and not settings.rdzv_id:
        notes.append("without an --rdzv-id, nothing keeps this job apart from others on that etcd server")
    if (settings.rdzv_endpoint or backend != "static") and (settings.master_addr or settings.master_port):
        notes.append("--master-addr and --master-port have no effect: the nodes meet at --rdzv-endpoint")
    host, port, file = _meeting_place(settings, conf.get("store_type") == "file")
    rendezvous = Rendezvous(
        store="etcd" if backend == "etcd" else "tcp",
        host=host,
        port=port,
        file=file,
        fewest=fewest,
        most=min(most, MAX_NODES),
        is_host=not settings.node_rank if backend == "static" else conf.get("is_host"),
        options=_etcd_options(conf),
        **_timeouts(backend, conf),
    )
    return rendezvous, notes


def node_timeout_of(settings: Settings) -> float:
    """torchrun's keys for heartbeats can lengthen the default."""
    if is_on_one_node(settings) or settings.node_timeout != Settings().node_timeout:
        return settings.node_timeout
    conf, _ = _read_conf(settings)
    interval = conf.get("keep_alive_interval", _KEEP_ALIVE_INTERVAL)
    silence: float = interval * conf.get("keep_alive_max_attempt", _KEEP_ALIVE_ATTEMPTS)
    return min(max(settings.node_timeout, silence), v.MAX_SECONDS)


def c10d_port(settings: Settings) -> int | None:
    """Where torchrun would serve a c10d store, if the launch line tells."""
    if settings.rdzv_backend != "c10d" or settings.standalone:
        return None
    _, port = settings.rdzv_endpoint or ("", None)
    return _DEFAULT_PORTS["c10d"] if port is None else port or None


def check_host(host: str) -> None:
    if "/" in host:
        raise PlanError(f"--rdzv-endpoint: {v.expected('HOST or HOST:PORT', host)}; a path needs store_type=file")


def _family_of(settings: Settings) -> str:
    return settings.rdzv_backend.removesuffix("-v2")


def _meeting_place(settings: Settings, is_a_file: bool) -> tuple[str, int, str | None]:
    """The host and port, or else the file."""
    host, port = settings.rdzv_endpoint or ("localhost", None)
    if is_a_file:
        if settings.rdzv_endpoint is None:
            raise PlanError("--rdzv-conf store_type=file needs --rdzv-endpoint PATH, a file that every node sees")
        return "", 0, os.path.abspath(host if port is None else f"{host}:{port}")
    check_host(host)
    if settings.rdzv_backend == "static" and settings.rdzv_endpoint is None:
        host, port = settings.master_addr or "127.0.0.1", settings.master_port
    if port == 0:
        raise PlanError("port 0 means any free one, which the other nodes could not know; give a port")
    return host, port or _DEFAULT_PORTS[settings.rdzv_backend], None


def _timeouts(backend: str, conf: dict[str, Any]) -> dict[str, Any]:
    join = conf.get("timeout", _STATIC_TIMEOUT if backend == "static" else _JOIN_TIMEOUT)
    if backend == "c10d":
        # torchrun does not read `timeout` here, so lines carry values of it that would be too short.
        join = max(join, _JOIN_TIMEOUT)
    join = conf.get("join_timeout", join)
    timeouts = {"join_timeout": join, "rejoin_timeout": conf.get("rejoin_timeout", join)}
    timeouts["store_timeout"] = max(join, conf.get("read_timeout", _READ_TIMEOUT * (backend == "c10d")))
    if backend == "static" or "last_call_timeout" in conf:
        # With the static back end, torchrun waits for the most nodes of a range.
        timeouts["last_call"] = conf.get("last_call_timeout", join)
    return timeouts


def _etcd_options(conf: dict[str, Any]) -> dict[str, str]:
    files = {_ETCD_FILES[key]: os.path.abspath(os.path.expanduser(conf[key])) for key in conf if key in _ETCD_FILES}
    options = files | {key: conf[key] for key in conf if key in _ETCD_OPTIONS}
    if files and options.setdefault("protocol", "https") != "https":
        raise PlanError("--rdzv-conf: certificates need protocol=https")
    return options


def _read_conf(settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """As under torchrun, a key that the back end does not use may have any value."""
    conf, notes, backend = {}, [], _family_of(settings)
    for key, value in settings.rdzv_conf.items():
        if key not in _KEYS:
            notes.append(f"--rdzv-conf {key} is not known. {suggestion(key, list(_KEYS))}")
        elif backend not in _KEYS[key][1]:
            notes.append(f"--rdzv-conf {key} has no effect with --rdzv-backend {settings.rdzv_backend}")
        else:
            try:
                # Quotes are left in when the flag comes from a variable or from a list of arguments.
                conf[key] = _KEYS[key][0](value.strip("'\""))
            except PlanError as error:
                if (key, backend) not in (("timeout", "c10d"), ("join_timeout", "static")):
                    raise PlanError(f"--rdzv-conf {key}: {error}") from None
                notes.append(f"--rdzv-conf {key} has no effect: {error}")
    return conf, notes
