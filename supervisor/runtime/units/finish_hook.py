"""`on_finish`: the user's command, run after the last stage."""

import asyncio

from ...core.records import journal as j
from ...core.records.outcome import Ending
from ...plan.commands import Hook
from ...system.spawn import SpawnError
from ..job import Job
from ..journal import Journal


async def run_finish_hook(hook: Hook, ending: Ending, job: Job, journal: Journal) -> None:
    """Whatever becomes of it, the job's outcome stands."""
    launch = job.units.launcher.launch_of_hook(hook, ending, job.lifecycle.attempt)
    streams = [job.units.router.open_for_helper("on_finish", descriptor) for descriptor in (1, 2)]
    journal.record(j.OnFinishStarted())
    running = asyncio.ensure_future(
        job.processes.run(launch, streams[0].process_end, streams[1].process_end, patient=True)
    )
    await asyncio.sleep(0)
    for stream in streams:
        stream.started()
    interrupted = asyncio.ensure_future(job.interrupted.wait())
    await asyncio.wait([running, interrupted], timeout=hook.timeout, return_when=asyncio.FIRST_COMPLETED)
    interrupted.cancel()
    problem = None
    if running.cancel():
        problem = "it was interrupted" if job.interrupted.is_set() else f"it was killed after {hook.timeout:g} s"
    elif isinstance(running.exception(), SpawnError):
        problem = str(running.exception())
    elif status := running.result():
        problem = f"it ended with status {status}"
    for stream in streams:
        stream.close()
    journal.record(j.OnFinishFailed(problem) if problem else j.OnFinishDone())
