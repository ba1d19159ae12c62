"""Who caused a failure: a pure function of the evidence.

The culprit is the first of these that exists, and otherwise the cause is unknown:

1. The earliest process that failed by itself, with an error of its own.
2. One that turned out to be failing when we stopped it.
3. A rank that left while the others needed it.
4. The rank that the others timed out waiting for, which may be stuck behind an exception.
"""

import signal
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...plan.values import signal_name
from ..records.evidence import Complaint, Evidence, RankState
from ..records.identity import UnitId
from ..records.outcome import Cause, Culprit, Verdict, Victim, shell_code
from ..records.stacks import Handling, format_frames
from .holdout import Finding, find_holdout
from .leavers import tallies_left_behind
from .wait_wording import describe_waits

HANG_EXIT_CODE = 124


class Blame(Struct, frozen=True):
    blamed: Evidence | None
    cause: Cause
    message: str
    exit_code: int = 1
    stack: str | None = None


def judge(
    evidence: Sequence[Evidence], suspect: UnitId, host: str, timed_out: bool = False, still_for: float | None = None
) -> Verdict:
    """`timed_out`: the suspect was not ready in time. `still_for`: the group made no progress for that long."""
    first = next((each for each in evidence if each.unit == suspect), evidence[0])
    if timed_out:
        found = Blame(first, Cause.NOT_READY, f"not ready in time: {first.obstacle}")
    elif still_for is not None:
        found = _early_exit(evidence, proven_only=True) or _hang(evidence, f"no progress for {still_for:.0f} s")
    else:
        found = _find_cause(evidence, first)
    culprit = Culprit(
        host=host, cause=found.cause, message=found.message, traceback=found.stack, exit_code=found.exit_code
    )
    if blamed := found.blamed:
        culprit = replace(
            culprit,
            role=blamed.unit.role,
            rank=blamed.rank,
            node=blamed.node,
            host=blamed.host or host,
            pid=blamed.pid,
            last_lines=blamed.last_lines,
        )
    victims = (each for each in evidence if each is not blamed and _is_victim(each))
    return Verdict(culprit, tuple(Victim(each.unit.role, each.rank) for each in victims))


def _find_cause(evidence: Sequence[Evidence], first: Evidence) -> Blame:
    failed = sorted((each for each in evidence if each.failed_by_itself), key=lambda each: each.failed_at) or [first]
    leaver = _early_exit(evidence, proven_only=True)
    own = next((each for each in failed if each.complaint is None), None)
    if own:
        # When a rank exits early, some scripts on the other ranks catch the error and exit with a code.
        has_no_exception = own.raised is None and (own.status or 0) >= 0
        return (
            leaver
            if leaver and leaver.blamed and has_no_exception and leaver.blamed.failed_at < own.failed_at
            else _explain(own)
        )
    if late := [each for each in evidence if each.complaint is None and each not in failed and _was_failing(each)]:
        return _explain(min(late, key=lambda each: each.failed_at))
    complaints = {each.complaint for each in failed}
    if leaver:
        return leaver
    if Complaint.PEER_LATE in complaints:
        stall = _hang(evidence, "a collective timed out")
        if stall.blamed:
            return stall
        return _early_exit(evidence, proven_only=False) or _behind_a_complaint(failed) or stall
    if any(each.by_watchdog for each in failed):
        stall = _hang(evidence, "a watchdog ended the group")
        return stall if stall.blamed else _explain(failed[0])
    if complaints == {Complaint.CONNECTION}:
        return _explain(failed[0])
    if found := _early_exit(evidence, proven_only=False) or _behind_a_complaint(failed):
        return found
    lost = _explain(failed[0])
    return replace(lost, cause=Cause.UNKNOWN, message=f"it lost a peer, and no process shows why: {lost.message}")


def _behind_a_complaint(failed: Sequence[Evidence]) -> Blame | None:
    """The one process that met its collective's error while it was handling an exception of its own."""
    handling = [(each, each.handled) for each in failed if each.handled]
    if len(handling) != 1:
        return None
    ((evidence, error),) = handling
    return Blame(evidence, Cause.EXCEPTION, error.message, stack=error.traceback)


def _was_failing(evidence: Evidence) -> bool:
    crashed = evidence.status is not None and evidence.status < 0 and not evidence.ended_by_us
    return crashed or evidence.raised is not None


def _is_victim(evidence: Evidence) -> bool:
    if evidence.exited_at < evidence.signalled_at:
        return evidence.status != 0
    return evidence.is_rank


def _early_exit(evidence: Sequence[Evidence], proven_only: bool) -> Blame | None:
    complained_at = min((each.failed_at for each in evidence if each.complaint), default=float("inf"))
    behind = tallies_left_behind([each.tally for each in evidence if each.is_rank])
    leavers = [each for each in evidence if each.left_cleanly and (not proven_only or each.tally in behind)]
    leavers = [each for each in leavers if each.is_rank and (each.failed_at < complained_at or each.status == 0)]
    if not leavers:
        return None
    return _explain_leaving(min(leavers, key=lambda each: each.failed_at))


def _explain_leaving(leaver: Evidence) -> Blame:
    error = leaver.handled
    if error and leaver.status != 0:
        return Blame(leaver, Cause.EXCEPTION, error.message, stack=error.traceback)
    how = "exited with code 0" if leaver.exited_at < leaver.signalled_at and leaver.status == 0 else "left the group"
    when = "while other ranks still needed it" if leaver.tally.groups_joined else "before the group was formed"
    why = f", after catching {error.message}" if error else ""
    return Blame(leaver, Cause.EARLY_EXIT, f"{how} {when}{why}", stack=error.traceback if error else None)


def _hang(evidence: Sequence[Evidence], symptom: str) -> Blame:
    ranks = [state for each in evidence if (state := _state_of(each))]
    finding = find_holdout(ranks)
    blamed = next((each for each in evidence if finding and each.unit == finding.rank.unit), None)
    if finding is None or blamed is None or (_gave_up(blamed) and not finding.by_exception):
        waits = describe_waits(ranks)
        message = f"{symptom}; {waits}" if waits else f"{symptom}, and no one rank differs from the rest"
        return Blame(None, Cause.HANG, message, HANG_EXIT_CODE)
    if blamed.by_watchdog:
        return _explain(blamed)
    if finding.rank.is_gone:
        return _explain_leaving(blamed)
    if finding.by_exception and (error := finding.rank.handling):
        return Blame(blamed, Cause.EXCEPTION, f"{error.message} (then stuck in its clean-up)", stack=error.traceback)
    cause = Cause.LOADER if finding.in_loader else Cause.HANG
    return Blame(blamed, cause, f"{symptom}; {finding.reason}", HANG_EXIT_CODE, _stack_of(finding))


def _gave_up(evidence: Evidence) -> bool:
    return evidence.complaint is not None and evidence.failed_by_itself and not evidence.by_watchdog


def _state_of(evidence: Evidence) -> RankState | None:
    state = evidence.rank_state
    if state is None:
        has_finished = evidence.is_rank and evidence.status == 0 and evidence.exited_at < evidence.signalled_at
        finished = RankState(unit=evidence.unit, rank=evidence.rank, tally=evidence.tally, has_exited=True)
        return finished if has_finished else None
    if not (_gave_up(evidence) or evidence.by_watchdog):
        return state
    # It is judged as it was before it timed out, wherever it is now.
    error = evidence.handled
    return RankState(
        unit=state.unit,
        rank=state.rank,
        in_collective=not evidence.by_watchdog,
        collectives=state.collectives,
        steps=state.steps,
        tally=replace(state.tally, left_after=None),
        handling=Handling(error.message, error.traceback) if error else None,
    )


def _stack_of(finding: Finding) -> str | None:
    """Where it is, after the traceback of any exception that may explain that."""
    rank, frames = finding.rank, finding.snapshot.main if finding.snapshot else ()
    error = rank.handling or (rank.dead_thread if rank.is_starved else None)
    stack = f"Stack (most recent call last):\n{format_frames(frames)}" if frames else ""
    return (error.traceback if error else "") + stack or None


def _explain(evidence: Evidence) -> Blame:
    """Chooses the Cause. The first match wins, and NOT_READY then replaces any but OOM."""
    status, raised = evidence.status or 0, evidence.raised
    if evidence.cannot_start:
        return Blame(evidence, Cause.SPAWN, evidence.cannot_start.message, evidence.cannot_start.exit_code)
    # If it crashed while exiting after an exception, the exception is still the cause.
    code = 1 if evidence.ended_by_us or (raised and status < 0) else shell_code(status) or 1
    stack = raised.traceback if raised else evidence.crash_stack
    if evidence.lost_worker:
        cause, message, stack = Cause.LOADER, evidence.lost_worker, evidence.crash_stack or stack
    elif raised:
        cause, message = Cause.EXCEPTION, raised.message
    elif evidence.out_of_memory:
        cause, message = Cause.OOM, "killed by the kernel, for want of memory"
    elif evidence.stuck_exiting and status == -signal.SIGKILL:
        cause, message = Cause.SIGNAL, "its script had ended"
    else:
        cause, message = Cause.SIGNAL if status < 0 else Cause.EXIT, _ending(status)
    if evidence.device_fault and evidence.device_fault not in message:
        message = f"{evidence.device_fault[:500]} (then {message})"
    if not evidence.was_ready and cause is not Cause.OOM:
        cause, message = Cause.NOT_READY, f"{message}, before it was ready"
    if evidence.stuck_exiting:
        headline, newline, rest = message.partition("\n")
        message = f"{headline} (then stuck while exiting, and killed){newline}{rest}"
    return Blame(evidence, cause, message, code, stack or None)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL):
        return f"crashed with {signal_name(-status)}"
    return f"killed by {signal_name(-status)}, which rankwarden did not send"
