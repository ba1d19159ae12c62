"""What a rank knows about its collectives."""

from collections.abc import Iterable

from msgspec import Struct


class GroupCount(Struct, frozen=True, array_like=True):
    """One of a rank's process groups."""

    name: str
    #: The arguments of the `range`s that list its members' global ranks.
    ranges: tuple[tuple[int, int, int], ...]
    begun: int
    #: The rank has sent or received in it. Some back ends count those too, so healthy members' counts may differ.
    has_transfers: bool = False

    @property
    def key(self) -> tuple[str, tuple[tuple[int, int, int], ...]]:
        """Some versions of torch give one name to all the parts of a split group."""
        return self.name, self.ranges

    @property
    def members(self) -> Iterable[int]:
        return (rank for each in self.ranges for rank in range(*each))

    @property
    def size(self) -> int:
        return sum(len(range(*each)) for each in self.ranges)


class Unfinished(Struct, frozen=True, kw_only=True):
    """A collective, send or receive that a rank has begun."""

    group: str
    #: Counted from 1 in its group. Transfers are counted apart.
    number: int
    name: str
    backend: str = ""
    is_transfer: bool = False
    #: The global rank at the other end of a transfer.
    peer: int | None = None
    #: The size of its tensor, if all members must give the same.
    elements: int | None = None


class Tally(Struct, frozen=True):
    """A rank's counts since it last joined a default group."""

    groups_joined: int = 0
    #: In the default group.
    begun: int = 0
    #: How many it had begun when it left the group. Its counts are then final; otherwise they may lag by a tick.
    left_after: int | None = None
    #: Its rank in the default group, which the script may have chosen itself.
    rank: int | None = None
    #: The default group first. Empty from nodes of earlier releases.
    groups: tuple[GroupCount, ...] = ()
    #: While it is in `init_process_group`: the size of the world that it waits for, or 0 if that is not known.
    joining: int | None = None

    @property
    def world(self) -> tuple[int, int] | None:
        """Equal for the ranks of one default group."""
        return (self.groups_joined, self.groups[0].size) if self.groups else None

    @property
    def has_transfers(self) -> bool:
        return any(group.has_transfers for group in self.groups)

    def missed_one_of(self, peers: Iterable["Tally"]) -> bool:
        """Whether another rank has begun a collective that this one had not begun when it left."""
        return bool(left_behind([self], peers))


def left_behind(leavers: Iterable[Tally], tallies: Iterable[Tally]) -> list[Tally]:
    """Those of `leavers` that had not begun, when they left, some collective that one of `tallies` has begun."""
    most: dict[object, int] = {}
    uneven = set()
    for tally in tallies:
        most[tally.groups_joined] = max(most.get(tally.groups_joined, 0), tally.begun)
        for group in tally.groups:
            key = tally.world, group.key
            most[key] = max(most.get(key, 0), group.begun)
            if group.has_transfers:
                uneven.add(key)
    most = {key: count for key, count in most.items() if key not in uneven}

    def is_behind(leaver: Tally) -> bool:
        if not leaver.groups:
            return most.get(leaver.groups_joined, 0) > leaver.begun
        return any(
            most.get((leaver.world, each.key), 0) > each.begun for each in leaver.groups if not each.has_transfers
        )

    return [each for each in leavers if each.left_after is not None and is_behind(each)]
