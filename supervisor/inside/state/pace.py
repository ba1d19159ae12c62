"""How many steps go by between copies."""

from __future__ import annotations

#: The share of the time that `auto` spends on copies. It leaves a margin below 2%.
_BUDGET = 0.018
#: How many copies in a row must become safe before the interval that a slow network has doubled is halved again.
_SUCCESSES_TO_HALVE = 8
_MOST_DOUBLINGS = 20


class Pace:
    """Intervals are a fixed number times a power of two, so ranks that differ on it still have steps in common."""

    def __init__(self, fixed: int, earlier: int, step: int, now: float) -> None:
        """`fixed` is 0 for `auto`. `earlier` is the interval that the attempt before had come to."""
        self.is_fixed = bool(fixed)
        self._base = fixed or earlier
        self._doublings = self._successes = 0
        self._costs: list[float] = []
        self._last_copy = step, now
        #: In seconds, between the last two copies.
        self.step_time = 0.0

    @property
    def interval(self) -> int:
        """0 until a copy has been timed."""
        return self._base << self._doublings

    def on_copy(self, step: int, began: float, ended: float, cost: float) -> None:
        self._costs = [*self._costs[-2:], cost]
        self._adjust(step, began)
        self._last_copy = step, ended

    def add_cost(self, seconds: float) -> None:
        """The next step has had to wait for the last copy."""
        self._costs[-1] += seconds

    def on_step(self, step: int, now: float) -> None:
        """Steps can become much slower, and the next copy would then be too far away."""
        if self._costs and now - self._last_copy[1] > 4 * max(self._costs) / _BUDGET:
            self._adjust(step, now)

    def on_outcome(self, became_safe: bool) -> None:
        """On several nodes, ranks that hear the news at different steps copy different steps, and none is safe."""
        self._successes = self._successes + 1 if became_safe else 0
        if not became_safe:
            self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
        elif self._successes % _SUCCESSES_TO_HALVE == 0:
            self._doublings = max(self._doublings - 1, 0)

    def _adjust(self, step: int, now: float) -> None:
        steps, seconds = step - self._last_copy[0], now - self._last_copy[1]
        if steps <= 0 or seconds <= 0:
            return
        self.step_time = seconds / steps
        if self.is_fixed:
            return
        # The lower median, so that one slow copy does not double what a failure loses.
        cost = sorted(self._costs)[(len(self._costs) - 1) // 2]
        needed = cost / (_BUDGET * self.step_time)
        self._base = self._base or 1
        while self._base < needed:
            self._base *= 2
        while self._base > 1 and needed < 0.4 * self._base:
            self._base //= 2
