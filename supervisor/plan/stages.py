"""Sorts the roles into stages. Stages start in this order and stop in reverse."""

import graphlib
import itertools
from collections.abc import Sequence

from .errors import PlanError, suggestion
from .model import Kind, Role


def order_stages(roles: Sequence[Role]) -> tuple[tuple[Role, ...], ...]:
    """Group the roles by kind, and within a kind by how long their chain of `after` is."""
    by_name = {role.name: role for role in roles}
    kinds = list(Kind)
    for role in roles:
        for name in role.after:
            if name not in by_name:
                hint = suggestion(name, by_name)
                raise PlanError(f"roles.{role.name}.after: there is no role {name!r}. {hint}")
    try:
        ordered = list(graphlib.TopologicalSorter({role.name: role.after for role in roles}).static_order())
    except graphlib.CycleError as error:
        cycle = list(reversed(error.args[1]))
        raise PlanError(
            f"roles.{cycle[0]}.after: these roles wait for each other in a cycle: {' -> '.join(cycle)}. "
            "Remove one of the links."
        ) from None

    depth: dict[str, int] = {}
    for role in map(by_name.__getitem__, ordered):
        earlier = [by_name[name] for name in role.after]
        for other in earlier:
            if kinds.index(other.kind) > kinds.index(role.kind):
                raise PlanError(
                    f"roles.{role.name}.after: a {role.kind.value} role starts before every "
                    f"{other.kind.value} role, so it cannot come after {other.name!r}. "
                    "Remove the link, or change a kind."
                )
        depth[role.name] = max((depth[other.name] + 1 for other in earlier if other.kind is role.kind), default=0)

    def position(role: Role) -> tuple[int, int]:
        return kinds.index(role.kind), depth[role.name]

    return tuple(tuple(stage) for _, stage in itertools.groupby(sorted(roles, key=position), position))
