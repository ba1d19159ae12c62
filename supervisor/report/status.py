"""What `status` prints."""

import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..core.records.journal import GroupStill
from ..core.records.journal_format import event_of
from . import kept_state
from .health_wording import GPU, PACE, Column, figures, known, percent, size
from .wording import Entry, command_line, one_line, plural, span

_STYLES = {
    **dict.fromkeys(("running", "completed"), "green"),
    **dict.fromkeys(("stalled", "restarting"), "yellow"),
    **dict.fromkeys(("failed", "crashed", "stuck"), "red"),
}
_LONGEST_COMMAND, _MOST_WARNINGS = 2000, 20
#: A shorter time without progress is not mentioned.
_SHORTEST_PAUSE = 60.0
_OWN_USE: Sequence[Column] = (("CPU", "cpu_percent", percent), ("MEMORY", "memory_bytes", size))
_WITH_CHILDREN: Column = ("IN ALL", "memory", size)


def status_view(status: Entry) -> RenderableType:
    exit_code = f" (exit {status['exit_code']})" if status["exit_code"] else ""
    stall = f" for {_time_since(status['stalled_since'])}" if status["stalled_since"] else ""
    step = "" if status["step"] is None else f" at step {status['step']}"
    age = f"{'up' if status['finished'] is None else 'ran'} {age_of(status)}"
    heading = Text.assemble(
        cell(f"{status['id']}: "),
        cell(status["state"]),
        cell(f"{exit_code}{stall}{step}, {age}, {plural(status['attempts'], 'attempt')}, on {status['host']}"),
    )
    notes = [*_commands(status["roles"]), *(f"port {name}: {number}" for name, number in status["ports"].items())]
    notes += [*_pause(status), *_last_failure(status), *map(_warning, status["warnings"][:_MOST_WARNINGS])]
    if left_out := len(status["warnings"][_MOST_WARNINGS:]):
        notes.append(f"and {plural(left_out, 'more warning')}; --json has them")
    if kept := status.get("kept_state"):
        notes.append(kept_state.line(kept, status["finished"] is None, status["outcome"] == "completed"))
    return Group(heading, *map(cell, notes), _process_table(status), cell(f"logs: {status['run_dir']}"))


def _process_table(status: Entry) -> Table:
    rows: list[tuple[Sequence[object], Entry, str | None]] = []
    for process in status["processes"]:
        place = f"{process.get('node', status['node'])} {process.get('host', status['host'])}"
        rows.append(((process["role"], process["rank"]), process, place))
        for depth, child in _with_depth(process):
            rows.append((("  " * depth + "\u2514 " + child["command"][:50], None), child, None))
    all_figures = [_figures_of(process) for _, process, _ in rows]
    columns = [*known(PACE, all_figures), *_OWN_USE, *known([_WITH_CHILDREN, *GPU], all_figures)]
    has_nodes = bool(status.get("nodes"))
    grid = table("ROLE", "RANK", "PID", "STATE", "STEP", *(each[0] for each in columns), *["NODE"] * has_nodes)
    for (names, process, node), own in zip(rows, all_figures, strict=True):
        state = process["state"] + (f" ({process['status']})" if process.get("status") else "")
        state += ", straggler" * process.get("straggler", False)
        cells = *names, process["pid"], state, process.get("step"), *figures(columns, own), *[node] * has_nodes
        grid.add_row(*map(cell, cells))
    return grid


def _figures_of(process: Entry) -> Entry:
    health = process.get("health") or {}
    return {**health, **process, "memory": health.get("memory") if process.get("children") else None}


def remarks_on(status: Entry) -> list[str]:
    """What `ls` says beside the state."""
    stalls = [each for each in status["warnings"] if each["kind"] == event_of(GroupStill)]
    return [
        *(f"stalled for {_time_since(each['since'])}: {each['message']}" for each in stalls),
        *_pause(status),
        *_last_failure(status),
        *(_warning(each) for each in status["warnings"] if each not in stalls),
    ]


def _pause(status: Entry) -> Iterator[str]:
    """For a job that has had no warning of it, as with `--hang-warning 0`."""
    moment = status.get("last_progress")
    if moment and not status["stalled_since"] and time.time() - moment >= _SHORTEST_PAUSE:
        yield f"last progress seen{' on this node' * (len(status['nodes']) > 1)}: {_time_since(moment)} ago"


def _last_failure(status: Entry) -> Iterator[str]:
    if failure := status["last_failure"]:
        when = status["last_failure_time"]
        yield f"last failure{f', {_time_since(when)} ago' if when else ''}: {failure}"


def _warning(warning: Entry) -> str:
    where = f" on node {warning['node']}" if "node" in warning else ""
    since = f", for {_time_since(warning['since'])}" if warning["since"] else ""
    return f"warning{where}{since}: {warning['message']}"


def _commands(roles: Sequence[Entry]) -> Iterator[str]:
    for role in roles:
        line = command_line(role["command"])
        cut = " ..." * (len(line) > _LONGEST_COMMAND)
        yield f"command{' of ' + role['name'] if len(roles) > 1 else ''}: {line[:_LONGEST_COMMAND]}{cut}"


def _with_depth(process: Entry) -> Iterator[tuple[int, Entry]]:
    """The descendants, each right below its parent."""
    pids = {child["pid"] for child in process["children"]}
    by_parent: dict[int | None, list[Entry]] = {}
    for child in reversed(process["children"]):
        by_parent.setdefault(child["parent"] if child["parent"] in pids else None, []).append(child)
    pending = [(0, child) for child in by_parent.get(None, [])]
    while pending:
        depth, child = pending.pop()
        yield depth, child
        pending += [(depth + 1, below) for below in by_parent.get(child["pid"], [])]


def table(*headings: str) -> Table:
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    return grid


def cell(value: object) -> Text:
    """As Text, so that brackets in a name are not taken for rich's markup."""
    text = "" if value is None else one_line(str(value))
    return Text(text, style=_STYLES.get(text, ""))


def age_of(status: Entry) -> str:
    return span(max(0, (status["finished"] or time.time()) - status["started"]))


def _time_since(moment: float) -> str:
    return span(max(0, time.time() - moment))
