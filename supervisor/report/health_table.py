"""The ranks' health in `rankwarden report` for a terminal."""

from collections.abc import Sequence
from operator import itemgetter
from statistics import linear_regression, median_low

from rich.console import RenderableType

from ..core.health.thinning import summed_up
from ..core.records.health import NodeHealth, Sample
from .health import by_rank
from .health_wording import GPU, PACE, Column, figures, known, percent, size
from .status import cell, table
from .timeline import Timeline
from .wording import Entry, plural, span

#: With more ranks than this, only those with a column's highest or lowest figure are shown.
_MOST_RANKS = 16
_MOST_STRAGGLERS = 10
#: Memory grows as a script starts, so growth is that of the second half of an attempt, if it lasted this long.
_SECONDS_FOR_GROWTH = 60.0
_COLUMNS: Sequence[Column] = (
    ("STEP", "step", str),
    *PACE,
    ("CPU", "cpu", percent),
    ("MEMORY", "memory", size),
    ("GROWTH", "growth", lambda hourly: f"{round(hourly / 2**20):+,} MiB/h"),
    *GPU,
)


def health_section(timeline: Timeline) -> list[RenderableType]:
    # A rank goes on after its last sample.
    last_steps = {(life.role, life.rank): life.step for life in timeline.lives}
    rows = [_summary(*key, seen, last_steps.get(key)) for key, seen in by_rank(timeline.health).items()]
    if not (columns := known(_COLUMNS, rows)):
        return []
    names = ["role"] * (len({row["role"] for row in rows}) > 1) + ["rank"] + ["node"] * bool(timeline.job.nodes)
    grid, shown = table(*map(str.upper, names), *(heading for heading, _, _ in columns)), rows
    if len(rows) > _MOST_RANKS:
        by_key = {key: [row for row in rows if row[key] is not None] for _, key, _ in columns}
        extremes = [pick(having, key=itemgetter(key)) for key, having in by_key.items() for pick in (min, max)]
        medians = {key: median_low(row[key] for row in having) for key, having in by_key.items()}
        shown = [*(row for row in rows if row in extremes), medians | {"rank": "median"}]
    for row in shown:
        grid.add_row(*map(cell, (*map(row.get, names), *figures(columns, row))))
    which = "Each rank" if shown is rows else f"The extremes of {plural(len(rows), 'rank')}"
    return ["", cell(f"{which}, with the means and the most memory of the whole job:"), grid, *_stragglers(timeline)]


def _summary(role: str, rank: int, seen: Sequence[tuple[NodeHealth, Sample]], last_step: int | None) -> Entry:
    summary, (line, last) = summed_up([(each.seconds, sample) for each, sample in seen]), seen[-1]
    step = last.step if last_step is None else last_step
    return {"role": role, "rank": rank, "node": line.node, "step": step, "growth": _growth(seen)} | summary


def _growth(seen: Sequence[tuple[NodeHealth, Sample]]) -> float | None:
    """Bytes an hour, in the latest attempt that lasted long enough."""
    by_attempt: dict[int, list[tuple[float, int]]] = {}
    for line, sample in seen:
        if sample.memory is not None:
            by_attempt.setdefault(line.attempt, []).append((line.time, sample.memory))
    for points in reversed(by_attempt.values()):
        began, ended = points[0][0], points[-1][0]
        later = {at - began: memory for at, memory in points if at >= (began + ended) / 2}
        if ended - began >= _SECONDS_FOR_GROWTH and len(later) > 1:
            return 3600 * linear_regression(list(later), list(later.values())).slope
    return None


def _stragglers(timeline: Timeline) -> list[RenderableType]:
    more = len(timeline.stragglers) - _MOST_STRAGGLERS
    lines = [f"{plural(more, 'earlier straggler')} not shown"] * (more > 0)
    for each in timeline.stragglers[-_MOST_STRAGGLERS:]:
        ending = "" if each.recovered is None else f"; it caught up after {span(each.recovered - each.found)}"
        lines.append(f"at {span(each.found)}, in attempt {each.attempt}: {each.message}{ending}")
    return list(map(cell, lines))
