"""The Plan: everything about a job that is known before it starts."""

import enum
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from . import placeholders
from .settings import Settings


class Kind(str, enum.Enum):
    """Roles start in this order, and stop in reverse."""

    SINK = "sink"
    RPC = "rpc"
    POOL = "pool"
    RANK = "rank"


class OnFailure(str, enum.Enum):
    RESTART_GROUP = "restart-group"
    RESTART_SELF = "restart-self"
    STOP_JOB = "stop-job"
    IGNORE = "ignore"


READY_TIMEOUT = 300.0


class Readiness(Struct, frozen=True):
    check: str
    target: tuple[str, ...]
    timeout: float


class Role(Struct, frozen=True, kw_only=True):
    name: str
    #: Each argument may hold placeholders; see `placeholders.py`.
    command: tuple[str, ...]
    grace: float
    kind: Kind = Kind.RANK
    count: int = 1
    per_rank: int | None = None
    first_node_only: bool = False
    env: Mapping[str, str] = {}
    cwd: str | None = None
    ready: Readiness | None = None
    after: tuple[str, ...] = ()
    stop_signal: int | None = None
    shield: bool = False
    on_failure: OnFailure = OnFailure.RESTART_GROUP
    #: The script that the command runs, if known.
    script: str | None = None

    @property
    def in_group(self) -> bool:
        """The group's roles restart together; sinks stay up across those restarts."""
        return self.kind is not Kind.SINK


class Meeting(Struct, frozen=True):
    """The address and run id that the framework's processes use to connect to each other."""

    run_id: str
    address: str
    #: None for a free port, chosen anew for each attempt.
    port: int | None
    #: The port of the launch line's endpoint, if torchrun would have a store there. A script may name it.
    endpoint_port: int | None = None


class Rendezvous(Struct, frozen=True, kw_only=True):
    """The store through which a job's nodes connect, with the node counts and timeouts for joining."""

    #: `tcp` or `etcd`.
    store: str
    host: str
    port: int
    #: Takes the place of host and port: the first node to come serves the store, and writes beside this file where.
    file: str | None = None
    fewest: int
    most: int
    #: Whether this node serves the TCPStore. With None, the first node to start at that address serves it.
    is_host: bool | None = None
    join_timeout: float = 600.0
    #: How long to wait for the store itself, before the join timeout begins.
    store_timeout: float = 600.0
    #: The join timeout for a job that has run and then lost nodes.
    rejoin_timeout: float = 600.0
    #: How long to wait for more nodes once `fewest` have joined.
    last_call: float = 30.0
    #: For the store's own client: TLS files and the like.
    options: Mapping[str, str] = {}

    @property
    def endpoint(self) -> str:
        return self.file or (f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}")


class Plan(Struct, frozen=True, kw_only=True):
    name: str
    settings: Settings
    #: In the order that the user wrote them.
    roles: tuple[Role, ...]
    #: In start order. The roles of one stage start and stop together.
    stages: tuple[tuple[Role, ...], ...]
    meeting: Meeting
    #: None for a job on one node.
    rendezvous: Rendezvous | None = None
    stop_signals: frozenset[int]
    #: The job file's folder; None for `run`.
    folder: str | None = None
    #: Warnings about the user's input that do not stop the job from running.
    notes: tuple[str, ...] = ()

    def role(self, name: str) -> Role:
        return next(role for role in self.roles if role.name == name)

    @property
    def size(self) -> int:
        """The number of processes launched on this node."""
        return sum(role.count for role in self.roles)

    def counts(self, first_node: bool = True) -> dict[str, int]:
        """Each role's process count on the first node, or on any other node."""
        here = [role for role in self.roles if first_node or not role.first_node_only]
        ranks = sum(role.count for role in here if role.kind is Kind.RANK)
        counts = {role.name: role.per_rank * ranks if role.per_rank else role.count for role in here}
        return {role.name: counts.get(role.name, 0) for role in self.roles}

    def templates(self) -> Iterator[tuple[str, str]]:
        """Yields (key, text) for each text that may hold placeholders."""
        for role in self.roles:
            ready = role.ready.target if role.ready else ()
            texts: dict[str, Iterable[str]] = {
                "command": role.command,
                "env": role.env.values(),
                "cwd": [role.cwd or ""],
                "ready": ready,
            }
            yield from ((f"roles.{role.name}.{key}", text) for key in texts for text in texts[key])
        for command in self.settings.preflight.commands if self.settings.preflight else ():
            yield from (("preflight", text) for text in command)
        for key, hook in self.settings.hooks.items():
            yield from ((key, text) for text in hook.command)

    @property
    def port_names(self) -> list[str]:
        names = (name for _, template in self.templates() for name in placeholders.names_in(template))
        return sorted({name.removeprefix("port.") for name in names if name.startswith("port.")})
