"""The ranks of a completed job that exited in the middle of training."""

from collections.abc import Sequence

from msgspec import Struct

from ..records.collectives import Tally, left_behind
from ..records.outcome import Leaver
from .waits import ambiguous_worlds

_MOST = 100


class FinalCount(Struct, frozen=True):
    """A rank that has exited 0."""

    rank: Leaver
    tally: Tally


def left_early(ranks: Sequence[FinalCount]) -> tuple[Leaver, ...]:
    """The others' collectives then failed, and their script caught the error."""
    behind = tallies_left_behind([each.tally for each in ranks])
    return tuple(each.rank for each in ranks if each.tally in behind)[:_MOST]


def tallies_left_behind(of_each_rank: Sequence[Tally]) -> set[Tally]:
    """Those of the ranks that left before a collective that another rank of their own world has begun."""
    ambiguous = ambiguous_worlds(of_each_rank)
    tallies = {each for each in of_each_rank if each.world not in ambiguous}
    return set(left_behind(tallies, tallies))
