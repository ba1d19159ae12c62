"""The handling of one event: its time, and the actions that it has led to so far."""

from ..records import actions as act
from ..records.identity import UnitId
from ..records.journal_format import ProcessName, Record

#: Stands for the process in a record until the runtime names it; see `Announce`.
UNNAMED = ProcessName(role="", rank=0, index=0, pid=None)


class Turn:
    def __init__(self) -> None:
        self.now = 0.0
        self.actions: list[act.Action] = []

    def begin(self, now: float) -> None:
        self.now, self.actions = now, []

    def do(self, action: act.Action) -> None:
        self.actions.append(action)

    def announce(self, record: Record, unit: UnitId | None = None) -> None:
        self.do(act.Announce(record, unit))
