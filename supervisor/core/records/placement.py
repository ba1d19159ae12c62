"""Which nodes run an attempt, and how their processes are numbered across them."""

from collections.abc import Mapping

from msgspec import Struct

from .identity import UnitId


class Site(Struct, frozen=True, kw_only=True):
    """One node's part in an attempt."""

    id: str = ""
    host: str
    address: str
    #: Its processes, by role.
    counts: Mapping[str, int]
    #: Free ports on it: first MASTER_PORT, then one for each process, if the framework needs those.
    ports: tuple[int, ...] = ()
    #: As the first node, it serves the ranks' store at MASTER_PORT. Otherwise rank 0 does.
    serves_store: bool = False
    #: It is on the machine that serves the store, which each node reaches by its own spelling of the endpoint.
    is_at_endpoint: bool = False

    def count(self, role: str) -> int:
        """A job's only role may have another name on each node, as `--role` gives it."""
        return self.counts[role] if role in self.counts else sum(self.counts.values())


class Placement(Struct, frozen=True):
    sites: tuple[Site, ...]
    #: This node's index among them.
    node: int = 0

    @property
    def here(self) -> Site:
        return self.sites[self.node]

    def total(self, role: str) -> int:
        return sum(site.count(role) for site in self.sites)

    def in_job(self, unit: UnitId) -> UnitId:
        """A unit of this node, numbered among its role's processes on all nodes."""
        return UnitId(unit.role, unit.position + sum(site.count(unit.role) for site in self.sites[: self.node]))
