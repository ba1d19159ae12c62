"""The command line and environment of each process."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...core.records.identity import UnitId
from ...core.records.outcome import Ending
from ...core.records.placement import Placement
from ...frameworks.base import Framework
from ...inside.channel import (
    ADDRESS_VARIABLE,
    KEEP_STATE_VARIABLE,
    LAUNCH_VARIABLE,
    LOADER_VARIABLE,
    PROBE_VARIABLE,
    STORE_VARIABLE,
)
from ...inside.exec import EXEC_VARIABLE
from ...inside.patching import BOOT_FOLDER, BOOT_FOR_EMPTY
from ...plan import placeholders
from ...plan.commands import Hook
from ...plan.model import Kind, Role
from ...system import shell_scripts
from ...system.ports import Port, is_taken
from ...system.spawn import Launch
from ..startup.layout import RankLayout
from ..startup.run import Run
from ..warm.eligibility import ARGUMENTS, names_python
from .store_port import StorePort


class AttemptPlacement(Struct, frozen=True):
    """What the nodes have agreed on for an attempt."""

    placement: Placement
    named_ports: Mapping[str, int]
    job_id: str
    interface: str | None


class Launcher:
    """Builds each process's `Launch`, and owns the ports that the job is told about."""

    def __init__(self, run: Run, framework: Framework, probe_address: str) -> None:
        self.layout = RankLayout.alone(run.plan, framework)
        self.ports: Mapping[str, int] = {}
        self.store_port = StorePort(run.plan, framework)
        self._shared_port: int | None = None
        self._has_begun = False
        self._run = run
        self._framework = framework
        self._job_id = run.job_id
        self._address = probe_address
        self._own_environment = dict(os.environ)
        self._ports_needed = self.layout.ports_needed
        self._varying = {role.name: self._find_varying(role) for role in run.plan.roles}
        self._named_ports: dict[str, Port] = {}
        self._in_use: list[Port] = []
        self._next_ports: list[Port] = []

    @property
    def free_ports(self) -> list[int]:
        """The ports that we chose for this attempt, and that another program may have taken since."""
        fixed = self._run.plan.meeting.port is not None or self.layout.placement.sites[0].serves_store
        return [port.number for port in self._in_use[fixed:]]

    @property
    def own_named_ports(self) -> dict[str, int]:
        # They last for the whole job, because sinks do.
        self._named_ports = self._named_ports or {name: Port() for name in self._run.plan.port_names}
        return {name: port.number for name, port in self._named_ports.items()}

    @property
    def next_ports(self) -> tuple[int, ...]:
        """The ports for the next attempt. They are chosen ahead, so that agreeing on them needs no extra message."""
        if self._ports_needed and not self._next_ports:
            self._next_ports = [Port() for _ in range(self._ports_needed)]
            # If it cannot listen, rank 0 serves that attempt's store.
            with contextlib.suppress(OSError):
                self.store_port.reserve(self._run.plan.meeting.port or self._next_ports[0].number)
        numbers = [port.number for port in self._next_ports]
        given = self._run.plan.meeting.port or (self._shared_port if self.will_serve_store else None)
        return (given, *numbers[1:]) if given and numbers else tuple(numbers)

    @property
    def will_serve_store(self) -> bool:
        """On the first of `next_ports`, if this node comes first in the next attempt."""
        return self.store_port.is_wanted and self.store_port.is_reserved

    def share_nodes_store(self, port: int | None) -> None:
        """Give the first attempt this port, at which the node serves the nodes' store, as its MASTER_PORT."""
        self._shared_port = None if self._has_begun else port

    def begin_attempt(self, agreed: AttemptPlacement | None) -> str | None:
        """Returns why the attempt cannot start, if it cannot."""
        plan, fixed = self._run.plan, self._run.plan.meeting.port
        if self._ports_needed and fixed is not None and is_taken(fixed):
            return f"port {fixed} is already in use; choose another, or leave the port out to get a free one"
        try:
            ports, self.ports = self.next_ports, agreed.named_ports if agreed else self.own_named_ports
        except OSError as error:
            return f"cannot find a free port: {error.strerror}"
        if agreed:
            self.layout = RankLayout(plan, self._framework, agreed.placement, agreed.interface)
            self._job_id = agreed.job_id
        else:
            self.layout = RankLayout.alone(plan, self._framework, ports, self.will_serve_store)
        self.store_port.begin_attempt(self.serves_store and self.master_port != self._shared_port)
        for port in self._in_use:
            port.release()
        self._in_use, self._next_ports, self._shared_port, self._has_begun = self._next_ports, [], None, True
        return None

    @property
    def serves_store(self) -> bool:
        return self.layout.placement.node == 0 and self.layout.placement.here.serves_store

    @property
    def master_port(self) -> int:
        return next(iter(self.layout.placement.sites[0].ports), 0)

    def expander(self, unit: UnitId, attempt: int) -> Callable[[str], str]:
        # A pool process that serves one rank uses that rank's numbers.
        numbered = self.layout.owner(unit) or unit
        rank, local_rank = self.layout.rank(numbered), self.layout.local_rank(numbered)
        return self._expander(
            attempt, rank=rank, local_rank=local_rank, index=unit.position, endpoint=self.layout.endpoint(unit)
        )

    def launch_of(self, unit: UnitId, attempt: int, error_file: str) -> Launch:
        run, role = self._run, self._run.plan.role(unit.role)
        expand = self.expander(unit, attempt)
        cwd = role.cwd and os.path.join(run.plan.folder or "", expand(role.cwd))
        wanted = {name: expand(value) for name, value in role.env.items()}
        env = self.layout.environment(unit, attempt, error_file, self._inherited(attempt), wanted)
        env |= {"RANKWARDEN_ROLE": role.name, "RANKWARDEN_INDEX": str(unit.position), ADDRESS_VARIABLE: self._address}
        if run.plan.settings.probe:
            env[PROBE_VARIABLE] = role.kind.value
            if run.plan.settings.loader_start != "script":
                env[LOADER_VARIABLE] = run.plan.settings.loader_start
            if run.plan.settings.keep_state and role.kind is Kind.RANK:
                env[KEEP_STATE_VARIABLE] = "1"
            env["PYTHONPATH"] = _with_probe(env.get("PYTHONPATH"), role.command[0])
        if (first := self.layout.placement.sites[0]).serves_store and self.layout.in_world(role):
            ports = [self.master_port, *filter(None, [run.plan.meeting.endpoint_port])]
            env[STORE_VARIABLE] = " ".join(map(str, [first.address, *ports]))
        if owner := self.layout.owner(unit):
            env["RANKWARDEN_OWNER_RANK"] = str(self.layout.rank(owner))
        is_rank = role.kind is Kind.RANK
        return Launch(
            argv=[expand(argument) for argument in role.command],
            env=env,
            cwd=cwd,
            shares_stdin=is_rank,
            cpus=run.cpus[self.layout.local_rank(unit)] if run.cpus and is_rank else None,
            shielded=role.shield,
            stop_signal=role.stop_signal,
            file_limit=run.file_limit,
        )

    def varying(self, role: Role) -> frozenset[str]:
        """The variables that may differ between a role's processes or its attempts, and ARGUMENTS if those may."""
        return self._varying[role.name]

    def _find_varying(self, role: Role) -> frozenset[str]:
        per_process = {"rank", "local_rank", "index", "attempt", "endpoint"}
        if self._run.plan.rendezvous:
            per_process |= {"master_addr", *(f"port.{name}" for name in self._run.plan.port_names)}
        own = {name for name, value in role.env.items() if per_process & set(placeholders.names_in(value))}
        own |= {ARGUMENTS for word in role.command if per_process & set(placeholders.names_in(word))}
        own |= {"RANKWARDEN_JOB"} if self._run.plan.rendezvous else set()
        ours = {"RANKWARDEN_INDEX", "RANKWARDEN_ATTEMPT", "RANKWARDEN_OWNER_RANK", PROBE_VARIABLE, STORE_VARIABLE}
        return frozenset(own | ours | self.layout.varying(role, self._own_environment))

    def launch_of_hook(self, hook: Hook, ending: Ending, attempt: int) -> Launch:
        launch = self.launch_of_command(hook.command, attempt, outcome=ending.outcome.value, exit_code=ending.exit_code)
        about_the_end = {
            "RANKWARDEN_OUTCOME": ending.outcome.value,
            "RANKWARDEN_EXIT_CODE": str(ending.exit_code),
            "RANKWARDEN_RESULT": str(self._run.folder.result),
        }
        return replace(launch, env={**launch.env, **about_the_end})

    def launch_of_command(self, command: Sequence[str], attempt: int, **particular: object) -> Launch:
        """For a command of the user's that belongs to no role."""
        return Launch(
            argv=list(map(self._expander(attempt, **particular), command)),
            env=self._inherited(attempt),
            cwd=self._run.plan.folder,
            shares_stdin=False,
            file_limit=self._run.file_limit,
        )

    def _inherited(self, attempt: int) -> dict[str, str]:
        # If we run inside another rankwarden job, these variables describe that job.
        env = {name: value for name, value in self._own_environment.items() if name not in _ABOUT_ONE_PROCESS}
        if self._run.plan.folder is not None:
            # `run` passes -u. Without this, a line that a readiness check waits for could sit in a buffer.
            env.setdefault("PYTHONUNBUFFERED", "1")
        return env | {
            "RANKWARDEN_JOB": self._job_id,
            "RANKWARDEN_ATTEMPT": str(attempt),
            "RANKWARDEN_RUN_DIR": str(self._run.shared_folder),
        }

    def _expander(self, attempt: int, **particular: object) -> Callable[[str], str]:
        values: Mapping[str, object] = {
            "attempt": attempt,
            "run_dir": self._run.shared_folder,
            "master_addr": self.layout.placement.sites[0].address,
            **particular,
        }

        def value_of(name: str) -> str:
            family, _, member = name.partition(".")
            if family == "env":
                return self._own_environment[member]
            return str(self.ports.get(member, "") if family == "port" else values[name])

        return lambda template: placeholders.expand(template, value_of)


def fitted_to_wrappers(launch: Launch) -> Launch:
    """A wrapper may ask whether PYTHONPATH is set. It reads the disk, so call it on a thread."""
    env = dict(launch.env)
    if env.pop("PYTHONPATH", None) != BOOT_FOR_EMPTY:
        return launch
    if path := shell_scripts.in_place_of_empty_pythonpath(shell_scripts.text_of(launch.argv, launch.cwd or ".")):
        env["PYTHONPATH"] = path
    return replace(launch, env=env)


def _with_probe(path: str | None, program: str) -> str:
    if path:
        return os.pathsep.join([BOOT_FOLDER, path])
    return BOOT_FOLDER if names_python(program) else BOOT_FOR_EMPTY


_ABOUT_ONE_PROCESS = (
    "RANKWARDEN_ROLE",
    "RANKWARDEN_INDEX",
    "RANKWARDEN_OWNER_RANK",
    ADDRESS_VARIABLE,
    PROBE_VARIABLE,
    LOADER_VARIABLE,
    KEEP_STATE_VARIABLE,
    STORE_VARIABLE,
    EXEC_VARIABLE,
    LAUNCH_VARIABLE,
)
