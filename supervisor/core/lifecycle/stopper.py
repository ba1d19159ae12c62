"""Which signal each unit gets, and how long it then has. Every action that sends a signal comes from here."""

import math
import signal
from collections.abc import Callable

from ...plan.model import Kind, Plan, Role
from ..health import exit_rules
from ..records import actions as act
from ..records import journal as j
from ..records.events import KillReason
from ..records.identity import ProcessId
from ..records.orders import Stop
from .turn import Turn
from .units import Phase, Unit, Units

#: What the stages after the ranks get once the user has pressed Ctrl-C twice.
HURRIED_GRACE = 3.0
#: Under a host's deadline, the share that is kept for the stages after the first to stop.
_RESERVED_SHARE = 0.4
#: What a killed process gets to go in, however late it is.
_LEAST_KILL_TIMEOUT = 0.25


class Stopper:
    def __init__(self, plan: Plan, units: Units, turn: Turn, forget: Callable[[Unit], None]) -> None:
        self.hurried = False
        #: What ranks get, unless their role names a signal.
        self._rank_signal: int = signal.SIGTERM
        self._plan = plan
        self._units = units
        self._turn = turn
        self._forget = forget
        self._limits: dict[str, float] = {}
        self._gone_by = math.inf

    def limit_of(self, role: Role) -> float:
        """When the role has to be gone, whatever its grace."""
        return self._limits.get(role.name, math.inf)

    def stop_stage(self, stage: tuple[Role, ...], clean_finish: bool) -> None:
        self._turn.do(act.PrepareStop())
        self._turn.announce(j.StageStopping(roles=[role.name for role in stage], grace=max(map(self._grace, stage))))
        for unit in self._units.of(stage):
            if unit.phase is Phase.BACKING_OFF:
                self._forget(unit)
            elif unit.phase is Phase.RUNNING and clean_finish and (unit.role.kind is Kind.RANK or unit.winding_down):
                self._turn.do(act.Linger(unit.id))
                self._units.move(unit, Phase.LINGERING, self._turn.now + self._grace(unit.role))
            else:
                self.terminate(unit)

    def terminate(self, unit: Unit) -> None:
        if unit.phase in (Phase.STOPPING, Phase.KILLED):
            return
        is_rank = unit.role.kind is Kind.RANK
        if unit.phase is Phase.BACKING_OFF or (is_rank and self.hurried):
            self.kill(unit)
            return
        usual = self._rank_signal if is_rank else signal.SIGTERM
        self._turn.do(act.Terminate(unit.id, unit.role.stop_signal or int(usual)))
        self._units.move(unit, Phase.STOPPING, self._turn.now + self._grace(unit.role))

    def kill(self, unit: Unit) -> None:
        if unit.phase is Phase.BACKING_OFF:
            self._forget(unit)
        elif unit.phase is not Phase.KILLED:
            self._turn.do(act.Kill(unit.id))
            self._units.move(unit, Phase.KILLED, self._turn.now + self._kill_timeout)

    def kill_process(self, unit: Unit, process: ProcessId, reason: KillReason) -> None:
        is_being_stopped = unit.phase in (Phase.STOPPING, Phase.KILLED)
        if unit.phase is not Phase.BACKING_OFF and exit_rules.may_kill(reason, is_being_stopped):
            self._turn.do(act.KillProcess(process, reason))

    def release(self, unit: Unit, process: ProcessId | None) -> None:
        """Only the blocked process is killed where it is known, so that a shell around it can still clean up."""
        if process is None:
            self.kill(unit)
        elif unit.phase is Phase.STOPPING:
            self.kill_process(unit, process, KillReason.PEER_IS_DEAD)

    def forward(self, signum: int, only_if_caught: bool) -> None:
        for unit in self._units.of([role for role in self._plan.roles if role.kind is Kind.RANK]):
            if unit.phase is not Phase.BACKING_OFF:
                self._turn.do(act.Forward(unit.id, signum, only_if_caught))

    def kill_group(self) -> None:
        for unit in self._units.of([role for role in self._plan.roles if role.in_group]):
            self.kill(unit)

    def abort(self) -> None:
        self.hurried = True
        for unit in self._units.of(self._plan.roles):
            self.kill(unit)

    def begin_stop(self, stop: Stop) -> None:
        # Most scripts do not catch the scheduler's warning signal, and would die of it.
        self._rank_signal = signal.SIGTERM if stop.preempted else stop.signal
        for unit in self._units.of(self._plan.roles):
            if unit.phase is Phase.LINGERING:
                self.terminate(unit)

    def hurry(self) -> None:
        if not self.hurried:
            self._turn.announce(j.StopHurried())
        self.hurried = True
        for unit in self._units.of(self._plan.roles):
            if unit.phase is Phase.STOPPING and unit.role.kind is Kind.RANK:
                self.kill(unit)
        self._shorten()

    def finish_by(self, deadline: float, gone_by: float | None) -> None:
        """The host will kill everything then. Each stage but the first to stop keeps a share of the time."""
        stages, self._gone_by = self._plan.stages, min(self._gone_by, gone_by or math.inf)
        share = _RESERVED_SHARE * max(0.0, deadline - self._turn.now) / max(1, len(stages) - 1)
        for stage in stages:
            self._limits |= {role.name: min(deadline, self.limit_of(role)) for role in stage}
            deadline -= min(share, max(role.grace for role in stage))
        self._shorten()

    def _shorten(self) -> None:
        for unit in self._units.of(self._plan.roles):
            soon = self._turn.now + (self._kill_timeout if unit.phase is Phase.KILLED else self._grace(unit.role))
            if unit.phase in (Phase.STOPPING, Phase.KILLED) and unit.deadline is not None and unit.deadline > soon:
                self._units.move(unit, unit.phase, soon)

    @property
    def _kill_timeout(self) -> float:
        return min(self._plan.settings.kill_timeout, max(self._gone_by - self._turn.now, _LEAST_KILL_TIMEOUT))

    def _grace(self, role: Role) -> float:
        left = max(0.0, self.limit_of(role) - self._turn.now)
        return min(role.grace, left, HURRIED_GRACE if self.hurried else math.inf)
