"""After a failure: collecting what is known about each process. `core/diagnosis/` says what it means."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ...core.diagnosis import blame, exits
from ...core.diagnosis.advice import advise
from ...core.diagnosis.leavers import FinalCount
from ...core.records.actions import Judge
from ...core.records.evidence import Evidence
from ...core.records.identity import UnitId
from ...core.records.outcome import Leaver, Verdict
from ...frameworks.base import Framework
from ...plan.model import Kind, OnFailure
from ...report.source_code import with_source
from ...system.linux import host_name
from ...system.ports import is_taken
from ..errors import guarded
from ..probe.dispatch import ProbeDispatcher
from ..probe.rank_states import ranks_among, states_of
from ..processes import inner_ranks
from ..processes.member import Member
from ..units.launching import Launcher
from ..units.store_server import StoreServer

#: After an error that another process's failure may have caused, we poll this long for that failure.
_CAUSE_POLL_INTERVAL, _CAUSE_POLLS = 0.01, 50


class EvidenceCollector:
    def __init__(
        self,
        framework: Framework,
        members: Mapping[UnitId, Member],
        probes: ProbeDispatcher,
        launcher: Launcher,
        store: StoreServer,
    ) -> None:
        self._framework = framework
        self._members = members
        self._probes = probes
        self._launcher = launcher
        self._store = store
        self._examination: asyncio.Task[bool] | None = None

    def examine(self, suspect: UnitId | None, done: Callable[[bool], None]) -> None:
        """Most failures have an error of their own, and then `done` is called at once."""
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
        return exits.explains_itself(_exit_of(member), self._framework)

    async def _look_for_the_cause(self) -> bool:
        victims: set[UnitId] = set()
        for _ in range(_CAUSE_POLLS):
            gone = [each for each in self._suspects(None) if each.tree.status or each.has_raised]
            if any(self._explains_itself(each) for each in gone if each.unit not in victims):
                return True
            victims = {each.unit for each in gone}
            await asyncio.sleep(_CAUSE_POLL_INTERVAL)
        ranks = [each for each in self._members.values() if each.role.kind is Kind.RANK]
        snapshots = await self._probes.inspector.snapshots((each for each in ranks if not each.has_raised), waits=True)
        for member, state in zip(ranks, states_of(ranks, snapshots, self._framework), strict=True):
            if member.tree.status != 0:
                member.rank_state = state
        return False

    def judge(self, request: Judge) -> Verdict:
        evidence, suspect = self.evidence(request.suspect), request.suspect
        verdict = blame.judge(evidence, suspect, host_name(), request.timed_out, self.still_for(suspect))
        culprit = verdict.culprit
        with guarded():
            culprit = replace(culprit, advice=advise(culprit, self._probes.forked_with_grpc))
        return with_source_lines(Verdict(culprit, verdict.victims, self.lost_port(), self.warm_start_differed()))

    def evidence(self, suspect: UnitId | None) -> list[Evidence]:
        self.close()
        self._probes.server.drain()
        found = []
        for member in self._suspects(suspect):
            inside = [self._evidence(each) for each in member.inner.values() if inner_ranks.may_explain(member)]
            # A launcher such as mpirun counts only if no rank in it explains its exit.
            explained = any(each.failed_by_itself or each.rank_state for each in inside)
            found += inside if explained else [self._evidence(member)]
        return found

    def final_counts(self) -> tuple[FinalCount, ...]:
        finished = (each for each in ranks_among(self._members.values()) if each.tree.status == 0)
        return tuple(
            FinalCount(Leaver(each.role.name, each.rank, each.reports.step), each.reports.tally)
            for each in finished
            if each.reports.tally.groups
        )

    def still_for(self, suspect: UnitId | None) -> float | None:
        failed_for_hang = self._probes.hangs.failed_for_hang
        return failed_for_hang[1] if failed_for_hang and failed_for_hang[0] == suspect else None

    def lost_port(self) -> bool:
        members, launcher = self._members.values(), self._launcher
        refusals = [text for each in members if exits.mentions_a_taken_port(text := each.tail(2))]
        has_begun = any(each.reports.groups_joined or each.reports.step for each in members)
        wants_ours = any(exits.may_be_about_port(text, launcher.master_port) for text in refusals)
        if launcher.serves_store and wants_ours and not has_begun:
            self._store.give_way()
            return True
        # All of the group's processes are gone, so whatever has the port now is not ours.
        return bool(refusals) and any(map(is_taken, launcher.free_ports))

    def warm_start_differed(self) -> bool:
        return any(member.warm_start_differed for member in self._members.values())

    def _suspects(self, suspect: UnitId | None) -> list[Member]:
        """Leaves out the roles whose failures do not fail the group."""
        harmless = (OnFailure.IGNORE, OnFailure.RESTART_SELF)
        return [each for each in self._members.values() if each.unit == suspect or each.role.on_failure not in harmless]

    def _evidence(self, member: Member) -> Evidence:
        placement = self._launcher.layout.placement
        unit = placement.in_job(member.unit)
        evidence = Evidence(
            unit=unit,
            rank=member.rank,
            node=placement.node,
            host=placement.here.host,
            pid=member.tree.pid or None,
            is_rank=member.role.kind is Kind.RANK,
            cannot_start=member.cannot_start,
            tally=member.reports.tally,
            rank_state=member.rank_state and replace(member.rank_state, unit=unit),
            was_ready=member.ready,
            obstacle=member.readiness.obstacle if member.readiness else None,
        )
        seen = _exit_of(member)
        evidence = exits.with_status(evidence, seen)
        with guarded():
            return exits.with_errors(evidence, seen, self._framework, self._probes.oom.killed_one_of)
        return evidence


def _exit_of(member: Member) -> exits.Exit:
    tree, reports = member.tree, member.reports
    return exits.Exit(
        pid=tree.pid,
        status=tree.status,
        exited_at=tree.exited_at,
        signalled_at=tree.signalled_at,
        stop_signal=tree.stop_signal,
        was_killed=member.was_killed,
        script=reports.script,
        programs=reports.programs,
        workers=reports.workers,
        crashes=reports.crashes,
        command=member.role.command,
        stdout=member.tail(1),
        stderr=member.tail(2),
        recorded=member.recorded,
    )


def with_source_lines(verdict: Verdict) -> Verdict:
    """Adds lines of source code to the culprit's stack. A traceback has them already."""
    stack = verdict.culprit.traceback
    if stack and not stack.startswith("Traceback"):
        with guarded():
            verdict = replace(verdict, culprit=replace(verdict.culprit, traceback=with_source(stack)))
    return verdict
