"""Who serves the ranks' store at MASTER_PORT, and the listening socket when we do."""

import functools
import importlib.util
import os
import socket

from ...frameworks.base import Framework
from ...plan.model import Plan
from ...system import shortage


class StorePort:
    def __init__(self, plan: Plan, framework: Framework) -> None:
        #: False leaves the port to rank 0.
        self.is_wanted = _should_serve(plan, framework)
        #: The attempt's socket, if this node serves its store.
        self.listener: socket.socket | None = None
        self.number = 0
        self._next: socket.socket | None = None

    @property
    def is_reserved(self) -> bool:
        return self._next is not None

    def reserve(self, port: int) -> None:
        """Listen for the next attempt, so that no other program takes the port and no rank finds it closed."""
        if self.is_wanted:
            self._next = shortage.with_spare_descriptor(functools.partial(_listen, port))

    def end_attempt(self) -> None:
        if self.listener:
            # The server has a copy of the socket, which would go on listening.
            self.listener.shutdown(socket.SHUT_RDWR)
            self.listener.close()
        self.listener, self.number = None, 0

    def begin_attempt(self, serves: bool) -> None:
        reserved, self._next = self._next, None
        if reserved and serves:
            self.listener, self.number = reserved, reserved.getsockname()[1]
        elif reserved:
            reserved.close()

    def leave_to_rank_0(self) -> None:
        """From the next attempt on."""
        self.is_wanted = False


def is_python(program: str) -> bool:
    return os.path.basename(program).startswith("python")


def _should_serve(plan: Plan, framework: Framework) -> bool:
    settings, members = plan.settings, [role for role in plan.roles if role.kind in framework.world]
    if not framework.has_store or settings.ranks_store == "rank0" or any("MASTER_PORT" in r.env for r in members):
        return False
    is_static = settings.rdzv_backend == "static" and (plan.rendezvous or plan.meeting.port)
    if os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1" and not is_static:
        return False
    return any(is_python(role.command[0]) for role in members) or importlib.util.find_spec("torch") is not None


def _listen(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, backlog=2**16, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=2**16)
