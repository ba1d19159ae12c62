"""The command line and environment of each process."""

import os
from collections.abc import Callable, Mapping

from ..core.events import UnitId
from ..core.outcome import Ending
from ..inside.channel import ADDRESS_VARIABLE, LOADER_VARIABLE, PROBE_VARIABLE
from ..inside.disguise import OUR_FOLDER
from ..plan import placeholders
from ..plan.commands import Hook
from ..plan.model import Kind, Role
from ..system.ports import Port, is_taken
from ..system.spawn import Launch, SpawnError
from .run import Run
from .seating import Seating


class Launcher:
    """Owns the ports that the job is told about."""

    def __init__(self, run: Run, seating: Seating, switchboard_address: str) -> None:
        self._run = run
        self._seating = seating
        self._needs_port = any(map(seating.in_world, run.plan.roles))
        self._address = switchboard_address
        self._own_environment = dict(os.environ)
        self._named_ports: dict[str, Port] = {}
        #: The ranks' meeting port, if we chose it.
        self.free_port: Port | None = None

    def begin_attempt(self) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        fixed, last = self._run.plan.meeting.port, self.free_port
        if self._needs_port and fixed is not None and is_taken(fixed):
            return f"port {fixed} is already in use; choose another, or leave the port out to get a free one"
        try:
            # Named ports last for the whole job, because sinks do.
            self._named_ports = self._named_ports or {name: Port() for name in self._run.plan.port_names}
            if self._needs_port and fixed is None:
                self.free_port = Port()
        except OSError as error:
            return f"cannot find a free port: {error.strerror}"
        if last:
            last.release()
        return None

    @property
    def ports(self) -> dict[str, int]:
        return {name: port.number for name, port in self._named_ports.items()}

    def expander(self, unit: UnitId, attempt: int) -> Callable[[str], str]:
        # A pool that serves one rank goes by that rank's numbers.
        numbered = self._seating.owner(unit) or unit
        rank, local_rank = self._seating.rank(numbered), self._seating.local_rank(numbered)
        return self._expander(attempt, rank=rank, local_rank=local_rank, index=unit.position)

    def launch_of(self, unit: UnitId, attempt: int, error_file: str) -> Launch:
        run, role = self._run, self._run.plan.role(unit.role)
        expand = self.expander(unit, attempt)
        cwd = role.cwd and os.path.join(run.plan.folder or "", expand(role.cwd))
        if role.script is not None and not role.script.startswith("-") and os.path.isdir(cwd or "."):
            _require_script(os.path.join(cwd or "", expand(role.script)))
        wanted = {name: expand(value) for name, value in role.env.items()}
        port = self.free_port.number if self.free_port else run.plan.meeting.port or 0
        env = self._seating.environment(unit, attempt, port, error_file, self._inherited(attempt), wanted)
        env |= {"RANKWARDEN_ROLE": role.name, "RANKWARDEN_INDEX": str(unit.position), ADDRESS_VARIABLE: self._address}
        if run.plan.settings.probe:
            env[PROBE_VARIABLE] = role.kind.value
            if run.plan.settings.loader_start != "script":
                env[LOADER_VARIABLE] = run.plan.settings.loader_start
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [_PROBE_FOLDER, env.get("PYTHONPATH")]))
        if owner := self._seating.owner(unit):
            env["RANKWARDEN_OWNER_RANK"] = str(self._seating.rank(owner))
        is_rank = role.kind is Kind.RANK
        return Launch(
            argv=[expand(argument) for argument in role.command],
            env=env,
            cwd=cwd,
            shares_stdin=is_rank,
            cpus=run.cpus[self._seating.local_rank(unit)] if run.cpus and is_rank else None,
            shielded=role.shield,
            stop_signal=role.stop_signal,
            file_limit=run.file_limit,
        )

    def varying(self, role: Role) -> frozenset[str]:
        """The variables that may differ between a role's processes, or between its attempts."""
        per_process = {"rank", "local_rank", "index", "attempt"}
        own = {name for name, value in role.env.items() if per_process & set(placeholders.names_in(value))}
        ours = {"RANKWARDEN_INDEX", "RANKWARDEN_ATTEMPT", "RANKWARDEN_OWNER_RANK", PROBE_VARIABLE}
        return frozenset(own | ours | self._seating.varying(role, self._own_environment))

    def launch_of_hook(self, hook: Hook, ending: Ending, attempt: int) -> Launch:
        expand = self._expander(attempt, outcome=ending.outcome.value, exit_code=ending.exit_code)
        return Launch(
            argv=[expand(argument) for argument in hook.command],
            env={
                **self._inherited(attempt),
                "RANKWARDEN_OUTCOME": ending.outcome.value,
                "RANKWARDEN_EXIT_CODE": str(ending.exit_code),
                "RANKWARDEN_RESULT": str(self._run.folder.result),
            },
            cwd=self._run.plan.folder,
            shares_stdin=False,
            file_limit=self._run.file_limit,
        )

    def _inherited(self, attempt: int) -> dict[str, str]:
        # Those of an outer job would describe the wrong one.
        env = {name: value for name, value in self._own_environment.items() if name not in _ABOUT_ONE_PROCESS}
        if self._run.plan.folder is not None:
            # `run` passes -u. Without this, a line that a readiness check waits for could sit in a buffer.
            env.setdefault("PYTHONUNBUFFERED", "1")
        return env | {
            "RANKWARDEN_JOB": self._run.job_id,
            "RANKWARDEN_ATTEMPT": str(attempt),
            "RANKWARDEN_RUN_DIR": str(self._run.folder.path),
        }

    def _expander(self, attempt: int, **particular: object) -> Callable[[str], str]:
        values: Mapping[str, object] = {"attempt": attempt, "run_dir": self._run.folder.path, **particular}

        def value_of(name: str) -> str:
            family, _, member = name.partition(".")
            if family == "env":
                return self._own_environment[member]
            return str(self.ports.get(member, "") if family == "port" else values[name])

        return lambda template: placeholders.expand(template, value_of)


_ABOUT_ONE_PROCESS = (
    "RANKWARDEN_ROLE",
    "RANKWARDEN_INDEX",
    "RANKWARDEN_OWNER_RANK",
    ADDRESS_VARIABLE,
    PROBE_VARIABLE,
    LOADER_VARIABLE,
)
_PROBE_FOLDER = os.path.join(OUR_FOLDER, "boot")


def _require_script(path: str) -> None:
    """Python would only exit 2, which looks like a crash that is worth retrying."""
    if not os.path.exists(path):
        raise SpawnError(f"cannot run {path}: No such file or directory", 127)
    if not os.access(path, os.R_OK, effective_ids=True):
        raise SpawnError(f"cannot run {path}: Permission denied", 126)
