"""Which nodes run the next round, and in what order."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..core.records.placement import Site
from .messages import Board, Limits, Report


def choose(candidates: Sequence[Report], earlier: Sequence[Site], most: int) -> list[Report]:
    """Nodes keep their places, and a new node fills a gap before any other node is renumbered."""
    by_id = {each.node.id: each for each in candidates}
    places = [by_id.pop(site.id, None) for site in earlier]
    taken = {each.node.unique_rank for each in places if each} - {None}
    # Two nodes with one rank are a user's mistake, or a restarted supervisor whose old id has not expired.
    latest = {each.node.id if each.node.unique_rank is None else each.node.unique_rank: each for each in by_id.values()}
    newcomers = sorted((each for each in latest.values() if each.node.unique_rank not in taken), key=_order)
    for index in [index for index, each in enumerate(places) if each is None]:
        if own := next((each for each in newcomers if each.node.node_rank == index), None):
            places[index] = own
            newcomers.remove(own)
    filled = [each or (newcomers.pop(0) if newcomers else None) for each in places]
    return [*filter(None, filled), *newcomers][:most]


def is_in_order(chosen: Sequence[Report]) -> bool:
    """False if the ranks show that a node which should come before one of these is still missing."""
    ranks = [each.node.node_rank for each in chosen]
    return len(set(ranks)) == 1 or all(rank in (None, index) for index, rank in enumerate(ranks))


def sites_of(chosen: Sequence[Report]) -> tuple[Site, ...]:
    return tuple(
        Site(
            id=each.node.id,
            host=each.node.host,
            address=each.node.address,
            counts=each.node.counts if index else each.node.counts_if_first,
            ports=each.ports,
            serves_store=each.serves_store,
            is_at_endpoint=each.node.is_at_endpoint,
        )
        for index, each in enumerate(chosen)
    )


def limits_of(chosen: Sequence[Report], before: Limits | None) -> Limits | None:
    """Under torchrun a node has its own restarts, so the job gets those of the node that allows most."""
    if before is None:
        return None
    allowed = (each.node.limits.max_restarts for each in chosen if each.node.limits)
    return replace(before, max_restarts=max([before.max_restarts, *allowed]))


def _order(report: Report) -> tuple[bool, int, int, bool, str]:
    node = report.node
    return node.node_rank is None, node.node_rank or 0, node.hint, not node.is_vital, node.host


def choose_hook_nodes(board: Board, gone: Collection[str], leader: str) -> None:
    """Call it before a new round too, so that a node that has seen a failure is the one to tell of it."""
    # After the end, a node that goes has most likely run them.
    if board.finish_hook_node is not None:
        return
    away = {*gone, *board.dismissed}
    staying = [site.id for site in board.sites if site.id not in away]
    if board.event_node not in staying:
        board.event_node = next(iter(staying), None)
    if board.ending:
        board.finish_hook_node = next(iter(staying), leader)
