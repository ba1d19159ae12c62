"""`on_finish`: the user's command, run after the last stage."""

import asyncio

from ...core.records import journal as j
from ...system.spawn import Launch, SpawnError
from ..journal import Journal
from ..output.routing import Router
from ..output.stream import Stream
from ..processes.children import Processes
from ..processes.retrying import retrying


async def run_finish_hook(
    launch: Launch, timeout: float, processes: Processes, router: Router, journal: Journal, interrupt: asyncio.Event
) -> None:
    """Its result never changes the job's outcome."""
    streams: list[Stream] = []

    async def open_streams() -> None:
        for descriptor in (1, 2)[len(streams) :]:
            streams.append(router.open_for_helper("on_finish", descriptor))
            streams[-1].start_reading()

    async def run() -> int:
        await retrying(open_streams)
        return await processes.run(launch, streams[0].process_end, streams[1].process_end, wait_for_leftovers=True)

    journal.record(j.OnFinishStarted())
    running = asyncio.ensure_future(run())
    interrupted = asyncio.ensure_future(interrupt.wait())
    await asyncio.wait([running, interrupted], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    interrupted.cancel()
    problem = None
    if running.cancel():
        problem = "it was interrupted" if interrupt.is_set() else f"it was killed after {timeout:g} s"
    elif isinstance(running.exception(), SpawnError | OSError):
        problem = str(running.exception())
    elif status := running.result():
        problem = f"it ended with status {status}"
    for stream in streams:
        stream.close()
    journal.record(j.OnFinishFailed(problem) if problem else j.OnFinishDone())
