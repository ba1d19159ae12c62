"""The supervisor's process, from its first journal entry to its last screen."""

import asyncio
import contextlib
import os
import signal
import threading
import time
import warnings
from typing import Any

import msgspec
import uvloop

from ..core.records import journal as j
from ..core.records.journal_format import JOURNAL_VERSION
from ..core.records.outcome import Ending, Outcome
from ..report.record import bare_result
from ..runs import pruning
from ..runs.folder import fallback_jobs_folder, is_own_folder, jobs_folder
from ..system import linux
from ..system.linux import host_name
from ..system.signals import SignalQueue
from .control.handlers import handlers
from .control.server import ControlServer
from .diagnosis.error_file import pass_on_error_file
from .errors import guarded, internal_error
from .job import Job
from .journal import Journal
from .link import Link
from .service import ServiceReporter
from .startup.run import Run

#: What a slow console gets for the last screen once we have stopped waiting for it.
_LAST_WRITE_TIMEOUT = 1.0


def supervise(run: Run, link: Link, signals: SignalQueue) -> None:
    # Between fork and exec our children make system calls only, so the writer threads are harmless.
    warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
    uvloop.new_event_loop().run_until_complete(_supervise(run, link, signals))


async def _supervise(run: Run, link: Link, signals: SignalQueue) -> None:
    adopts = linux.become_subreaper()
    if (hello := link.receive(wait=True)) is None:
        return
    journal = Journal(run)
    _survive_own_errors(journal)
    service = ServiceReporter(run, link, journal)
    on_deadline = guarded()(service.on_deadline)
    job = Job(run, journal, link, signals, on_deadline)
    control = ControlServer(run.folder, run.job_id, handlers(run, job, journal))
    journal.record(
        j.JobStarted(
            version=JOURNAL_VERSION,
            id=run.job_id,
            name=run.plan.name,
            host=host_name(),
            run_dir=str(run.folder.path),
            guardian_pid=hello["guardian"],
            supervisor_pid=os.getpid(),
            containment="cgroup" if hello["cgroup"] else "subreaper" if adopts else "process-group",
            cgroup=hello["cgroup"],
            cluster=f"{run.plan.rendezvous.endpoint}/{run.plan.meeting.run_id}" if run.plan.rendezvous else None,
            max_restarts=run.plan.settings.max_restarts,
            roles=[
                {"name": role.name, "kind": role.kind.value, "count": role.count, "command": role.command}
                for role in run.plan.roles
            ],
        )
    )
    for note in run.notes:
        journal.record(j.Note(text=note))
    if address := run.plan.settings.metrics_port:
        with guarded():
            from .control.metrics import serve_metrics

            serve_metrics(address, job, journal)
    job.begin()
    pruner = threading.Thread(target=_prune, daemon=True)
    pruner.start()
    await control.start()

    ending = await job.ending
    await _conclude(run, journal, ending)
    if job.cluster:
        await job.cluster.close(job.stop_waiting)
    is_our_turn = job.cluster is None or job.cluster.runs_finish_hook
    if (hook := run.plan.settings.on_finish) and is_our_turn and not job.interrupted.is_set():
        from .units.finish_hook import run_finish_hook

        on_deadline(time.monotonic() + hook.timeout)
        with guarded():
            await run_finish_hook(hook, ending, job, journal)
    journal.show_last_screen()
    link.send(ending=_exit_of(run, ending))
    if run.batch:
        from .scheduler import tell_the_batch_script

        tell_the_batch_script(run, ending.outcome.value, _exit_of(run, ending)["exit_code"])
    # Someone is waiting for a stopped job to go, so its console gets one more grace and no longer.
    was_stopped = ending.outcome in (Outcome.STOPPED, Outcome.PREEMPTED)
    await _flush_consoles(journal, job.stop_waiting, run.plan.settings.grace if was_stopped else None)
    await journal.flush()
    control.close()
    if os.getppid() == hello["guardian"]:
        # After Ctrl-Z it could not exit, and `rankwarden stop` waits for that.
        os.kill(hello["guardian"], signal.SIGCONT)
    pruner.join(_LAST_WRITE_TIMEOUT)


def _exit_of(run: Run, ending: Ending) -> dict[str, int | None]:
    settings = run.plan.settings
    exit_code, die_by = ending.exit_code, ending.die_by
    if ending.outcome is Outcome.FAILED and exit_code in settings.fatal_exit_codes:
        exit_code = settings.fatal_status or exit_code
    if ending.outcome is Outcome.STOPPED and run.service and not die_by:
        # systemd would take any exit code for a failure, and undo the stop by a restart.
        die_by = signal.SIGTERM
    return {"exit_code": exit_code, "die_by": die_by}


def _survive_own_errors(journal: Journal) -> None:
    """A fault in relaying or reporting must not cost a healthy job its life."""
    seen: set[str] = set()

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception") or RuntimeError(context["message"])
        if type(error).__name__ not in seen:
            seen.add(type(error).__name__)
            journal.record(internal_error(error))

    asyncio.get_running_loop().set_exception_handler(report)


def _prune() -> None:
    for folder in filter(is_own_folder, (jobs_folder(), fallback_jobs_folder())):
        pruning.prune(folder)


async def _conclude(run: Run, journal: Journal, ending: Ending) -> None:
    await journal.flush()
    journal.record(j.JobFinished(outcome=ending.outcome, exit_code=ending.exit_code, verdict=ending.verdict))
    # How it ended comes from the core, so an error in the fold can cost only the details.
    bare = bare_result(ending.outcome.value, ending.exit_code, msgspec.to_builtins(ending.verdict))
    result = bare | {"id": run.job_id, "name": run.plan.name}
    with guarded():
        result = journal.job.result() | {key: bare[key] for key in ("outcome", "exit_code", "culprit", "victims")}

    def write(_: bytes) -> None:
        try:
            run.folder.write_result(result)
        except OSError as error:
            journal.disk.report_error(f"{run.folder.result}: {error.strerror}")

    if verdict := ending.verdict:
        journal.disk.writer.put(lambda _: pass_on_error_file(verdict.culprit, time.time()))
    journal.disk.writer.put(write)
    await journal.flush()


async def _flush_consoles(journal: Journal, stop_waiting: asyncio.Event, timeout: float | None) -> None:
    flushed = asyncio.ensure_future(journal.consoles.flush())
    interrupted = asyncio.ensure_future(stop_waiting.wait())
    await asyncio.wait([flushed, interrupted], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    interrupted.cancel()
    if not flushed.done():
        flushed.cancel()
        journal.consoles.discard_backlog()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(journal.consoles.flush(), _LAST_WRITE_TIMEOUT)
