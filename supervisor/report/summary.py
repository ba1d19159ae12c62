"""The last screen."""

import re
import signal

from ..plan.values import signal_name
from . import kept_state
from .record import JobRecord
from .wording import Entry, commands, culprit_line, plain, plural, several, span

# With the lines around it, the culprit's evidence fits a terminal of 30 rows.
_EVIDENCE_LINES = 20
#: Kubernetes keeps only the last 4,096 bytes of a termination message, and the culprit comes first.
_SHORT_BYTES = 3000


def summary(job: JobRecord) -> str:
    culprit = job.verdict["culprit"] if job.verdict else None
    if culprit and not job.processes_started and not job.nodes:
        return plain(f"rankwarden: error: {culprit['message']}")
    lines = [f"rankwarden: {headline(job)}"]
    if culprit and job.verdict:
        lines.append(f"  culprit: {culprit_line(culprit, job.roles)}")
        lines += [f"    | {line}" for line in evidence_lines(culprit)]
        if culprit.get("advice"):
            lines.append(f"  advice: {culprit['advice']}")
        if job.verdict["victims"]:
            lines.append(f"  victims: {several(job.verdict['victims'], job.roles)}")
    elif job.history:
        last = job.history[-1]
        lines.append(f"  last failure, in attempt {last['attempt']}: {culprit_line(last['culprit'], job.roles)}")
    lines += _first_failure(job)
    if job.kept_state:
        lines.append(f"  {kept_state.line(job.kept_state, has_completed=job.outcome == 'completed')}")
    if job.left_early:
        lines.append(f"  warning: {_left_early(job)}")
    cut_short = [each for each in job.cut_short if each["attempt"] == job.attempts - 1 and "command" not in each]
    if cut_short:
        when = "at once" if job.exit_code == 128 + signal.SIGKILL and not culprit else "while still stopping"
        lines.append(f"  cut short: {several(cut_short, job.roles)}, killed {when}")
    if left := list(job.leftovers.values()):
        lines.append(f"  left behind by {several(left, job.roles)}, and ended: {commands(left)}")
    if job.stuck:
        lines.append(f"  stuck in the kernel, and still there: {commands(job.stuck)}")
    lines.append(f"  logs: {job.run_dir}")
    return plain("\n".join(lines))


def short_summary(job: JobRecord) -> str:
    """For a host to keep."""
    whole = summary(job).encode(errors="replace")
    return whole[:_SHORT_BYTES].decode(errors="ignore") + " ..." * (len(whole) > _SHORT_BYTES)


def _first_failure(job: JobRecord) -> list[str]:
    """Later attempts often die of what the first failure has left behind, such as a torn checkpoint."""
    if not job.history:
        return []
    first, last = job.history[0], job.verdict["culprit"] if job.verdict else job.history[-1]["culprit"]
    if _kind_of(first["culprit"]) == _kind_of(last):
        return []
    return [f"  first failure, in attempt {first['attempt']}: {culprit_line(first['culprit'], job.roles)}"]


def _kind_of(culprit: Entry) -> tuple[object, ...]:
    """Without the pids and times that differ between two failures of one kind."""
    message = re.sub(r"pid [0-9]+|for [0-9.]+ s", "", culprit["message"].partition("\n")[0])
    return culprit["role"], culprit["rank"], culprit["cause"], message


def _left_early(job: JobRecord) -> str:
    steps = {each["step"] for each in job.left_early}
    when = f", after step {job.left_early[0]['step']}" if len(steps) == 1 and None not in steps else ""
    return (
        f"{several(job.left_early, job.roles)} left mid-training{when}, with exit code 0: "
        "the other ranks had begun a later collective. Look in the logs for an error that the script caught"
    )


def headline(job: JobRecord) -> str:
    took = span(job.updated - job.started)
    if job.attempts > 1:
        took += f" and {plural(job.attempts, 'attempt')}"
    name = job.name or "the job"
    if job.outcome == "completed":
        return f"{name} completed after {took}"
    if job.outcome == "failed":
        not_retried = f"; {job.refusal}" if job.refusal and job.max_restarts else ""
        return f"{name} failed after {took} (exit {job.exit_code}{not_retried})"
    cause = "on request" if job.stop and job.stop.by_command else f"by {signal_name((job.exit_code or 0) - 128)}"
    cause = f"on {job.runs_under}'s warning" if job.outcome == "preempted" else cause
    return f"{name} {job.outcome} {cause} after {took} (exit {job.exit_code})"


def evidence_lines(culprit: Entry) -> list[str]:
    lines = (culprit["traceback"] or "").rstrip().splitlines() or list(culprit.get("last_lines", ()))
    if len(lines) > _EVIDENCE_LINES:
        # The outermost frames are the user's own, and the innermost are where it went wrong.
        lines = [
            *lines[:7],
            f"  ... {len(lines) - _EVIDENCE_LINES + 1} more lines",
            *lines[8 - _EVIDENCE_LINES :],
        ]
    return [line[:500] for line in lines]
