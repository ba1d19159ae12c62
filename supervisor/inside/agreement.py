"""`should_stop`: true at the same call on every rank, with no collective.

On a stop the supervisor has every rank pause, and learns how many calls each has made. It then
names the first call that none has reached. The probe's thread answers, so a rank that is waiting
in a collective does not delay the others.
"""

from __future__ import annotations

from . import channel, listener, sigterm
from .compat.cpython.threads import allocate_lock

_LONGEST_HOLD = 60.0


class StopAgreement:
    def __init__(self) -> None:
        self._calls = 0
        self._stop_at: int | None = None
        self._count_lock = allocate_lock()
        #: Locked from the order to hold until the decision.
        self._hold_lock = allocate_lock()
        listener.orders.update(hold=self._hold, stop_at=self._decide)
        sigterm.take_over(self._on_sigterm)
        if channel.descriptor() is not None:
            listener.start()
            channel.notice("cooperating")

    def should_stop(self) -> bool:
        with self._count_lock:
            self._calls += 1
            held = self._hold_lock.locked()
        if held and self._stop_at is None:
            if not self._hold_lock.acquire(timeout=_LONGEST_HOLD):
                self._stop_at = 0
            else:
                self._hold_lock.release()
        return self._stop_at is not None and self._calls >= self._stop_at

    def _on_sigterm(self) -> None:
        sigterm.received = True
        if channel.descriptor() is None:
            self._stop_at = 0
        channel.notice("asked_to_stop")

    def _hold(self) -> None:
        with self._count_lock:
            self._hold_lock.acquire(blocking=False)
            channel.send("holding", calls=self._calls)

    def _decide(self, call: str) -> None:
        self._stop_at = int(call)
        if self._hold_lock.locked():
            self._hold_lock.release()
