"""Which kept step an attempt resumes from: the newest of which some node has every rank's part."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from ...inside.state.slot_format import Key


class Holding(Struct, frozen=True, kw_only=True):
    """The parts of one kept step that a node has."""

    key: Key
    world: int
    ranks: tuple[int, ...]
    on_disk: bool = False


class Inventory(Struct, frozen=True, kw_only=True):
    """It is sent between nodes."""

    holdings: tuple[Holding, ...] = ()
    #: From the last attempt that trained: the most steps that a rank had done, and the steps between copies.
    reach: int = 0
    interval: int = 0
    #: Where the other nodes reach this one.
    port: int = 0


class Resumption(Struct, frozen=True, kw_only=True):
    """What all nodes do with kept state in one attempt. It is sent between nodes."""

    origin: int
    lineage: int
    key: Key | None = None
    #: For each rank whose own node lacks its part: a node that has it.
    sources: dict[int, int] = {}
    lost: int = 0
    interval: int = 0
    #: The newest kept step, if it is not to be used, and why.
    refused: Key | None = None
    reason: str = ""
    #: It is whole, so it is worth setting aside on disk.
    is_given_up: bool = False
    #: Each node's port, and what they prove to each other that they know.
    ports: tuple[int, ...] = ()
    token: str = ""


def choose(inventories: Sequence[Inventory], owners: Sequence[int], now: float, give_up: str | None) -> Resumption:
    """`owners` has each rank's node. `now` is in seconds since 1970. `give_up` is a reason not to resume."""
    everything = [(node, each) for node, inventory in enumerate(inventories) for each in inventory.holdings]
    # The clocks of two lives, or of two first nodes, may disagree.
    origin = max([int(now * 1000), *(each.key.origin + 1 for _, each in everything)])
    holders: dict[Key, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for node, each in sorted(everything, key=lambda entry: entry[1].on_disk):
        for rank in each.ranks if each.world == len(owners) else ():
            holders[each.key][rank].append(node)
    key = max((each for each, ranks in holders.items() if ranks.keys() >= set(range(len(owners)))), default=None)
    if key is None:
        newest = max((each for _, each in everything), key=lambda each: each.key, default=None)
        refused = newest.key if newest else None
        return Resumption(origin=origin, lineage=origin, refused=refused, reason=_why_not(newest, owners))
    if give_up:
        return Resumption(origin=origin, lineage=origin, refused=key, reason=give_up, is_given_up=True)
    return Resumption(
        origin=origin,
        lineage=key.lineage,
        key=key,
        sources={rank: holders[key][rank][0] for rank, node in enumerate(owners) if node not in holders[key][rank]},
        lost=max(0, *(each.reach - key.step for each in inventories)),
        interval=max(each.interval for each in inventories),
    )


def _why_not(newest: Holding | None, owners: Sequence[int]) -> str:
    if newest and newest.world != len(owners):
        return f"it is that of {newest.world} ranks, and there are {len(owners)} now"
    return "some rank's part of it is missing" if newest else ""
