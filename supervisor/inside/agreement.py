"""`should_stop`: true at the same call on every rank, with no collective.

On a stop the supervisor has every rank hold, and learns how many calls each has made. It then
names the first call that none has reached. The probe's thread answers, so a rank that is waiting
in a collective holds nobody up.
"""

from __future__ import annotations

from . import channel, listener, sigterm
from .compat.cpython.threads import allocate_lock

_LONGEST_HOLD = 60.0


class Agreement:
    def __init__(self) -> None:
        self._calls = 0
        self._stop_at: int | None = None
        self._counting = allocate_lock()
        #: Locked from the order to hold until the decision.
        self._gate = allocate_lock()
        listener.orders.update(hold=self._hold, stop_at=self._decide)
        sigterm.take_over(self._on_sigterm)
        if channel.descriptor() is not None:
            listener.start()
            channel.notice("cooperating")

    def should_stop(self) -> bool:
        with self._counting:
            self._calls += 1
            held = self._gate.locked()
        if held and self._stop_at is None:
            if not self._gate.acquire(timeout=_LONGEST_HOLD):
                self._stop_at = 0
            else:
                self._gate.release()
        return self._stop_at is not None and self._calls >= self._stop_at

    def _on_sigterm(self) -> None:
        sigterm.received = True
        if channel.descriptor() is None:
            self._stop_at = 0
        channel.notice("asked_to_stop")

    def _hold(self) -> None:
        with self._counting:
            self._gate.acquire(blocking=False)
            channel.send("holding", calls=self._calls)

    def _decide(self, call: str) -> None:
        self._stop_at = int(call)
        if self._gate.locked():
            self._gate.release()
