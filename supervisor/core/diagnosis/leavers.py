"""The ranks of a completed job that exited in the middle of training."""

from collections.abc import Sequence

from msgspec import Struct

from ..records.collectives import Tally, left_behind
from ..records.outcome import Leaver

_MOST = 100


class FinalCount(Struct, frozen=True):
    """A rank that has exited 0."""

    rank: Leaver
    tally: Tally


def left_early(ranks: Sequence[FinalCount]) -> tuple[Leaver, ...]:
    """The others' collectives then failed, and their script caught the error."""
    tallies = {each.tally for each in ranks}
    behind = set(left_behind(tallies, tallies))
    return tuple(each.rank for each in ranks if each.tally in behind)[:_MOST]
