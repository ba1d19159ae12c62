"""What a framework module provides."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..core.records.evidence import Complaint
from ..core.records.stacks import Frame
from ..plan.model import READY_TIMEOUT, Kind, Plan, Readiness, Role
from ..plan.stages import order_stages


class Endpoint(Struct, frozen=True):
    """The address and port on which one member of the world listens."""

    role: Role
    address: str
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


class Seat(Struct, frozen=True, kw_only=True):
    """One member's ranks and addresses in the framework's world, for one attempt."""

    role: Role
    attempt: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    role_rank: int
    role_world_size: int
    node: int = 0
    nodes: int = 1
    master_address: str
    master_port: int
    launcher_serves_store: bool = False
    #: The network interface that reaches the other nodes, if the host name cannot be used to find it.
    interface: str | None = None
    #: Every member's endpoint, by rank. Empty unless `Framework.members_listen` is set.
    world: tuple[Endpoint, ...] = ()
    error_file: str


class Framework(Struct, frozen=True, kw_only=True):
    #: The kinds of role that share one RANK and WORLD_SIZE.
    world: tuple[Kind, ...] = (Kind.RANK,)
    #: Its members meet through a TCPStore, which the launcher can serve.
    has_store: bool = False
    #: Each member needs a port of its own, which all the others know.
    members_listen: bool = False
    #: An rpc role with no `ready` of its own is ready once its port accepts connections.
    servers_gate_ranks: bool = False
    #: Its rpc roles run native code that never returns, so being killed is their normal way to end.
    servers_never_return: bool = False
    #: For ranks that a launcher such as mpirun starts: the variables that may hold their rank.
    inner_rank_variables: tuple[str, ...] = ()
    #: For a framework whose native handler swallows SIGTERM: the classes through which a script hears of the signal. If
    #: the script has no instance of one, the probe unwinds it as on any other SIGTERM.
    preemption_listeners: tuple[str, ...] = ()
    #: Returns one member's environment variables, given those that it would inherit.
    environment: Callable[[Plan, Seat, Mapping[str, str]], dict[str, str]]
    #: Not inherited by processes outside the world, which would otherwise act as members.
    member_variables: tuple[str, ...] = ()
    #: A role's `env` overrides the framework's variables, except these.
    fixed_variables: tuple[str, ...] = ()
    #: Patterns of errors that mean a peer has gone, or was too late. A process that raises one is a victim, not the
    #: culprit.
    peer_gone: tuple[str, ...] = ()
    peer_late: tuple[str, ...] = ()
    #: Matches an error of the process's own device, after which none of its collectives can work.
    device_fault: str | None = None
    #: Matches what a watchdog prints as it ends a process, whether that is the culprit or a victim.
    watchdog: str | None = None
    #: Matches `file:function` of the innermost frame of a rank that is waiting in a collective.
    collective_frame: str | None = None
    #: The same, for a wait that never ends once a peer has died. Such a rank is killed before its grace is over.
    futile_frame: str | None = None
    #: Matches the error about a dead data-loading worker; its groups are the pid and what happened.
    worker_error: str | None = None

    def complaint_in(self, text: str) -> Complaint | None:
        for complaint, patterns in ((Complaint.PEER_LATE, self.peer_late), (Complaint.PEER_GONE, self.peer_gone)):
            if any(re.search(pattern, text) for pattern in patterns):
                return complaint
        return None

    def device_fault_in(self, text: str) -> re.Match[str] | None:
        return re.search(self.device_fault, text) if self.device_fault else None

    def shows_a_watchdog(self, text: str) -> bool:
        return bool(self.watchdog and re.search(self.watchdog, text))

    def is_in_collective(self, stack: Sequence[Frame]) -> bool:
        return _ends_in(stack, self.collective_frame)

    def waits_in_vain(self, stack: Sequence[Frame]) -> bool:
        return _ends_in(stack, self.futile_frame)

    def adapt(self, plan: Plan) -> Plan:
        if not self.servers_gate_ranks:
            return plan
        listening = Readiness("tcp", ("${endpoint}",), READY_TIMEOUT)
        roles = tuple(replace(r, ready=r.ready or listening) if r.kind is Kind.RPC else r for r in plan.roles)
        return replace(plan, roles=roles, stages=order_stages(roles))

    def lost_workers(self, text: str) -> list[tuple[int, str]]:
        return [(int(pid), how) for pid, how in re.findall(self.worker_error, text)] if self.worker_error else []


def thread_limit(seat: Seat, inherited: Mapping[str, str]) -> dict[str, str]:
    """Sets OMP_NUM_THREADS to 1 by default, or each of a node's processes would start a thread for every core."""
    return {"OMP_NUM_THREADS": inherited.get("OMP_NUM_THREADS", "1")} if seat.local_world_size > 1 else {}


def _ends_in(stack: Sequence[Frame], pattern: str | None) -> bool:
    return bool(pattern and stack and re.search(pattern, f"{stack[-1].file}:{stack[-1].function}"))
