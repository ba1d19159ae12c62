"""Whether kept state brings the same failure again, and so should be given up before the restarts are."""

import re
import signal

from ..records.outcome import Cause, Culprit

#: How many resumed attempts in a row may fail as the one before did, and get no further.
_MOST_REPEATS = 2
#: The same for a kill from outside, which is seldom the state's fault.
_MOST_KILLS = 4
_NOT_ITS_FAULT = (Cause.NODE_LOST, Cause.PREFLIGHT, Cause.SPAWN, Cause.NOT_READY)
_KILLS = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


class Repeats:
    def __init__(self) -> None:
        self._kind: object = None
        self._reach = self._count = self._limit = 0

    def on_failure(self, culprit: Culprit, was_resumed: bool, reach: int) -> None:
        """Call for an attempt that got as far as `keep_state`. `reach` is the most steps that a rank had done."""
        if reach > self._reach:
            self._count = 0
        if culprit.cause in _NOT_ITS_FAULT:
            return
        kind = culprit.cause, re.sub("[0-9]+", "", culprit.message.partition("\n")[0])
        is_repeat = was_resumed and kind == self._kind and reach <= self._reach
        self._count = self._count + 1 if is_repeat else 0
        self._kind, self._reach = kind, reach
        self._limit = _MOST_KILLS if culprit.cause is Cause.SIGNAL and culprit.exit_code in _KILLS else _MOST_REPEATS

    def reason_to_give_up(self, is_last_attempt: bool) -> str | None:
        if not self._count or self._count < (self._limit // 2 if is_last_attempt else self._limit):
            return None
        return f"the job has failed in the same way {self._count + 1} times in a row, and got no further"
