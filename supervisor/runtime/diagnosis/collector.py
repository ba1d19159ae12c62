"""Gathering what is known about each member after a failure, for `core.blame` to weigh."""

import asyncio
import math
import re
import signal
from collections.abc import Callable

from msgspec.structs import replace

from ...core.diagnosis import blame, traces
from ...core.diagnosis.advice import advise
from ...core.records.actions import Judge
from ...core.records.evidence import CannotStart, Complaint, Evidence, Raised
from ...core.records.identity import UnitId
from ...core.records.outcome import Verdict
from ...frameworks.base import Framework
from ...plan.model import Kind, OnFailure
from ...report.stacks import with_source
from ...system.linux import host_name
from ...system.ports import is_taken
from ..errors import guarded
from ..probe.inspector import rank_state_of
from ..processes.member import Member
from ..units.manager import UnitManager
from .error_file import recorded_exception

#: After an error that only echoes another, how long the first one gets to show itself.
_CAUSE_POLL_INTERVAL, _CAUSE_POLLS = 0.01, 50
_ADDRESS_IN_USE = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)
_BROKEN_CONNECTION = re.compile(r"\b(Connection\w*Error|BrokenPipeError|EOFError)\b")


class EvidenceCollector:
    def __init__(self, units: UnitManager, framework: Framework) -> None:
        self._members = units.members
        self._launcher = units.launcher
        self._framework = framework
        self._probes = units.probes
        self._examination: asyncio.Task[bool] | None = None

    def examine(self, suspect: UnitId | None, done: Callable[[bool], None]) -> None:
        """Most failures explain themselves, and then the group is stopped with no delay."""
        self.close()
        is_explained = False
        with guarded():
            is_explained = suspect is not None and self._explains_itself(self._members[suspect])
        if is_explained:
            done(True)
            return
        self._examination = asyncio.ensure_future(self._look_for_the_cause())
        self._examination.add_done_callback(
            lambda task: None if task.cancelled() else done(task.exception() is None and task.result())
        )

    def close(self) -> None:
        if self._examination:
            self._examination.cancel()

    def _explains_itself(self, member: Member) -> bool:
        return self._complaint(member, self._raised(member)) is None

    async def _look_for_the_cause(self) -> bool:
        for _ in range(_CAUSE_POLLS):
            gone = [each for each in self._suspects(None) if each.tree.status or each.has_raised]
            if any(map(self._explains_itself, gone)):
                return True
            await asyncio.sleep(_CAUSE_POLL_INTERVAL)
        ranks = [each for each in self._members.values() if each.role.kind is Kind.RANK]
        snapshots = await self._probes.inspector.snapshots(each for each in ranks if not each.has_raised)
        for member in ranks:
            if member.tree.status != 0:
                member.rank_state = rank_state_of(member, snapshots, self._framework)
        return False

    def judge(self, request: Judge) -> Verdict:
        evidence, suspect = self.evidence(request.suspect), request.suspect
        verdict = blame.judge(evidence, suspect, host_name(), request.timed_out, self.still_for(suspect))
        culprit = verdict.culprit
        with guarded():
            culprit = replace(culprit, advice=advise(culprit, self._probes.forked_with_grpc))
        return with_code(Verdict(culprit, verdict.victims, self.lost_port(), self.warm_start_differed()))

    def evidence(self, suspect: UnitId | None) -> list[Evidence]:
        self.close()
        self._probes.server.drain()
        found = []
        for member in self._suspects(suspect):
            inside = [self._evidence(each) for each in member.inner.values()]
            # A launcher speaks for itself only if no rank in it explains its end.
            explained = any(each.failed_by_itself or each.rank_state for each in inside)
            found += inside if explained else [self._evidence(member)]
        return found

    def still_for(self, suspect: UnitId | None) -> float | None:
        alarm = self._probes.hangs.alarm
        return alarm[1] if alarm and alarm[0] == suspect else None

    def lost_port(self) -> bool:
        # All of the group's processes are gone, so whoever has the port now is a stranger.
        refused = any(_ADDRESS_IN_USE.search(member.tail(2)) for member in self._members.values())
        return refused and any(map(is_taken, self._launcher.free_ports))

    def warm_start_differed(self) -> bool:
        return any(member.warm_start_differed for member in self._members.values())

    def _suspects(self, suspect: UnitId | None) -> list[Member]:
        """One that comes back by itself, or whose failures are ignored, did not bring the group down."""
        harmless = (OnFailure.IGNORE, OnFailure.RESTART_SELF)
        return [each for each in self._members.values() if each.unit == suspect or each.role.on_failure not in harmless]

    def _evidence(self, member: Member) -> Evidence:
        placement = self._launcher.layout.placement
        tree, reports = member.tree, member.reports
        status, ended_by_us = _real_ending(member)
        outside_sigterm = reports.sigterm_at if reports.sigterm_at < tree.signalled_at else math.inf
        evidence = Evidence(
            unit=placement.in_job(member.unit),
            rank=member.rank,
            node=placement.node,
            host=placement.here.host,
            pid=tree.pid or None,
            is_rank=member.role.kind is Kind.RANK,
            status=status,
            exited_at=tree.exited_at,
            leaving_at=min(reports.leaving_at, outside_sigterm),
            signalled_at=tree.signalled_at,
            ended_by_us=ended_by_us,
            cannot_start=member.cannot_start,
            stuck_exiting=reports.is_exiting and (member.was_killed or reports.was_ended),
            left_group=reports.left_after is not None and not reports.exit_code and (status or 0) <= 0,
            tally=reports.tally,
            rank_state=member.rank_state and replace(member.rank_state, unit=placement.in_job(member.unit)),
            was_ready=member.ready,
            obstacle=member.readiness.obstacle if member.readiness else None,
        )
        with guarded():
            return self._with_traces(member, evidence)
        return evidence

    def _with_traces(self, member: Member, evidence: Evidence) -> Evidence:
        """Adds what has to be read from its output, its files and the kernel's log."""
        reports, stderr, status, raised = member.reports, member.tail(2), evidence.status, self._raised(member)
        lost_worker, worker_pid = self._lost_worker(member, raised)
        programs = {member.tree.pid, *reports.programs}
        dumps = [reports.crashes.get(pid, "") for pid in ([worker_pid] if worker_pid else programs)]
        missing = traces.missing_module(stderr) if "-m" in member.role.command[1:3] and status == 1 else None
        was_killed = status == -signal.SIGKILL and not evidence.ended_by_us
        return replace(
            evidence,
            cannot_start=CannotStart(f"cannot run the module: {missing}", 127) if missing else member.cannot_start,
            raised=raised,
            complaint=self._complaint(member, raised),
            crash_stack=traces.crash_stack(max(dumps) or stderr * ((status or 0) < 0)),
            out_of_memory=was_killed and self._probes.oom.killed_one_of(programs),
            lost_worker=lost_worker,
            last_lines=traces.last_lines(stderr if stderr and member.ready else f"{member.tail(1)}\n{stderr}"),
        )

    def _raised(self, member: Member) -> Raised | None:
        reports, status = member.reports, member.tree.status
        # Under a shell, a program's exception counts only if the shell then fails too.
        if reports.raised and (member.has_raised or status != 0):
            return reports.raised
        if recorded := status and recorded_exception(member.error_file):
            return recorded
        # Where the probe saw the script end, a traceback in the output is of an error that it handled.
        return traces.printed_exception(member.tail(2)) if status == 1 and not reports.is_exiting else None

    def _complaint(self, member: Member, raised: Raised | None) -> Complaint | None:
        if raised:
            text = (
                "\n".join(line for line in raised.traceback.split("\n") if not line.startswith(" ")) or raised.message
            )
        elif member.tree.status not in (None, 0, -signal.SIGKILL, -signal.SIGSEGV):
            text = "\n".join(traces.last_lines(member.tail(2))[-5:])
        else:
            return None
        if self._framework.lost_workers(text):
            return None
        return self._framework.complaint_in(text) or (Complaint.CONNECTION if _BROKEN_CONNECTION.search(text) else None)

    def _lost_worker(self, member: Member, raised: Raised | None) -> tuple[str | None, int | None]:
        for pid, how in self._framework.lost_workers(f"{raised.traceback}\n{raised.message}" if raised else "")[:1]:
            if re.search("Killed|SIGKILL", how) and self._probes.oom.killed_one_of([pid]):
                how = "was killed by the kernel, for want of memory"
            index = member.reports.workers.get(pid)
            return f"its DataLoader worker {'' if index is None else f'{index} '}(pid {pid}) {how}", pid
        return None, None


def with_code(verdict: Verdict) -> Verdict:
    """A traceback has its lines of code already. A stack gets them here, if its files can be read."""
    stack = verdict.culprit.traceback
    if stack and not stack.startswith("Traceback"):
        with guarded():
            verdict = replace(verdict, culprit=replace(verdict.culprit, traceback=with_source(stack)))
    return verdict


def _real_ending(member: Member) -> tuple[int | None, bool]:
    """The status as it would be without a shell or the probe in between, and whether we brought it about."""
    tree, reports, status = member.tree, member.reports, member.tree.status
    if status is None:
        return None, True
    if reports.sigterm_at < math.inf and (status == 128 + signal.SIGTERM or reports.was_ended):
        return -signal.SIGTERM, reports.sigterm_at >= tree.signalled_at
    if (
        status > 128
        and reports.vanished
        and tree.pid not in reports.programs
        and status - 128 in signal.valid_signals()
    ):
        status = 128 - status
    ours = {tree.stop_signal, signal.SIGKILL if member.was_killed else None}
    by_us = status < 0 and -status in ours and tree.signalled_at <= tree.exited_at
    if by_us and reports.exit_code and reports.leaving_at < tree.signalled_at:
        return reports.exit_code, False
    return status, by_us
