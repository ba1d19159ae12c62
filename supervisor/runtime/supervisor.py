"""The supervisor's process: it builds the parts of the runtime, runs the job, and writes the result."""

import asyncio
import contextlib
import os
import signal
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import uvloop

from .. import frameworks
from ..core.lifecycle.machine import Lifecycle
from ..core.records import journal as j
from ..core.records.identity import UnitId
from ..core.records.journal_format import JOURNAL_VERSION, Record
from ..core.records.outcome import Ending, Outcome
from ..hosts.base import ExitStatus, Services, means_ready
from ..report.record import bare_result
from ..report.wording import plural
from ..runs import pruning
from ..runs.folder import fallback_jobs_folder, is_own_folder, jobs_folder
from ..system import linux
from ..system.signals import SignalQueue
from ..system.spawn import Launch
from .control.handlers import handlers
from .control.server import ControlServer
from .control.signals import SignalReceiver
from .diagnosis.collector import EvidenceCollector
from .diagnosis.error_file import pass_on_error_file
from .errors import guarded, record_loop_errors
from .event_queue import EventQueue
from .job import Job, Parts
from .journal import Journal
from .link import Link
from .output.routing import Router
from .peers import Peers
from .probe.dispatch import ProbeDispatcher
from .processes.children import Processes
from .processes.member import Member
from .startup.run import Run
from .units.launching import Launcher
from .units.manager import UnitManager
from .units.preflight import Preflights
from .warm.starter import Starter

#: How long a slow console gets for the last screen, once we have stopped waiting for the rest of its output.
_LAST_WRITE_TIMEOUT = 1.0


def supervise(run: Run, link: Link, signals: SignalQueue) -> None:
    # Between fork and exec our children make system calls only, so the writer threads are harmless.
    warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
    uvloop.new_event_loop().run_until_complete(_supervise(run, link, signals))


async def _supervise(run: Run, link: Link, signals: SignalQueue) -> None:
    is_subreaper = linux.become_subreaper()
    if (hello := link.receive(wait=True)) is None:
        return
    journal = Journal(run)
    record_loop_errors(journal.record)
    parts = _build_parts(run, journal, link)
    job = Job(parts)
    receiver = SignalReceiver(link, signals, job, parts)
    parts.processes.before_reaping += [receiver.take, parts.probes.server.drain]
    control = ControlServer(run.folder, run.job_id, handlers(job, parts))
    _tell_guardian_when_ready(journal, link)
    _start_host(parts, link, receiver)

    journal.record(_job_started(run, hello, is_subreaper))
    for note in run.notes:
        journal.record(j.Note(note))
    if address := run.plan.settings.metrics_port:
        with guarded():
            from .control.metrics import serve_metrics

            serve_metrics(address, journal, parts.units)
    receiver.take()
    job.begin()
    pruner = threading.Thread(target=_prune, daemon=True)
    pruner.start()
    await control.start()

    await _finish(await job.ending, job, parts, link)
    control.close()
    if os.getppid() == hello["guardian"]:
        # A guardian that Ctrl-Z has suspended cannot exit, and `rankwarden stop` waits for its exit.
        os.kill(hello["guardian"], signal.SIGCONT)
    pruner.join(_LAST_WRITE_TIMEOUT)


def _build_parts(run: Run, journal: Journal, link: Link) -> Parts:
    """Each part is given only parts that come before it."""
    plan, framework = run.plan, frameworks.load(run.plan.settings.framework)
    lifecycle, events, processes, peers = Lifecycle(plan), EventQueue(), Processes(), Peers()
    # Only the UnitManager adds to this and removes from it.
    members: dict[UnitId, Member] = {}
    router = Router(plan, run.folder, run.torchrun_folder, journal.consoles, journal.disk)
    starter = Starter(plan.settings, processes, router, journal)
    probes = ProbeDispatcher(plan.settings, framework, members, processes, journal, peers, starter, events.post)
    launcher = Launcher(run, framework, probes.server.address)
    units = UnitManager(run, framework, members, processes, journal, router, starter, probes, launcher, events.post)
    collector = EvidenceCollector(framework, members, probes, launcher)
    cluster = None
    if plan.rendezvous:
        # Imported here, so that a job on one node starts sooner.
        from .nodes.cluster import Cluster

        cluster = Cluster(
            run, lifecycle, link, processes, journal, peers, probes, launcher, units, collector, events.post
        )
    return Parts(
        run=run,
        journal=journal,
        events=events,
        lifecycle=lifecycle,
        processes=processes,
        peers=peers,
        router=router,
        starter=starter,
        probes=probes,
        launcher=launcher,
        units=units,
        preflights=Preflights(run, launcher, processes, journal),
        collector=collector,
        cluster=cluster,
    )


def _start_host(parts: Parts, link: Link, receiver: SignalReceiver) -> None:
    run, journal = parts.run, parts.journal

    def output_of(command: Sequence[str], timeout: float) -> asyncio.Task[str]:
        launch = Launch(argv=command, env=os.environ, shares_stdin=False, shielded=True, file_limit=run.file_limit)
        return asyncio.ensure_future(parts.processes.output_of(launch, timeout))

    services = Services(
        loop=asyncio.get_running_loop(),
        record=journal.record,
        post=parts.events.post,
        on_signal=receiver.on_signal,
        output_of=output_of,
        send_to_guardian=lambda text: link.send(relay=text),
        status=lambda: f"{journal.job.state}, {plural(journal.job.attempts, 'attempt')}",
    )
    run.host.start(services)
    journal.listeners.append(run.host.on_record)


def _tell_guardian_when_ready(journal: Journal, link: Link) -> None:
    """For `--detach`."""
    has_told = False

    def on_record(record: Record) -> None:
        nonlocal has_told
        if means_ready(record) and not has_told:
            has_told = True
            # Queued behind the journal's lines, because whoever gets the job's id will look it up there.
            journal.disk.writer.put(lambda _: link.send(ready=True))

    journal.listeners.append(on_record)


def _job_started(run: Run, hello: Mapping[str, Any], is_subreaper: bool) -> j.JobStarted:
    plan = run.plan
    return j.JobStarted(
        version=JOURNAL_VERSION,
        id=run.job_id,
        name=plan.name,
        host=linux.host_name(),
        run_dir=str(run.folder.path),
        guardian_pid=hello["guardian"],
        supervisor_pid=os.getpid(),
        containment="cgroup" if hello["cgroup"] else "subreaper" if is_subreaper else "process-group",
        cgroup=hello["cgroup"],
        cluster=f"{plan.rendezvous.endpoint}/{plan.meeting.run_id}" if plan.rendezvous else None,
        max_restarts=plan.settings.max_restarts,
        roles=[
            {"name": role.name, "kind": role.kind.value, "count": role.count, "command": role.command}
            for role in plan.roles
        ],
    )


def _prune() -> None:
    for folder in filter(is_own_folder, (jobs_folder(), fallback_jobs_folder())):
        pruning.prune(folder)


async def _finish(ending: Ending, job: Job, parts: Parts, link: Link) -> None:
    run, journal, cluster, settings = parts.run, parts.journal, parts.cluster, parts.run.plan.settings
    await _write_result(run, journal, ending)
    if cluster:
        await cluster.close(job.stop_waiting)
    if (hook := settings.on_finish) and (cluster is None or cluster.runs_finish_hook) and not job.interrupted.is_set():
        from .units.finish_hook import run_finish_hook

        with guarded():
            run.host.on_deadline(time.monotonic() + hook.timeout)
        with guarded():
            launch = parts.launcher.launch_of_hook(hook, ending, parts.lifecycle.attempt)
            await run_finish_hook(launch, hook.timeout, parts.processes, parts.router, journal, job.interrupted)
    journal.show_last_screen()
    status = ExitStatus(ending.exit_code, ending.die_by)
    if ending.outcome is Outcome.FAILED and ending.exit_code in settings.fatal_exit_codes:
        status = status._replace(exit_code=settings.fatal_status or ending.exit_code)
    with guarded():
        status = run.host.finish(ending, status)
    link.send(ending=status._asdict())
    # Someone is waiting for a stopped job to exit, so its console gets one more grace and no longer.
    was_stopped = ending.outcome in (Outcome.STOPPED, Outcome.PREEMPTED)
    await _flush_consoles(journal, job.stop_waiting, settings.grace if was_stopped else None)
    await journal.flush()


async def _write_result(run: Run, journal: Journal, ending: Ending) -> None:
    await journal.flush()
    journal.record(j.JobFinished(outcome=ending.outcome.value, exit_code=ending.exit_code, verdict=ending.verdict))
    # The outcome comes straight from the core, so an error in the fold loses only the details.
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
