"""What is known about one launched process and its descendants. `children.py` owns them."""

import math
import signal
from collections.abc import Callable

from ...core.records.identity import UnitId
from ...system.procfs import ProcessInfo
from ...system.spawn import Child, KillPipe, SpawnError

Identity = tuple[int, int]


class Tree:
    """A launched process and all its descendants, including those that have been orphaned."""

    def __init__(
        self, on_exit: Callable[[int], None], on_empty: Callable[[], None], whole: bool, unit: UnitId | None = None
    ) -> None:
        self.unit = unit
        self.pid = 0
        self.status: int | None = None
        self.exited_at = math.inf
        self.signalled_at = math.inf
        #: Called with the processes that are signalled only because the launched one left them running.
        self.on_leftovers: Callable[[list[ProcessInfo]], None] = lambda _: None
        #: Called once the launched process has begun its program, and before `on_exit`.
        self.on_start: Callable[[], None] = lambda: None
        #: Called instead of all the others if it never does: with the reason, or with None if it was stopped first.
        self.on_no_start: Callable[[SpawnError | None], None] = self._end_at_once
        self.on_exit = on_exit
        self.on_empty = on_empty
        #: A stop signal goes to all of it at once, and not to the launched process first.
        self.whole = whole
        self.tag = 0
        self.kill_pipe: KillPipe | None = None
        #: Until the launched process has begun its program.
        self.starting: Child | None = None
        self.has_started = False
        self.refusal: SpawnError | None = None
        #: `on_empty` has to wait.
        self.is_held = False
        self.stop_signal: int | None = None
        self.is_killed = False
        #: The processes that have had the stop signal, or that must not get it.
        self.signalled: set[Identity] = set()
        #: The programs under a shell. While one of them saves, everything else is left alone.
        self.programs: set[Identity] = set()
        #: DataLoader workers that ignore SIGTERM. Without the probe it would end them at once, so they get SIGKILL.
        self.loader_workers: set[Identity] = set()

    def _end_at_once(self, refusal: SpawnError | None) -> None:
        self.status = refusal.exit_code if refusal else -signal.SIGKILL
        self.on_exit(self.status)
        self.on_empty()
