"""How long a node may go on running ranks without hearing from the store.

The others give it up one `timeout` after the store last heard from it. It counts from when it sent
its last answered renewal, which is no later. So its ranks are dead before another group starts.
"""

_BEATS = 15
#: Shares of the timeout.
_STOP_AT, _KILL_AT, _GUARDIAN_KILLS_AT, _GIVE_UP_AT = 0.7, 0.85, 0.92, 3.0
#: After a suspension, for one renewal. If the whole job was suspended, nobody has been given up.
EXTENSION = 1.5


class Lease:
    def __init__(self, timeout: float, now: float) -> None:
        self.beat = timeout / _BEATS
        self._timeout = timeout
        self._renewed_at = now
        self._extended_until = 0.0

    def renew(self, sent_at: float) -> None:
        self._renewed_at = max(self._renewed_at, sent_at)

    def extend_once(self, now: float) -> None:
        """Once for each silence, or a node that keeps stalling would never be fenced."""
        if self._extended_until - EXTENSION <= self._renewed_at:
            self._extended_until = now + EXTENSION

    @property
    def stop_at(self) -> float:
        return self._at(_STOP_AT)

    @property
    def kill_at(self) -> float:
        return self._at(_KILL_AT)

    @property
    def guardian_kills_at(self) -> float:
        return self.kill_at + (_GUARDIAN_KILLS_AT - _KILL_AT) * self._timeout

    @property
    def expires_at(self) -> float:
        return self._at(1.0)

    @property
    def give_up_at(self) -> float:
        return self.expires_at + (_GIVE_UP_AT - 1) * self._timeout

    def _at(self, share: float) -> float:
        return max(self._renewed_at + share * self._timeout, self._extended_until)
