"""The result, the user's commands, the last screen and the exit status, in that order."""

import asyncio
import time

import msgspec

from ...core.diagnosis.leavers import left_early
from ...core.records import journal as j
from ...core.records.outcome import Ending, Outcome
from ...hosts.base import ExitStatus
from ...plan.commands import LAST_EVENTS_WAIT, LAST_EVENTS_WAIT_AFTER_A_STOP
from ...report.record import bare_result
from ...report.summary import short_summary
from ...system import shortage
from ..control.server import ControlServer
from ..errors import guarded
from ..job import Job, Parts
from ..journal import Journal
from ..link import Link
from ..startup.run import Run
from ..units.error_file import pass_on_error_file
from .finish_hook import run_finish_hook
from .flushing import LastWrites

#: What `on_event` still gets after SIGKILL to the job, or after the last kill that a host's deadline allows.
_LAST_MOMENT = 1.0


async def finish(ending: Ending, job: Job, parts: Parts, link: Link, control: ControlServer) -> None:
    run, journal, cluster, settings = parts.run, parts.journal, parts.cluster, parts.run.plan.settings
    was_stopped = ending.outcome in (Outcome.STOPPED, Outcome.PREEMPTED)
    last_writes = LastWrites(journal, run.host, job.stop_waiting, settings.grace if was_stopped else None)
    with guarded():
        leavers = ending.left_early if cluster else left_early(parts.collector.final_counts())
        if leavers and ending.outcome is Outcome.COMPLETED:
            journal.record(j.RanksLeftEarly(leavers))
    # They were kept for stopping the job's processes, which have gone. Kept state and the result need them now.
    shortage.release_descriptors()
    with guarded():
        await parts.last_write.finish(ending, job.stop_waiting)
    is_fatal = ending.outcome is Outcome.FAILED and ending.exit_code in settings.fatal_exit_codes
    fatal_status = settings.fatal_status if is_fatal else None
    await _write_result(run, journal, ending, fatal_status, parts.units.step)
    if ending.outcome is not Outcome.COMPLETED:
        with guarded():
            link.send(summary=short_summary(journal.job))
    if cluster:
        await cluster.close(job.stop_waiting)
    parts.units.store.close()
    last_events = asyncio.ensure_future(_tell_last_events(job, parts, was_stopped))
    if (hook := settings.on_finish) and (cluster is None or cluster.runs_finish_hook):
        # It may read the result.
        await last_writes.flush_disks()
        if not job.interrupted.is_set():
            with guarded():
                run.host.on_deadline(time.monotonic() + hook.timeout)
            with guarded():
                launch = parts.launcher.launch_of_hook(hook, ending, parts.lifecycle.attempt)
                await run_finish_hook(launch, hook.timeout, parts.processes, parts.router, journal, job.interrupted)
    if parts.notifier:
        with guarded():
            run.host.on_deadline(time.monotonic() + LAST_EVENTS_WAIT)
        await last_events
    journal.show_last_screen()
    status = ExitStatus(fatal_status or ending.exit_code, ending.die_by)
    with guarded():
        status = run.host.finish(ending, status)
    link.send(ending=status._asdict())
    await asyncio.gather(last_writes.flush_disks(), parts.starter.cache_writer.flush())
    await last_writes.flush_consoles()
    journal.disk.writer.put(lambda _: control.remove())
    await journal.flush()


async def _tell_last_events(job: Job, parts: Parts, was_stopped: bool) -> None:
    if parts.notifier is None:
        return
    now, seconds = time.monotonic(), LAST_EVENTS_WAIT_AFTER_A_STOP if was_stopped else LAST_EVENTS_WAIT
    seconds = min(seconds, parts.lifecycle.host_deadline + _LAST_MOMENT - now)
    with guarded():
        if job.was_aborted:
            await parts.notifier.close(min(seconds, _LAST_MOMENT), asyncio.Event())
        else:
            await parts.notifier.close(seconds, job.interrupted)


async def _write_result(run: Run, journal: Journal, ending: Ending, fatal_status: int | None, step: int | None) -> None:
    await journal.flush()
    last_step = msgspec.UNSET if step is None else step
    journal.record(j.JobFinished(ending.outcome.value, ending.exit_code, ending.verdict, fatal_status, last_step))
    # The outcome comes straight from the core, so an error in the fold loses only the details.
    bare = bare_result(ending.outcome.value, ending.exit_code, msgspec.to_builtins(ending.verdict))
    result = bare | {"id": run.job_id, "name": run.plan.name}
    with guarded():
        result = journal.job.result() | {key: bare[key] for key in ("outcome", "exit_code", "culprit", "victims")}
    result["fatal_status"] = fatal_status

    def write(_: bytes) -> None:
        try:
            shortage.retry(lambda: run.folder.write_result(result))
        except OSError as error:
            journal.disk.report_error(f"{run.folder.result}: {error.strerror}")

    # A request to the control socket may have reserved them again.
    shortage.release_descriptors()
    if verdict := ending.verdict:
        journal.disk.writer.put(lambda _: pass_on_error_file(verdict.culprit, time.time()))
    journal.disk.writer.put(write)
    await journal.flush()
