"""How far another node's clock is ahead of this one's, from the times of questions and answers."""

from collections import deque

#: Seconds a second by which two clocks are taken to drift apart, at most.
_DRIFT = 5e-5


class ClockOffset:
    def __init__(self) -> None:
        self._exchanges: deque[tuple[float, float, float]] = deque(maxlen=12)
        self._least = self._most = 0.0

    def add(self, asked_at: float, their_time: float, answered_at: float) -> None:
        """Their clock was read between the other two times."""
        self._exchanges.append((answered_at, their_time - answered_at, their_time - asked_at))
        while True:
            self._least = max(least - _DRIFT * (answered_at - at) for at, least, _ in self._exchanges)
            self._most = min(most + _DRIFT * (answered_at - at) for at, _, most in self._exchanges)
            if self._least <= self._most:
                return
            self._exchanges.popleft()

    @property
    def estimate(self) -> float:
        return (self._least + self._most) / 2

    def error_of(self, offset: float) -> float:
        """The most that this value can be wrong by."""
        return max(offset - self._least, self._most - offset)
