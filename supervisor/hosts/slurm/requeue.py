"""What `rankwarden slurm` does about a job that has ended before its work was done."""

import contextlib
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

from ...core.records.outcome import Cause, Outcome
from . import controller, queries
from .queries import Component


class StepEnding(NamedTuple):
    exit_code: int
    #: None if the first node's supervisor could not tell us.
    outcome: Outcome | None = None
    cause: Cause | None = None


def requeue_if_due(ending: StepEnding, at_start: Sequence[Component], told_to_stop: bool, limit: int) -> None:
    job = at_start[0].name
    if ending.outcome is Outcome.PREEMPTED and not told_to_stop:
        requeue(job, "", limit)
        return
    is_own_fault = ending.outcome is Outcome.FAILED and ending.cause not in (Cause.NODE_LOST, Cause.UNKNOWN)
    has_completed = ending.exit_code == 0
    now = controller.components(0 if has_completed or is_own_fault or told_to_stop else controller.PATIENCE)
    if not now or not now[0].may_requeue:
        return
    lost = sorted(_nodes_of(at_start) - _nodes_of(now))
    if preempted := next((each for each in now if each.is_preempted), None):
        # Ranks that get the SIGTERM before their supervisor, save and exit 0, look as if they had completed.
        if not (has_completed and any(each.is_preempted for each in at_start)):
            _give_way(job, preempted.partition)
    elif lost and not (has_completed or is_own_fault or told_to_stop or ending.outcome is Outcome.STOPPED):
        # Slurm would have done so, but for the --no-kill that lets a spare take over.
        requeue(job, f", which has lost {', '.join(lost)}", limit)


def say(text: str) -> None:
    # A full disk, or a lost srun, must not prevent a requeue.
    with contextlib.suppress(OSError):
        os.write(2, f"rankwarden: {text}\n".encode(errors="replace"))


def _nodes_of(components: Sequence[Component]) -> set[str]:
    return {node for each in components for node in each.nodes}


def _give_way(job: str, partition: str) -> None:
    """GraceTime is running. The job is to end as the site ends preempted jobs, which may be without a requeue."""
    config = controller.answer_to(queries.CONFIG, 0)
    if queries.handles_exit_in_grace_time(config):
        return
    modes = []
    if queries.preempts_by_partition(config):
        modes = queries.preempt_modes_in(controller.answer_to(["scontrol", "show", "partition", partition], 0))
    if "CANCEL" in modes or ("REQUEUE" in modes and requeue(job, ", which is being preempted", None)):
        return
    say(f"job {job} is being preempted; waiting for the end of its GraceTime, when Slurm decides on a requeue")
    controller.await_stop()


def requeue(job: str, reason: str, limit: int | None) -> bool:
    """Says what it does. Returns whether Slurm is now ending the job."""
    requeues = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    if limit is not None and requeues >= limit:
        say(f"not requeueing job {job}: it has been requeued {requeues} times, and --max-requeues is {limit}")
        return False
    if signal.SIGTERM in signal.sigpending():
        say(f"not requeueing job {job}: Slurm is already ending it")
        return True
    say(f"requeueing job {job}{reason}" + ("" if limit is None else f" ({requeues + 1} of {limit})"))
    try:
        # Without `incomplete`, it would revive a job that has just been cancelled.
        controller.insist_on(["scontrol", "requeue", "incomplete", job], controller.PATIENCE)
    except controller.NoAnswer as error:
        # The requeue's own SIGTERM may come before its answer.
        if signal.SIGTERM not in signal.sigpending():
            say(f"cannot requeue job {job}: {error}")
            return False
    return True
