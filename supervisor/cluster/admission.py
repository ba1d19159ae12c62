"""Which nodes belong to the job, and which may belong to the next job at the same endpoint.

The board does not name a node until it is admitted, and a node obeys no board until one names it. So a node that is
never admitted learns nothing of this job's outcome, and goes on waiting for a job of its own.

The next job starts on a machine only when this one has ended or died there. So a node belongs to this job if the job
has a place for it, or if every member was still alive after the node had started.
"""

import math
from collections.abc import Iterable

from .messages import Board, Offer, Report

#: Names in `Offer.terms`.
NODE_RANGE, MAX_RESTARTS, ROLES = "--nnodes", "--max-restarts", "the order of roles"


class Admissions:
    """All times are on the leader's clock."""

    def __init__(self, board: Board) -> None:
        self._admitted = {site.id for site in board.sites} | {each.id for each in board.waiting}
        self._over_at = -math.inf if board.ending or board.stop else math.inf
        self._offers: dict[str, Offer] = {}
        self._started_at: dict[str, float] = {}
        self._heard_at: dict[str, float] = {}
        self._roll_called_at = -math.inf

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._admitted

    def hear(self, report: Report, clock_offset: float) -> None:
        node = report.node
        self._offers[node.id], self._heard_at[node.id] = node, report.sent_at + clock_offset
        started_at = (report.sent_at if node.started_at is None else node.started_at) + clock_offset
        self._started_at[node.id] = min(started_at, self._started_at.get(node.id, math.inf))

    def admit(self, node_ids: Iterable[str]) -> None:
        self._admitted.update(node_ids)

    def admit_spares(self, node_ids: Iterable[str], board: Board, now: float) -> None:
        if board.ending or board.stop:
            self._over_at = min(self._over_at, now)
        if unknown := self._possible_spares(node_ids, board):
            alive_at = min([self._over_at, *(self._heard_at.get(site.id, -math.inf) for site in board.sites)])
            self.admit(each for each in unknown if self._started_at[each] <= alive_at)

    def needs_roll_call(self, node_ids: Iterable[str], board: Board) -> bool:
        """Whether a node could be admitted if the members reported again. They do anyway when a round ends."""
        unknown = self._possible_spares(node_ids, board) if board.halt is None else ()
        return any(self._started_at[each] > self._roll_called_at for each in unknown)

    def note_roll_call(self, now: float) -> None:
        self._roll_called_at = now

    def _possible_spares(self, node_ids: Iterable[str], board: Board) -> list[str]:
        """A node with a member's static rank is no spare: it is that member's successor, or a mistake."""
        if not (unknown := [each for each in node_ids if each not in self._admitted]):
            return []
        taken = {self._offers[site.id].unique_rank for site in board.sites if site.id in self._offers} - {None}
        return [each for each in unknown if self._offers[each].unique_rank not in taken]


def objection(node: Offer, own: Offer) -> str | None:
    """Why the node cannot work with the leader, if it cannot."""
    may_differ = set()
    if node.limits and own.limits:
        may_differ.add(MAX_RESTARTS)
        if node.limits.fewest <= own.limits.most and own.limits.fewest <= node.limits.most:
            may_differ.add(NODE_RANGE)
        if len(node.counts) == len(own.counts) == 1:
            may_differ.add(ROLES)
    for name, ours in own.terms.items():
        if (theirs := node.terms.get(name)) != ours and name not in may_differ:
            return f"{name} is {theirs} here, but {ours} on {own.host}; it must be the same on every node"
    has_our_roles = ROLES in may_differ or node.counts.keys() == own.counts.keys()
    if not has_our_roles or node.counts.keys() != node.counts_if_first.keys():
        return f"its roles are not those on {own.host}"
    return None
