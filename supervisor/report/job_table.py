"""What `ls` prints."""

import os
import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from .status import age_of, cell, remarks_on
from .wording import Entry, command_line, main_role, one_line

_GAP = "  "
#: On a narrow terminal these are left out, in this order, until the rest fits.
_DISPENSABLE = ("STARTED", "HOST", "ATTEMPTS", "TIME", "NAME")
_LONGEST_NAME, _LONGEST_COMMAND, _ROOM_FOR_A_COMMAND = 24, 120, 30
_MOST_REMARKS = 4


def for_a_pipe(statuses: Sequence[Entry]) -> list[Text]:
    """One line for each job, with every column."""
    columns = _columns(statuses)
    columns["COMMAND"] = [_shortened(_command(each), _LONGEST_COMMAND) for each in statuses]
    columns["NOTES"] = ["; ".join(_remarks(each)) for each in statuses]
    return _rows(columns)


def for_a_terminal(statuses: Sequence[Entry], width: int, own_host: str) -> list[Text]:
    """No line is wider than the terminal, unless an id needs it. What does not fit in a job's row goes below it."""
    columns = _columns(statuses)
    columns["NAME"] = [_shortened(name, _LONGEST_NAME) for name in columns["NAME"]]
    if all(each["host"] == own_host for each in statuses):
        del columns["HOST"]
    for name in _DISPENSABLE:
        if _width(columns) > width:
            columns.pop(name, None)
    if (room := width - _width(columns) - len(_GAP)) >= _ROOM_FOR_A_COMMAND:
        columns["COMMAND"] = [_shortened(_command(each), room) for each in statuses]
    heading, *rows = _rows(columns)
    lines = [heading]
    for status, row in zip(statuses, rows, strict=True):
        lines.append(row)
        is_running, remarks = status["finished"] is None, _remarks(status)
        below = [(_command(status), "dim")] * (is_running and "COMMAND" not in columns)
        below += [(each, "yellow" if is_running else "dim") for each in remarks]
        lines += [Text(_shortened(_GAP + one_line(text), width), style) for text, style in below if text]
    return lines


def _columns(statuses: Sequence[Entry]) -> dict[str, list[str]]:
    def column(key: str) -> list[str]:
        return [one_line("-" if each[key] in (None, "") else str(each[key])) for each in statuses]

    return {
        "ID": column("id"),
        "NAME": column("name"),
        "STATE": column("state"),
        "ATTEMPTS": column("attempts"),
        "STARTED": [time.strftime("%Y-%m-%d %H:%M", time.localtime(each["started"])) for each in statuses],
        "TIME": [age_of(each) for each in statuses],
        "HOST": column("host"),
        "STEP": column("step"),
    }


def _remarks(status: Entry) -> list[str]:
    remarks = remarks_on(status)
    if len(remarks) > _MOST_REMARKS:
        remarks[_MOST_REMARKS - 1 :] = [f"and {len(remarks) - _MOST_REMARKS + 1} more; `status` has them"]
    return remarks


def _command(status: Entry) -> str:
    """Without the program's folder, which for Python is long and much the same for every job."""
    program, *arguments = role["command"] if (role := main_role(status["roles"])) else [""]
    return command_line([os.path.basename(program), *arguments]) if program else ""


def _shortened(text: str, width: int) -> str:
    shown = Text(text)
    shown.truncate(width, overflow="ellipsis")
    return shown.plain


def _widths(columns: dict[str, list[str]]) -> list[int]:
    return [max(map(cell_len, [heading, *values])) for heading, values in columns.items()]


def _width(columns: dict[str, list[str]]) -> int:
    return sum(_widths(columns)) + len(_GAP) * (len(columns) - 1)


def _rows(columns: dict[str, list[str]]) -> list[Text]:
    """The heading first."""
    widths = _widths(columns)
    rows: list[Text] = []
    for values in zip(*([heading, *values] for heading, values in columns.items()), strict=True):
        row = Text(style="" if rows else "bold")
        for value, width in zip(values, widths, strict=True):
            row.append_text(cell(value)).append(" " * (width - cell_len(value)) + _GAP)
        row.rstrip()
        rows.append(row)
    return rows
