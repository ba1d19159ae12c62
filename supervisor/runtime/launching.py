"""The command line and environment of each process."""

import os

from ..core.events import UnitId
from ..plan import placeholders
from ..plan.model import Kind
from ..system.ports import Port, is_taken
from ..system.spawn import Launch, SpawnError
from .run import Run
from .seating import Seating


class Launcher:
    """Owns the ports that the job is told about."""

    def __init__(self, run: Run, seating: Seating) -> None:
        self._run = run
        self._seating = seating
        self._needs_port = any(map(seating.in_world, run.plan.roles))
        self._inherited = dict(os.environ)
        #: The ranks' meeting port, if we chose it.
        self.free_port: Port | None = None

    def begin_attempt(self) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        fixed = self._run.plan.meeting.port
        if not self._needs_port:
            return None
        if fixed is not None:
            advice = "choose another, or leave the port out to get a free one"
            return f"port {fixed} is already in use; {advice}" if is_taken(fixed) else None
        try:
            last, self.free_port = self.free_port, Port()
        except OSError as error:
            return f"cannot find a port for the ranks to meet on: {error.strerror}"
        if last:
            last.release()
        return None

    def launch_of(self, unit: UnitId, attempt: int, error_file: str) -> Launch:
        run, role = self._run, self._run.plan.role(unit.role)
        local_rank = self._seating.local_rank(unit)
        values = {"local_rank": str(local_rank)}

        def expand(template: str) -> str:
            return placeholders.expand(template, values.__getitem__)

        if role.script is not None:
            _require_script(expand(role.script))
        env = dict(self._inherited)
        if self._seating.in_world(role):
            port = self.free_port.number if self.free_port else run.plan.meeting.port or 0
            env |= self._seating.variables(unit, attempt, port, error_file, env)
        env |= {
            "RANKWARDEN_JOB": run.job_id,
            "RANKWARDEN_ROLE": role.name,
            "RANKWARDEN_INDEX": str(unit.position),
            "RANKWARDEN_ATTEMPT": str(attempt),
            "RANKWARDEN_RUN_DIR": str(run.folder.path),
        }
        return Launch(
            argv=[expand(argument) for argument in role.command],
            env=env,
            shares_stdin=role.kind is Kind.RANK,
            cpus=run.cpus[local_rank] if run.cpus and role.kind is Kind.RANK else None,
            file_limit=run.file_limit,
        )


def _require_script(path: str) -> None:
    """Python would only exit 2, which looks like a crash that is worth retrying."""
    if path.startswith("-"):
        return
    if not os.path.exists(path):
        raise SpawnError(f"cannot run {path}: No such file or directory", 127)
    if not os.access(path, os.R_OK):
        raise SpawnError(f"cannot run {path}: Permission denied", 126)
