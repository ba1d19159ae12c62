"""This rank's row in the table, and what it sees of the other ranks."""

from __future__ import annotations

from time import monotonic, sleep

from .. import channel
from . import table as t
from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01


class Group:
    def __init__(self, descriptor: int, index: int, has_other_nodes: bool) -> None:
        self.table = t.Table(descriptor)
        self.row = self.table.rows[index]
        self.has_other_nodes = has_other_nodes
        self._latest = View()

    def view(self) -> View:
        self._latest = (self.table.job_view() if self.has_other_nodes else self.table.node_view()) or self._latest
        return self._latest

    def wishes(self) -> tuple[int, bool, bool]:
        """The interval, whether every step is to be copied, and whether keeping is over. It is read at every step."""
        table, mode = self.table, self.table.mode
        elsewhere = self.view() if self.has_other_nodes else _NOBODY
        return (
            max(table.most(t.INTERVAL), elsewhere.interval),
            bool(mode == t.FLUSHING or table.most(t.STOPPING) or elsewhere.stopping),
            bool(mode == t.CLOSED or table.most(t.OFF) or elsewhere.off),
        )

    def announce(self) -> None:
        """Have the other nodes told of this row."""
        if self.has_other_nodes:
            channel.send("state_changed")

    def wait_until(self, condition: Callable[[View], bool], limit: float) -> bool:
        deadline, pause = monotonic() + limit, _FIRST_PAUSE
        while not condition(self.view()):
            if monotonic() > deadline:
                return False
            sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return True


_NOBODY = View()
