"""What a framework module provides."""

import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from ..plan.model import Kind, Plan, Role


class Seat(Struct, frozen=True, kw_only=True):
    """One member's place in the framework's world, for one attempt."""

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
    error_file: str


class Framework(Struct, frozen=True, kw_only=True):
    #: The kinds of role that share one RANK and WORLD_SIZE.
    world: tuple[Kind, ...] = (Kind.RANK,)
    #: The variables of one member, given what it would inherit.
    environment: Callable[[Plan, Seat, Mapping[str, str]], dict[str, str]]
    #: These would make a process outside the world think that it is in one, so it does not inherit them.
    member_variables: tuple[str, ...] = ()
    #: A role's `env` overrides the framework's variables, except these.
    fixed_variables: tuple[str, ...] = ()
    #: Errors that only say that a peer has gone away, and so mark a victim.
    peer_errors: tuple[str, ...] = ()

    def is_peer_error(self, text: str) -> bool:
        return any(re.search(pattern, text) for pattern in self.peer_errors)
