"""One event's turn in the core: the time, and the actions that it has led to so far."""

from ..records import actions as act
from ..records.identity import UnitId


class Turn:
    def __init__(self) -> None:
        self.now = 0.0
        self.actions: list[act.Action] = []

    def begin(self, now: float) -> None:
        self.now, self.actions = now, []

    def do(self, action: act.Action) -> None:
        self.actions.append(action)

    def announce(self, event: str, unit: UnitId | None = None, **fields: object) -> None:
        self.do(act.Announce(event, fields, unit))
