"""The supervisor's part in `should_stop`; `inside/agreement.py` explains it."""

import asyncio
from collections.abc import Iterable

from .switchboard import Caller

_LONGEST_WAIT = 5.0


class StopAgreement:
    """One for each attempt."""

    def __init__(self) -> None:
        self._parties: set[Caller] | None = None
        self._awaited: set[Caller] = set()
        self._most_calls = 0
        self._decision: int | None = None
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, callers: Iterable[Caller], grace: float) -> None:
        if self._parties is None:
            self._parties = set()
            # One that holds the GIL cannot answer, and must not use up the others' grace.
            self._timer = asyncio.get_running_loop().call_later(min(_LONGEST_WAIT, grace / 4), self._decide)
            for caller in callers:
                self.join(caller)

    def join(self, caller: Caller) -> None:
        if self._decision is not None:
            caller.order("stop_at", self._decision)
        elif self._parties is not None:
            self._parties.add(caller)
            self._awaited.add(caller)
            caller.order("hold")

    def take(self, caller: Caller, calls: int) -> None:
        if caller in self._awaited:
            self._awaited.remove(caller)
            self._most_calls = max(self._most_calls, calls)
            if not self._awaited:
                self._decide()

    def _decide(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._decision, self._awaited = self._most_calls + 1, set()
        for caller in self._parties or ():
            caller.order("stop_at", self._decision)
