"""Each process's number: its RANK in the framework's world, or else its place in its role."""

from collections.abc import Mapping

from ..core.events import UnitId
from ..frameworks.base import Framework, Seat
from ..plan.model import Kind, Plan, Role


class Seating:
    def __init__(self, plan: Plan, framework: Framework) -> None:
        self._plan = plan
        self._framework = framework
        self._first_rank: dict[str, int] = {}
        self._ranks = [
            UnitId(role.name, position)
            for role in plan.roles
            if role.kind is Kind.RANK
            for position in range(role.count)
        ]
        self.local_size = 0
        for kind in framework.world or (Kind.RANK,):
            for role in plan.roles:
                if role.kind is kind:
                    self._first_rank[role.name] = self.local_size
                    self.local_size += role.count

    def in_world(self, role: Role) -> bool:
        return role.kind in self._framework.world

    def local_rank(self, unit: UnitId) -> int:
        return self._first_rank.get(unit.role, 0) + unit.position

    def rank(self, unit: UnitId) -> int:
        return self.local_rank(unit)

    def owner(self, unit: UnitId) -> UnitId | None:
        """The rank that a per-rank pool's process serves."""
        per_rank = self._plan.role(unit.role).per_rank
        return self._ranks[unit.position // per_rank] if per_rank else None

    def environment(
        self,
        unit: UnitId,
        attempt: int,
        port: int,
        error_file: str,
        inherited: Mapping[str, str],
        wanted: Mapping[str, str],
    ) -> dict[str, str]:
        """What a process inherits, what the framework adds, and what its role's `env` wants."""
        role, framework = self._plan.role(unit.role), self._framework
        if not self.in_world(role):
            return {name: value for name, value in inherited.items() if name not in framework.member_variables} | {
                **wanted
            }
        seat = Seat(
            role=role,
            attempt=attempt,
            rank=self.rank(unit),
            world_size=self.local_size,
            local_rank=self.local_rank(unit),
            local_world_size=self.local_size,
            role_rank=unit.position,
            role_world_size=role.count,
            master_address=self._plan.meeting.address,
            master_port=port,
            error_file=error_file,
        )
        added = framework.environment(self._plan, seat, {**inherited, **wanted})
        fixed = {name: added[name] for name in framework.fixed_variables if name in added}
        return {**inherited, **added, **wanted, **fixed}

    def varying(self, role: Role, inherited: Mapping[str, str]) -> set[str]:
        """Those of the framework's variables that differ between a role's processes or attempts."""
        first = self.environment(UnitId(role.name, 0), 0, 0, "", inherited, role.env)
        last = self.environment(UnitId(role.name, role.count - 1), 1, 1, "other", inherited, role.env)
        return {name for name in first if first[name] != last[name]}

    def rehearse(self, inherited: Mapping[str, str]) -> None:
        """Raise now the PlanError that the framework would raise when the processes start."""
        for role in filter(self.in_world, self._plan.roles):
            self.environment(UnitId(role.name, role.count - 1), 0, 0, "", inherited, role.env)
