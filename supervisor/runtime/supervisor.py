"""The supervisor's process: it builds the parts of the runtime, and runs the job."""

import asyncio
import gc
import os
import signal
import stat
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import uvloop

from .. import frameworks
from ..core.lifecycle.machine import Lifecycle
from ..core.records import journal as j
from ..core.records.identity import UnitId
from ..core.records.journal_format import JOURNAL_VERSION, Record
from ..hosts.base import Services, means_ready
from ..report.wording import plural
from ..runs import pruning
from ..system import linux
from ..system.fork_client import ForkServer
from ..system.signals import SignalQueue
from ..system.spawn import Launch
from ..system.threads import Threads
from .closing.finish import finish
from .control.handlers import handlers
from .control.server import ControlServer
from .control.signals import SignalReceiver
from .diagnosis.collector import EvidenceCollector
from .errors import guarded, record_loop_errors
from .event_queue import EventQueue
from .health.watch import HealthWatch
from .job import Job, Parts
from .journal import Journal
from .link import Link
from .output.routing import Router
from .peers import Peers
from .probe.dispatch import ProbeDispatcher
from .processes import readiness
from .processes.children import Processes
from .processes.forks import Forks
from .processes.member import Member
from .startup.run import Run
from .state.holder import StateHolder
from .state.last_write import LastWrite
from .units.launching import Launcher
from .units.manager import UnitManager
from .units.preflight import Preflights
from .warm.starter import Starter

_PRUNING_WAIT, _LINK_PAUSE = 1.0, 0.01
#: At Python's 700, a tenth of the time of a large job's start goes to collections.
_OBJECTS_PER_COLLECTION = 20_000


def supervise(run: Run, link: Link, signals: SignalQueue, hello: Mapping[str, Any], early: ForkServer | None) -> None:
    """`hello` is the guardian's first message."""
    # Between fork and exec our children take no lock that another thread could hold.
    warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
    # The modules last as long as we do, so no collection need look at them.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    uvloop.new_event_loop().run_until_complete(_supervise(run, link, signals, hello, early))


async def _supervise(
    run: Run, link: Link, signals: SignalQueue, hello: Mapping[str, Any], early: ForkServer | None
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(Threads())
    is_subreaper = linux.become_subreaper()
    pipes = [descriptor for descriptor in (0, 1, 2) if not stat.S_ISREG(os.fstat(descriptor).st_mode)]
    journal = Journal(run)
    record_loop_errors(journal.record)
    readiness.import_libraries(run.plan.roles)
    parts = _build_parts(run, journal, link, early)
    job = Job(parts)
    receiver = SignalReceiver(link, signals, job, parts)
    parts.processes.before_reaping += [receiver.take, parts.probes.server.drain]
    parts.processes.after_reaping.append(parts.probes.server.drain)
    control = ControlServer(run.folder, run.job_id, handlers(job, parts))
    control.listen_directly()
    # Ahead of the journal's first line, from which other commands learn of the job.
    journal.disk.writer.put(lambda _: control.listen())
    _tell_guardian_when_ready(journal, link)
    _start_host(parts, link, receiver)

    journal.record(_job_started(run, hello, is_subreaper))
    for note in run.notes:
        journal.record(j.Note(note))
    _serve_http(parts)
    receiver.take()
    job.begin()
    pruning_done = loop.run_in_executor(None, pruning.prune_everywhere)

    await finish(await job.ending, job, parts, link, control)
    await asyncio.wait([pruning_done], timeout=_PRUNING_WAIT)
    await _leave(link, hello["guardian"], pipes)


async def _leave(link: Link, guardian: int, pipes: Sequence[int]) -> None:
    link.send(exiting=True)
    while os.getppid() == guardian:
        # A guardian that Ctrl-Z has suspended cannot exit, and `rankwarden stop` waits for its exit.
        os.kill(guardian, signal.SIGCONT)
        if not link.has_unsent:
            break
        await asyncio.sleep(_LINK_PAUSE)
    # A thread that waits for a frozen disk keeps this process in being, and whoever reads our output must not wait.
    for descriptor in pipes:
        os.close(descriptor)


def _build_parts(run: Run, journal: Journal, link: Link, early: ForkServer | None) -> Parts:
    """Each part is given only parts that come before it."""
    plan, framework = run.plan, frameworks.load(run.plan.settings.framework)
    lifecycle, events, processes, peers = Lifecycle(plan), EventQueue(), Processes(), Peers()
    # Only the UnitManager adds to this and removes from it.
    members: dict[UnitId, Member] = {}
    router = Router(plan, run.folder, run.torchrun_folder, journal.consoles, journal.disk)
    starter = Starter(plan.settings, processes, router, journal)
    state = StateHolder(run, journal, peers)
    probes = ProbeDispatcher(plan.settings, framework, members, processes, journal, peers, starter, state, events.post)
    launcher = Launcher(run, framework, probes.server.address)
    forks = Forks(processes, early)
    units = UnitManager(
        run, framework, members, processes, forks, journal, router, starter, probes, launcher, events.post
    )
    collector = EvidenceCollector(framework, members, probes, launcher, units.store)
    HealthWatch(run, members, journal, peers, lambda: launcher.layout.placement).start()
    cluster = None
    if plan.rendezvous:
        # Imported here, so that a job on one node starts sooner.
        from .nodes.cluster import Cluster

        cluster = Cluster(
            run, lifecycle, link, processes, journal, peers, probes, launcher, units, collector, events.post
        )
    notifier = None
    if hook := plan.settings.on_event:
        from .notices.notifier import Notifier

        notifier = Notifier(
            hook, run, journal, processes, launcher, lambda: units.step, lambda: not cluster or cluster.runs_event_hook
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
        state=state,
        last_write=LastWrite(state, journal, peers, run.host, lambda: lifecycle.host_deadline),
        probes=probes,
        launcher=launcher,
        units=units,
        preflights=Preflights(run, launcher, processes, journal),
        collector=collector,
        cluster=cluster,
        notifier=notifier,
    )


def _serve_http(parts: Parts) -> None:
    """Few jobs want either, so their libraries are imported only here."""
    address = parts.run.plan.settings.metrics_port
    if port := os.environ.get("TORCHELASTIC_HEALTH_CHECK_PORT"):
        with guarded():
            from .control.http import serve_health

            serve_health(port, address, parts.journal)
    if address:
        with guarded():
            from .control.metrics import serve_metrics

            serve_metrics(address, parts.journal, parts.units, parts.state)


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
        status=lambda: f"{journal.job.shown_state}, {plural(journal.job.attempts, 'attempt')}",
    )
    run.host.start(services)
    journal.listeners.append(run.host.on_record)


def _tell_guardian_when_ready(journal: Journal, link: Link) -> None:
    """For `--detach`."""
    loop, has_told = asyncio.get_running_loop(), False

    def on_record(record: Record) -> None:
        nonlocal has_told
        if means_ready(record) and not has_told:
            has_told = True
            # Queued behind the journal's lines, because whoever gets the job's id will look it up there.
            journal.disk.writer.put(lambda _: loop.call_soon_threadsafe(lambda: link.send(ready=True)))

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
