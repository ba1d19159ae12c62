"""The checks before an attempt. Those that the user asked for can refuse it; the others only warn."""

import asyncio
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence

from ...core.diagnosis import traces
from ...core.records import journal as j
from ...plan.preflight import Preflight
from ...system import node_checks
from ...system.linux import scratch_file
from ...system.spawn import SpawnError
from ..journal import Journal
from ..processes.children import Processes
from ..processes.retrying import retrying
from ..startup.run import Run
from .launching import Launcher

#: More than Docker's usual /dev/shm, which is too small for DataLoader workers.
_SMALL_SHM = 100 * 2**20
#: The driver frees a dead process's GPU some time after its exit.
_GPU_TIMEOUT, _GPU_PAUSE = 10.0, 0.25


class Preflights:
    def __init__(self, run: Run, launcher: Launcher, processes: Processes, journal: Journal) -> None:
        self._run = run
        self._launcher = launcher
        self._processes = processes
        self._journal = journal
        self._task: asyncio.Task[str | None] | None = None

    def begin(self, checks: Preflight, attempt: int, done: Callable[[str | None], None]) -> None:
        """Calls back with what is wrong, or None."""
        self.cancel()
        self._task = asyncio.ensure_future(self._within_the_limit(checks, attempt))
        self._task.add_done_callback(lambda task: None if task.cancelled() else done(task.result()))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def start_warning_checks(self) -> None:
        """They run on a thread beside the start, so that they do not delay the job."""
        loop, asked = asyncio.get_running_loop(), self._run.plan.settings.preflight or Preflight()

        def look() -> None:
            for problem in filter(None, self._unrequested_checks(asked)):
                loop.call_soon_threadsafe(lambda text: self._journal.record(j.Note(text=text)), problem)

        loop.run_in_executor(None, look)

    def _unrequested_checks(self, asked: Preflight) -> Iterator[str | None]:
        if asked.shm is None and os.path.isdir("/dev/shm") and node_checks.lacks_space("/dev/shm", _SMALL_SHM):
            yield "/dev/shm has under 100 MiB free, which DataLoader workers and NCCL may run out of"
        if asked.infiniband is None and node_checks.infiniband_ports():
            yield node_checks.lacks_infiniband(1)
        if asked.gpus is None and os.path.exists("/dev/nvidiactl"):
            yield node_checks.lacks_gpus(0, self._is_ours)

    async def _within_the_limit(self, checks: Preflight, attempt: int) -> str | None:
        try:
            problem = await asyncio.wait_for(self._first_problem(checks, attempt), checks.timeout)
        except asyncio.TimeoutError:
            problem = f"it did not finish within {checks.timeout:g} s"
        except Exception as error:
            problem = str(error)
        return problem and f"the preflight failed: {problem}"

    async def _first_problem(self, checks: Preflight, attempt: int) -> str | None:
        # On a thread, since these checks block on a dead mount or a stuck driver.
        if problem := await asyncio.to_thread(lambda: next(filter(None, self._built_in(checks)), None)):
            return problem
        for command in checks.commands:
            if problem := await self._try(command, attempt):
                return problem
        return None

    def _built_in(self, checks: Preflight) -> Iterator[str | None]:
        if checks.shm:
            yield node_checks.lacks_space("/dev/shm", checks.shm)
        for folder, size in checks.disk.items():
            place = os.path.join(self._run.plan.folder or "", os.path.expanduser(folder))
            yield node_checks.lacks_space(os.path.abspath(place) if folder else str(self._run.folder.path), size)
        if checks.infiniband:
            yield node_checks.lacks_infiniband(checks.infiniband)
        give_up_at = time.monotonic() + _GPU_TIMEOUT
        while checks.gpus and (problem := node_checks.lacks_gpus(checks.gpus, self._is_ours)):
            if "in use" not in problem or time.monotonic() > give_up_at:
                yield problem
            time.sleep(_GPU_PAUSE)

    def _is_ours(self, pid: int) -> bool:
        return self._processes.tree_of(pid) is not None

    async def _try(self, command: Sequence[str], attempt: int) -> str | None:
        launch = self._launcher.launch_of_command(command, attempt)

        async def open_scratch_file() -> int:
            return scratch_file()

        with open(await retrying(open_scratch_file), "rb") as output:
            try:
                status = await self._processes.run(launch, output.fileno(), output.fileno())
            except SpawnError as error:
                return str(error)
            output.seek(max(0, os.fstat(output.fileno()).st_size - 4096))
            said = traces.last_lines(output.read().decode(errors="replace"))[-1:]
        return ": ".join([f"`{shlex.join(launch.argv)}` ended with status {status}", *said]) if status else None
