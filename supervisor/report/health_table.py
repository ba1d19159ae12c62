"""The ranks' health in `rankwarden report` for a terminal."""

from collections.abc import Sequence
from operator import itemgetter
from statistics import median_low

from rich.console import RenderableType

from ..core.health.thinning import summed_up
from ..core.records.health import NodeHealth, Sample
from .health import by_rank, sample_json
from .health_wording import GPU, PACE, Column, figures, known, percent, size
from .status import cell, table
from .timeline import Timeline
from .trends import memory_growth
from .wording import Entry, plural, span

#: With more ranks than this, only those with a column's highest or lowest figure are shown.
_MOST_RANKS = 16
_MOST_STRAGGLERS = 10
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
        medians = {
            key: median_low(row[key] for row in having) for key, having in by_key.items() if 2 * len(having) > len(rows)
        }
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
    """Bytes an hour."""
    growth = memory_growth([sample_json(*each) for each in seen], "memory")
    return 3600 * (growth.last - growth.first) / growth.seconds if growth and growth.seconds else None


def _stragglers(timeline: Timeline) -> list[RenderableType]:
    more = len(timeline.stragglers) - _MOST_STRAGGLERS
    lines = [f"{plural(more, 'earlier straggler')} not shown"] * (more > 0)
    for each in timeline.stragglers[-_MOST_STRAGGLERS:]:
        ending = "" if each.recovered is None else f"; it caught up after {span(each.recovered - each.found)}"
        lines.append(f"at {span(each.found)}, in attempt {each.attempt}: {each.message}{ending}")
    return list(map(cell, lines))
