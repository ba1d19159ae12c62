"""While the group is being stopped: which ranks cannot use their grace to save, and may be killed at once."""

from collections.abc import Sequence

from ..diagnosis.doomed import doomed_ranks
from ..records.evidence import Place, RankState
from ..records.identity import UnitId

#: How long a rank may stay in `destroy_process_group` once every other rank has gone or is in it too.
DESTROY_TIMEOUT = 3.0


class SurvivorRule:
    """Takes samples of all the job's ranks. A rank must be doomed in two in a row, with its counts unchanged."""

    def __init__(self) -> None:
        self._doomed: dict[UnitId, object] = {}
        self._only_leavers_since: float | None = None

    def to_release(self, ranks: Sequence[RankState], now: float, has_failed: bool, node_lost: bool) -> list[UnitId]:
        """`has_failed` is false for a stop or a restart that was asked for."""
        running = [each for each in ranks if not each.has_exited]
        doomed = doomed_ranks(ranks, is_stopping=True, node_lost=node_lost)
        # It has to be all of them: one that is saving may be what the others wait for.
        if has_failed and all(
            each.waits_in_vain or (node_lost and _is_in_uncounted_collective(each)) for each in running
        ):
            doomed = running
        before, self._doomed = self._doomed, {each.unit: (each.tally, each.unfinished) for each in doomed}
        certain = [each for each in doomed if before.get(each.unit) == self._doomed[each.unit]]
        # On gloo the others' deaths wake a rank that is cleaning up after an exception, and it then prints that.
        first = [each for each in certain if not each.handling]
        return [each.unit for each in first or certain or self._stuck_leaving(running, now, has_failed)]

    def _stuck_leaving(self, running: list[RankState], now: float, has_failed: bool) -> list[RankState]:
        if not (has_failed and all(each.place is Place.LEAVING and not each.may_be_saving for each in running)):
            self._only_leavers_since = None
            return []
        if self._only_leavers_since is None:
            self._only_leavers_since = now
        return running if now - self._only_leavers_since >= DESTROY_TIMEOUT else []


def _is_in_uncounted_collective(rank: RankState) -> bool:
    return rank.in_collective and rank.unfinished is None and not rank.may_be_saving
