"""Jobs and their processes as tables."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from . import kept_state
from .wording import Entry, plain, plural, span

_STYLES = {"running": "green", "completed": "green", "failed": "red", "crashed": "red", "stuck": "red"}


def jobs_table(statuses: Iterable[Entry]) -> RenderableType:
    grid = table("ID", "NAME", "STATE", "ATTEMPTS", "STARTED", "TIME", "HOST")
    for status in statuses:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(status["started"]))
        cells = (
            status["id"],
            status["name"],
            status["state"],
            status["attempts"],
            started,
            _age(status),
            status["host"],
        )
        grid.add_row(*map(cell, cells))
    return grid


def status_view(status: Entry) -> RenderableType:
    exit_code = f" (exit {status['exit_code']})" if status["exit_code"] else ""
    heading = Text.assemble(
        cell(f"{status['id']}: "),
        cell(status["state"]),
        cell(f"{exit_code}, {_age(status)}, {plural(status['attempts'], 'attempt')}, on {status['host']}"),
    )
    notes = [f"port {name}: {number}" for name, number in status["ports"].items()]
    if status["last_failure"]:
        notes.append(f"last failure: {status['last_failure']}")
    if kept := status.get("kept_state"):
        notes.append(kept_state.line(kept, status["finished"] is None, status["outcome"] == "completed"))
    hosts = status.get("nodes", [])
    if status.get("silent_nodes"):
        notes.append(f"no answer from {plural(status['silent_nodes'], 'node')}")
    grid = table("ROLE", "RANK", "PID", "STATE", "STEP", "CPU", "MEMORY", *["NODE"] * bool(hosts))
    for process in status["processes"]:
        state = process["state"] + (f" ({process['status']})" if process["status"] else "")
        state += ", straggler" * process["straggler"]
        node = [f"{process.get('node', status['node'])} {process.get('host', status['host'])}"] if hosts else []
        grid.add_row(
            *map(
                cell,
                (process["role"], process["rank"], process["pid"], state, process["step"], *_usage(process), *node),
            )
        )
        for depth, child in _with_depth(process):
            name = "  " * depth + "\u2514 " + child["command"][:50]
            grid.add_row(*map(cell, (name, None, child["pid"], child["state"], None, *_usage(child))))
    return Group(heading, *map(cell, notes), grid, cell(f"logs: {status['run_dir']}"))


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
    text = "" if value is None else plain(str(value)).replace("\n", " ")
    return Text(text.encode(errors="replace").decode(), style=_STYLES.get(text, ""))


def _age(status: Entry) -> str:
    return span(max(0, (status["finished"] or time.time()) - status["started"]))


def _usage(process: Entry) -> tuple[str, str]:
    if process.get("memory_bytes") is None:
        return "", ""
    return f"{process['cpu_percent']:.0f}%", f"{process['memory_bytes'] / 2**20:,.0f} MiB"
