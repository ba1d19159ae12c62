"""A supervisor under Slurm: what `rankwarden slurm` tells it, and how long a SIGTERM leaves it."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence

from ..core.records import events as ev
from ..core.records import journal as j
from ..hosts.slurm import step
from ..system.linux import scratch_file
from ..system.spawn import Launch, SpawnError
from .journal import Journal
from .processes.children import Processes
from .startup.run import Run

_TIMEOUT = 3.0


class Scheduler:
    def __init__(
        self,
        run: Run,
        processes: Processes,
        journal: Journal,
        on_signal: Callable[[int], None],
        post: Callable[[ev.Event], None],
    ) -> None:
        self._run = run
        self._processes = processes
        self._journal = journal
        self._on_signal = on_signal
        self._post = post
        self._inquiry: asyncio.Task[None] | None = None
        self._heard = b""
        if run.batch:
            with contextlib.suppress(OSError):
                asyncio.get_running_loop().add_reader(run.batch.orders, self._read_orders, run.batch.orders)

    def on_sigterm(self) -> None:
        if self._inquiry is None or self._inquiry.done():
            self._inquiry = asyncio.ensure_future(self._learn_deadline(time.monotonic()))

    def _read_orders(self, descriptor: int) -> None:
        """A signal's number on each line."""
        if not (data := os.read(descriptor, 4096)):
            asyncio.get_running_loop().remove_reader(descriptor)
        *lines, self._heard = (self._heard[-16:] + data).split(b"\n")
        for line in filter(bytes.isdigit, lines):
            self._on_signal(int(line))

    async def _learn_deadline(self, signalled_at: float) -> None:
        """`scancel --signal`, and the start of a preemption's GraceTime, are not followed by SIGKILL."""
        query = step.state_query(os.environ)
        state, config = await asyncio.gather(self._output_of(query), self._output_of(["scontrol", "show", "config"]))
        # With no answer, as in a container or from a busy controller, a guess could cut a checkpoint short.
        if config and (state or await self._output_of(query)).strip() not in ("RUNNING", ""):
            wait = step.kill_wait_in(config)
            self._journal.record(j.HostDeadline(seconds=wait))
            # SIGKILL can come half a second early, and the result has still to be written.
            self._post(ev.HostDeadline(signalled_at + wait - min(3.0, 0.75 + wait / 10)))

    async def _output_of(self, command: Sequence[str]) -> str:
        launch = Launch(
            argv=command, env=os.environ, shares_stdin=False, shielded=True, file_limit=self._run.file_limit
        )
        with open(scratch_file(), "rb") as output:
            with contextlib.suppress(SpawnError, asyncio.TimeoutError):
                await asyncio.wait_for(self._processes.run(launch, stdout=output.fileno()), _TIMEOUT)
            output.seek(0)
            return output.read().decode(errors="replace")


def tell_the_batch_script(run: Run, outcome: str, exit_code: int | None) -> None:
    if run.batch and os.environ.get("SLURM_NODEID") == "0":
        with contextlib.suppress(OSError), open(run.batch.ending_file, "w") as file:
            json.dump({"outcome": outcome, "exit_code": exit_code}, file)
