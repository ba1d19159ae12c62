"""`rankwarden report` for a terminal."""

from statistics import median

from rich.console import Group, RenderableType

from . import kept_state
from .health_table import health_section
from .status import cell, table
from .summary import evidence_lines
from .time_spent import part_names
from .timeline import Attempt, Life, Timeline
from .wording import Entry, culprit_line, plural, several, span

_PARTS = ("noticing", "stopping", "starting", "first_step")
#: Of a long list of attempts, these many are shown from each end.
_SHOWN = 10


def account(timeline: Timeline, running: bool) -> RenderableType:
    job, attempts = timeline.job, timeline.attempts
    report = timeline.overview(running)
    exit_code = f" (exit {job.exit_code})" if job.exit_code else ""
    took = f"{span(timeline.duration)} and {plural(len(attempts), 'attempt')}"
    lines = [
        f"{job.id}: {report['state']}{exit_code} after {took}",
        f"time: {_split_of_time(report)}",
        f"healthy? {report['summary']}",
        # The culprit and the table below tell of the failures.
        *(f"  {each['text']}" for each in report["findings"] if each["kind"] != "failures"),
    ]
    if job.kept_state:
        lines.append(kept_state.line(job.kept_state, running, job.outcome == "completed"))
    if culprit := job.verdict and job.verdict["culprit"]:
        lines += [f"culprit: {culprit_line(culprit, job.roles)}", *(f"  | {line}" for line in evidence_lines(culprit))]
        lines += [f"advice: {culprit['advice']}"] if culprit.get("advice") else []

    grid = table("ATTEMPT", "AT", "LASTED", "NOTICING", "STOPPING", "STARTING", "FIRST STEP", "ENDED BY")
    for index, attempt in enumerate(attempts):
        if index < _SHOWN or index >= len(attempts) - _SHOWN:
            grid.add_row(*map(cell, _row(attempt, timeline)))
        elif index == _SHOWN:
            grid.add_row(cell(f"{len(attempts) - 2 * _SHOWN} more"))
    if len(recoveries := [each.recovery for each in attempts if each.recovery]) > 1:
        known = ([seconds for each in recoveries if (seconds := getattr(each, part)) is not None] for part in _PARTS)
        grid.add_row(*map(cell, ("median", "", "", *(_brief(median(each)) if each else "" for each in known))))
    return Group(*map(cell, lines), "", grid, *health_section(timeline), *map(cell, _stop_order(timeline)))


def _split_of_time(report: Entry) -> str:
    shares = {part: seconds / (report["duration"] or 1) for part, seconds in report["time"].items()}
    shown = (part for part, share in shares.items() if share >= 0.005 or part == "training")
    return ", ".join(f"{shares[part]:.0%} {part_names(report)[part]}" for part in shown)


def _row(attempt: Attempt, timeline: Timeline) -> list[object]:
    lasted = (timeline.duration if attempt.ended is None else attempt.ended) - attempt.started
    parts = (_brief(getattr(attempt.recovery, part, None)) for part in _PARTS)
    planned = "a planned restart" if attempt.recovery else timeline.job.outcome
    ending = culprit_line(attempt.culprit, timeline.job.roles)[:120] if attempt.culprit else planned
    return [attempt.number, _brief(attempt.started), _brief(lasted), *parts, ending]


def _stop_order(timeline: Timeline) -> list[str]:
    last = timeline.attempts[-1] if timeline.attempts else None
    if last is None or last.halted is None:
        return []
    by_role: dict[str, list[Life]] = {}
    for life in sorted((life for life in timeline.lives if life.exited is not None), key=lambda life: life.exited or 0):
        if (life.attempt == last.number and life.kind == "rank") or (life.exited or 0) >= last.halted:
            by_role.setdefault(life.role, []).append(life)
    lines = ["", "The last stop, in order:"]
    for lives in sorted(by_role.values(), key=lambda lives: lives[-1].exited or 0):
        names = several(({"role": life.role, "rank": life.rank} for life in lives), timeline.job.roles)
        signalled = min((life.signalled for life in lives if life.signalled is not None), default=None)
        asked = "" if signalled is None else f"signalled at {signalled - last.halted:+.3f} s, "
        killed = sum(life.killed is not None for life in lives)
        lines.append(
            f"  {names}: {asked}gone at {max(0, (lives[-1].exited or 0) - last.halted):+.3f} s"
            + f", {killed} killed" * bool(killed)
        )
    return lines


def _brief(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else span(seconds)
