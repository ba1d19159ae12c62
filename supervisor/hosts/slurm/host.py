"""A supervisor under Slurm: what `rankwarden slurm` tells it, and how much time a SIGTERM leaves it."""

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.outcome import Ending
from ...plan.model import Kind, Plan
from ...plan.settings import Settings
from ..base import ExitStatus, Host, Services
from . import step
from .secret import step_secret

if TYPE_CHECKING:
    from asyncio import Task

_QUERY_TIMEOUT = 3.0


class _Batch(NamedTuple):
    """The connection to the `rankwarden slurm` that started this supervisor; see `batch.py`."""

    #: A descriptor that gives a signal's number on each line.
    signals: int
    ending_file: str


class SlurmHost(Host):
    name = "Slurm"
    variable_prefixes = ("SLURM", "SRUN_", "PMI")
    allows_cgroup = False

    def __init__(self, plan: Plan, batch: _Batch | None) -> None:
        self.warning_signal = plan.settings.warning_signal if batch else None
        # The batch script runs on the first node.
        self.is_vital = batch is not None and plan.settings.node_rank == 0
        self._plan = plan
        self._batch = batch
        self._secret = step_secret(plan, os.environ)
        self._step_warnings = step.warnings(plan.settings, os.environ)
        self._query: Task[None] | None = None
        self._partial_line = b""

    @staticmethod
    def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
        return step.place(settings, environ)

    @classmethod
    def claim(cls, plan: Plan) -> Host | None:
        batch = None
        if ending_file := os.environ.pop(step.ENDING_VARIABLE, None):
            # The signals come on stdin, which the ranks must not read.
            batch = _Batch(os.dup(0), ending_file)
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
        host = cls(plan, batch) if "SLURM_JOB_ID" in os.environ else None
        os.environ.pop(step.PORT_VARIABLE, None)
        if "SLURM_STEP_ID" in os.environ:
            os.environ[step.OWNER_VARIABLE] = step.step_name(os.environ)
        return host

    def warnings(self) -> Sequence[str]:
        return self._step_warnings + [
            f"Slurm may send SIGTERM to the sink {role.name} together with the ranks; set shield = true to keep it up"
            for role in self._plan.roles
            if role.kind is Kind.SINK and not role.shield
        ]

    def shared_secret(self, state_folder: Path) -> str | None:
        return self._secret.read(state_folder) if self._secret else None

    def start(self, services: Services) -> None:
        self._services = services
        if self._batch:
            with contextlib.suppress(OSError):
                services.loop.add_reader(self._batch.signals, self._read_signals, self._batch.signals)

    def on_sigterm(self) -> None:
        if self._query is None or self._query.done():
            self._query = self._services.loop.create_task(self._learn_deadline(time.monotonic()))

    def finish(self, ending: Ending, status: ExitStatus) -> ExitStatus:
        if self._batch and os.environ.get("SLURM_NODEID") == "0":
            with contextlib.suppress(OSError), open(self._batch.ending_file, "w") as file:
                json.dump({"outcome": ending.outcome.value, "exit_code": status.exit_code}, file)
        return status

    def _read_signals(self, descriptor: int) -> None:
        if not (data := os.read(descriptor, 4096)):
            self._services.loop.remove_reader(descriptor)
        *lines, self._partial_line = (self._partial_line[-16:] + data).split(b"\n")
        for line in filter(bytes.isdigit, lines):
            self._services.on_signal(int(line))

    async def _learn_deadline(self, signalled_at: float) -> None:
        """`scancel --signal`, and the start of a preemption's GraceTime, are not followed by SIGKILL."""
        services, query = self._services, step.state_query(os.environ)
        both = [services.output_of(command, _QUERY_TIMEOUT) for command in (query, ["scontrol", "show", "config"])]
        state, config = [await output for output in both]
        # With no answer, as in a container or from a busy controller, a guess could cut a checkpoint short.
        if config and (state or await services.output_of(query, _QUERY_TIMEOUT)).strip() not in ("RUNNING", ""):
            wait = step.kill_wait_in(config)
            services.record(j.HostDeadlineLearnt(seconds=wait))
            # SIGKILL can come half a second early, and the result has still to be written.
            services.post(ev.HostDeadline(signalled_at + wait - min(3.0, 0.75 + wait / 10)))
