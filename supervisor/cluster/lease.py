"""How long a node may go on running ranks without hearing from the store.

The other nodes give it up one `timeout` after the store last heard from it. The node counts from when
it sent its last answered renewal, which is no later. So its ranks are dead before another group starts.
"""

from typing import NamedTuple

_RENEWALS_PER_TIMEOUT = 15
#: Shares of the timeout.
_STOP_AT, _KILL_AT, _GUARDIAN_KILLS_AT, _GIVE_UP_AT = 0.7, 0.85, 0.92, 3.0
#: Time for one renewal after the supervisor was suspended. If all nodes were, none has been given up.
EXTENSION = 1.5


class Due(NamedTuple):
    """What a node has to do by now, in this order."""

    #: Stop the group in order.
    stop: bool
    #: Kill the group.
    fence: bool
    #: End the job on this node.
    give_up: bool
    #: Join again as a new node.
    rejoin: bool


def renewal_interval(timeout: float) -> float:
    return timeout / _RENEWALS_PER_TIMEOUT


class Lease:
    def __init__(self, timeout: float, now: float) -> None:
        self._timeout = timeout
        self._renewed_at = now
        self._extended_until = 0.0

    def renew(self, sent_at: float) -> None:
        self._renewed_at = max(self._renewed_at, sent_at)

    def extend_once(self, now: float) -> None:
        """Once between two renewals, or a node that keeps stalling would never be fenced."""
        if self._extended_until - EXTENSION <= self._renewed_at:
            self._extended_until = now + EXTENSION

    def due(self, now: float, could_be_replaced: bool, keep_trying_until: float = 0.0) -> Due:
        """`could_be_replaced`: the other nodes may start a new group once they have given this one up."""
        expires_at = self._at(1.0)
        give_up_at = expires_at + (_GIVE_UP_AT - 1) * self._timeout if could_be_replaced else expires_at
        give_up = now >= max(give_up_at, keep_trying_until)
        return Due(
            stop=now >= self.stop_at,
            fence=now >= self.kill_at and could_be_replaced,
            give_up=give_up,
            rejoin=now >= expires_at and not give_up,
        )

    @property
    def stop_at(self) -> float:
        return self._at(_STOP_AT)

    @property
    def kill_at(self) -> float:
        return self._at(_KILL_AT)

    @property
    def guardian_kills_at(self) -> float:
        return self.kill_at + (_GUARDIAN_KILLS_AT - _KILL_AT) * self._timeout

    def _at(self, share: float) -> float:
        return max(self._renewed_at + share * self._timeout, self._extended_until)
