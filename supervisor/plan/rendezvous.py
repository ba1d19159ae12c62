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

_FIELD_BY_KEY = {
    "timeout": ("join_timeout", v.positive_duration),
    "join_timeout": ("join_timeout", v.positive_duration),
    "rejoin_timeout": ("rejoin_timeout", v.positive_duration),
    "last_call_timeout": ("last_call", v.duration),
    "is_host": ("is_host", v.switch),
}
#: torch's two etcd back ends spell these differently.
_ETCD_FILES = {"ca_cert": "ca", "cacert": "ca", "ssl_cert": "cert", "cert": "cert", "ssl_cert_key": "key", "key": "key"}
_ETCD_OPTIONS = ("protocol", "etcd_prefix")
_IGNORED_KEYS = (
    "read_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "rank",
)


def rendezvous_of(settings: Settings) -> tuple[Rendezvous | None, list[str]]:
    """Returns the Rendezvous, or None for a job on one node, and warnings about the flags."""
    fewest, most = settings.nnodes or (1, 1)
    if most == 1:
        return None, []
    if most > MAX_NODES:
        raise PlanError(f"--nnodes: the limit is {MAX_NODES}")
    if settings.standalone:
        raise PlanError("--standalone is for one node, and --nnodes asks for more; give only one of them")
    if settings.node_timeout < MIN_NODE_TIMEOUT:
        raise PlanError(f"--node-timeout: the least is {MIN_NODE_TIMEOUT:g} s")
    backend = settings.rdzv_backend
    fields, options, notes = _read_conf(settings)
    if backend == "static":
        node_rank = settings.node_rank or 0
        if node_rank >= most:
            raise PlanError(f"--node-rank: a job on {most} nodes has no node {node_rank}; they count from 0")
        fields["is_host"] = node_rank == 0
    elif settings.rdzv_endpoint is None:
        raise PlanError(f"--rdzv-backend {backend} needs --rdzv-endpoint HOST:PORT, the same on every node")
    if backend.startswith("etcd") and not settings.rdzv_id:
        raise PlanError("--rdzv-backend etcd needs an --rdzv-id, which keeps this job apart from others on that server")
    host, port = settings.rdzv_endpoint or (settings.master_addr or "127.0.0.1", settings.master_port)
    if port == 0:
        raise PlanError("port 0 means any free one, which the other nodes could not know; give a port")
    if settings.rdzv_endpoint and (settings.master_addr or settings.master_port):
        notes.append("--master-addr and --master-port have no effect: --rdzv-endpoint overrides them")
    store = "etcd" if backend.startswith("etcd") else "tcp"
    port = port or _DEFAULT_PORTS[backend]
    return Rendezvous(store=store, host=host, port=port, fewest=fewest, most=most, options=options, **fields), notes


def _read_conf(settings: Settings) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    fields: dict[str, Any] = {}
    options: dict[str, str] = {}
    notes = []
    for key, value in settings.rdzv_conf.items():
        try:
            if key in _FIELD_BY_KEY:
                name, read = _FIELD_BY_KEY[key]
                fields[name] = read(value)
            elif key == "store_type" and v.word(value) != "tcp":
                raise PlanError("only tcp is supported")
            elif key in (*_ETCD_FILES, *_ETCD_OPTIONS) and not settings.rdzv_backend.startswith("etcd"):
                raise PlanError("it is for --rdzv-backend etcd")
            elif key in _ETCD_FILES:
                options[_ETCD_FILES[key]] = os.path.abspath(os.path.expanduser(value))
            elif key in _ETCD_OPTIONS:
                options[key] = v.one_of("http", "https").read(value) if key == "protocol" else value
            elif key in _IGNORED_KEYS:
                notes.append(f"--rdzv-conf {key} has no effect: --node-timeout says when a node is lost")
            elif key != "store_type":
                notes.append(
                    f"--rdzv-conf {key} is not known. {suggestion(key, [*_FIELD_BY_KEY, *_ETCD_FILES, *_ETCD_OPTIONS])}"
                )
        except PlanError as error:
            raise PlanError(f"--rdzv-conf {key}: {error}") from None
    if "join_timeout" in fields:
        fields.setdefault("rejoin_timeout", fields["join_timeout"])
    if options.keys() & {"ca", "cert", "key"} and options.setdefault("protocol", "https") != "https":
        raise PlanError("--rdzv-conf: certificates need protocol=https")
    return fields, options, notes
