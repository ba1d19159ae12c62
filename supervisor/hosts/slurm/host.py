"""A supervisor under Slurm: what `rankwarden slurm` tells it, and how much time a SIGTERM leaves it."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ...core.records import events as ev
from ...core.records import journal as j
from ...core.records.outcome import Cause, Ending
from ...plan.model import Kind, Plan
from ...plan.settings import Settings
from ..base import ExitStatus, Host, Services
from . import queries, step
from .secret import step_secret

if TYPE_CHECKING:
    from asyncio import Task

_QUERY_TIMEOUT = 3.0
_QUERY_TRIES = 3
#: How many nodes look after a job that has lost its first. More would flood the controller.
_WATCHING_NODES = 3
#: What the supervisor sends to the guardian. Other hosts hear it too, and systemd ignores such keys.
_ENDING_PREFIX, _NODE_LOST = "X_RANKWARDEN_ENDING=", "X_RANKWARDEN_NODE_LOST=1"


class _Batch(NamedTuple):
    """The connection to the `rankwarden slurm` that started this supervisor; see `batch.py`."""

    #: A descriptor that gives a signal's number on each line.
    signals: int
    ending_file: str
    #: One that it holds on its own machine.
    port: int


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
        self._last_sigterm = 0.0
        self._has_deadline = False
        self._partial_line = b""

    @staticmethod
    def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
        return step.place(settings, environ)

    @classmethod
    def claim(cls, plan: Plan) -> Host | None:
        batch = None
        if ending_file := os.environ.pop(step.ENDING_VARIABLE, None):
            # The signals come on stdin, which the ranks must not read.
            batch = _Batch(os.dup(0), ending_file, step.number(os.environ, step.PORT_VARIABLE))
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
        self._last_sigterm = time.monotonic()
        if not self._has_deadline and (self._query is None or self._query.done()):
            self._query = self._services.loop.create_task(self._learn_deadline())

    def finish(self, ending: Ending, status: ExitStatus) -> ExitStatus:
        """The guardian does the work, so that the loop waits for no disk and no command."""
        cause = ending.verdict.culprit.cause if ending.verdict else None
        node = step.number(os.environ, "SLURM_NODEID")
        if self._batch and node == 0:
            text = msgspec.json.encode([status.exit_code, ending.outcome, cause]).decode()
            self._services.send_to_guardian(_ENDING_PREFIX + text)
        elif self._batch and node <= _WATCHING_NODES and cause is Cause.NODE_LOST:
            self._services.send_to_guardian(_NODE_LOST)
        return status

    def relay(self, text: str) -> None:
        if self._batch and text.startswith(_ENDING_PREFIX):
            with contextlib.suppress(OSError):
                Path(self._batch.ending_file).write_text(text.removeprefix(_ENDING_PREFIX))
        elif self._batch and text == _NODE_LOST:
            from .first_node import requeue_if_lost

            requeue_if_lost(self._batch.port, self._plan.settings.max_requeues)

    def _read_signals(self, descriptor: int) -> None:
        if not (data := os.read(descriptor, 4096)):
            self._services.loop.remove_reader(descriptor)
        *lines, self._partial_line = (self._partial_line[-16:] + data).split(b"\n")
        for line in filter(bytes.isdigit, lines):
            self._services.on_signal(int(line))

    async def _learn_deadline(self) -> None:
        """`scancel --signal`, and the start of a preemption's GraceTime, are not followed by SIGKILL."""
        services, asked_about = self._services, None
        # A SIGTERM that comes while we ask may be the one that counts, so it gets a question of its own.
        while asked_about != self._last_sigterm:
            asked_about = self._last_sigterm
            # With no answer, as in a container or from a busy controller, a guess could cut a checkpoint short.
            if (wait := await self._time_left()) is not None:
                services.record(j.HostDeadlineLearnt(seconds=wait))
                # SIGKILL can come half a second early, and the result has still to be written.
                services.post(ev.HostDeadline(self._last_sigterm + wait - min(3.0, 0.75 + wait / 10)))
                self._has_deadline = True
                return

    async def _time_left(self) -> float | None:
        """KillWait, if Slurm is ending the job."""
        ask, is_ending, wait = self._services.output_of, None, None
        for _ in range(_QUERY_TRIES):
            if is_ending is None:
                is_ending = queries.is_ending(await ask(queries.state_query(os.environ), _QUERY_TIMEOUT), os.environ)
            if is_ending and wait is None:
                wait = queries.kill_wait_in(await ask(queries.CONFIG, _QUERY_TIMEOUT))
        return wait
