"""Each process's number: its RANK in the framework's world, or else its place in its role."""

from collections.abc import Mapping

from msgspec.structs import replace

from ...core.records.identity import UnitId
from ...core.records.placement import Placement, Site
from ...frameworks.base import Endpoint, Framework, Seat
from ...plan.model import Kind, Plan, Role
from ...system.linux import host_name


class RankLayout:
    """For one attempt. Ranks are numbered role by role, and within a role node by node."""

    def __init__(self, plan: Plan, framework: Framework, placement: Placement, interface: str | None = None) -> None:
        self.placement = placement
        self._plan = plan
        self._framework = framework
        self._interface = interface
        counts = placement.here.counts
        self._ranks = [UnitId(r.name, n) for r in plan.roles if r.kind is Kind.RANK for n in range(counts[r.name])]
        self._numbered = [role for kind in framework.world or (Kind.RANK,) for role in plan.roles if role.kind is kind]
        self._first_rank = {role.name: placement.in_job(UnitId(role.name, 0)).position for role in plan.roles}
        self._first_local_rank: dict[str, int] = {}
        self.local_size = self._world_size = 0
        for role in self._numbered:
            self._first_local_rank[role.name] = self.local_size
            self._first_rank[role.name] += self._world_size
            self.local_size += counts[role.name]
            self._world_size += placement.total(role.name)
        self._endpoints = self._list_endpoints() if framework.members_listen else ()

    @classmethod
    def alone(
        cls, plan: Plan, framework: Framework, ports: tuple[int, ...] = (), serves_store: bool = False
    ) -> "RankLayout":
        address, counts = plan.meeting.address, plan.counts()
        site = Site(host=host_name(), address=address, counts=counts, ports=ports, serves_store=serves_store)
        return cls(plan, framework, Placement((site,)))

    @property
    def ports_needed(self) -> int:
        return any(map(self.in_world, self._plan.roles)) + self.local_size * self._framework.members_listen

    def in_world(self, role: Role) -> bool:
        return role.kind in self._framework.world

    def local_rank(self, unit: UnitId) -> int:
        return self._first_local_rank.get(unit.role, 0) + unit.position

    def rank(self, unit: UnitId) -> int:
        return self._first_rank[unit.role] + unit.position

    def endpoint(self, unit: UnitId) -> str:
        """Where it is to listen, if the framework gives each member a port."""
        return (
            str(self._endpoints[self.rank(unit)])
            if self._endpoints and self.in_world(self._plan.role(unit.role))
            else ""
        )

    def owner(self, unit: UnitId) -> UnitId | None:
        """The rank that a per-rank pool's process serves."""
        per_rank = self._plan.role(unit.role).per_rank
        return self._ranks[unit.position // per_rank] if per_rank else None

    def environment(
        self, unit: UnitId, attempt: int, error_file: str, inherited: Mapping[str, str], wanted: Mapping[str, str]
    ) -> dict[str, str]:
        """What a process inherits, what the framework adds, and what its role's `env` wants."""
        role, framework, placement = self._plan.role(unit.role), self._framework, self.placement
        if not self.in_world(role):
            kept = {name: value for name, value in inherited.items() if name not in framework.member_variables}
            return {**kept, **wanted}
        # Rank 0 is on the first node, whatever its role.
        first = placement.sites[0]
        namesakes = [site.counts.get(role.name, 0) for site in placement.sites]
        seat = Seat(
            role=role,
            attempt=attempt,
            rank=self.rank(unit),
            world_size=self._world_size,
            local_rank=self.local_rank(unit),
            local_world_size=self.local_size,
            role_rank=sum(namesakes[: placement.node]) + unit.position,
            role_world_size=sum(namesakes),
            node=placement.node,
            nodes=len(placement.sites),
            master_address=first.address,
            master_port=_port(first, 0),
            launcher_serves_store=first.serves_store,
            interface=self._interface,
            world=self._endpoints,
            error_file=error_file,
        )
        added = framework.environment(self._plan, seat, {**inherited, **wanted})
        fixed = {name: added[name] for name in framework.fixed_variables if name in added}
        return {**inherited, **added, **wanted, **fixed}

    def varying(self, role: Role, inherited: Mapping[str, str]) -> set[str]:
        """Those of the framework's variables that differ between a role's processes, attempts or placements."""
        here = self.placement.here
        site = replace(here, ports=tuple(range(1, self.ports_needed + 1)), serves_store=not here.serves_store)
        other = RankLayout(self._plan, self._framework, Placement((site,)))
        if self._plan.rendezvous:
            sites = (replace(site, address="elsewhere"), replace(site, counts=self._plan.counts(first_node=False)))
            other = RankLayout(self._plan, self._framework, Placement(sites, int(not role.first_node_only)), "other")
        first = self.environment(UnitId(role.name, 0), 0, "", inherited, role.env)
        last_unit = UnitId(role.name, max(0, other.placement.here.counts[role.name] - 1))
        last = other.environment(last_unit, 1, "other", inherited, role.env)
        return {name for name in last if first.get(name) != last[name]}

    def validate(self, inherited: Mapping[str, str]) -> None:
        """Raise now the PlanError that the framework would raise when the processes start."""
        for role in filter(self.in_world, self._plan.roles):
            self.varying(role, inherited)

    def _list_endpoints(self) -> tuple[Endpoint, ...]:
        endpoints, used = [], [0] * len(self.placement.sites)
        for role in self._numbered:
            for node, site in enumerate(self.placement.sites):
                for _ in range(site.count(role.name)):
                    used[node] += 1
                    endpoints.append(Endpoint(role, site.address, _port(site, used[node])))
        return tuple(endpoints)


def _port(site: Site, index: int) -> int:
    """0 during validation, when no port has been chosen yet."""
    return site.ports[index] if index < len(site.ports) else 0
