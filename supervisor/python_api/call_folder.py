"""The private folder through which a function goes to the ranks, and their values come back."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import IO, NamedTuple

#: `entry/call_function.py` has these two names too, since it needs the path before it can import this module.
FOLDER_VARIABLE, PATH_FILE = "RANKWARDEN_CALL", "path"
CALL_FILE = "call.pickle"
_REPORT = "value-"


class Report(NamedTuple):
    """The first line of a rank's file. The pickle of its value follows, once it has one."""

    attempt: int
    rank: int
    world_size: int
    #: Why there is no value, although the function has returned.
    problem: str | None = None


@contextlib.contextmanager
def writing_report(folder: str, index: int, report: Report) -> Iterator[IO[bytes]]:
    """The file replaces the last one of that process, but only if it is whole."""
    draft = os.path.join(folder, f"draft-{index}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(json.dumps(report).encode() + b"\n")
        yield file
    os.replace(draft, os.path.join(folder, f"{_REPORT}{index}"))


def read_reports(folder: str, attempt: int | None) -> list[tuple[Report, bytes]]:
    """Those of that attempt. With None, those of the latest that has any."""
    found = []
    for name in os.listdir(folder):
        if name.startswith(_REPORT):
            with open(os.path.join(folder, name), "rb") as file:
                found.append((Report(*json.loads(file.readline())), file.read()))
    wanted = max((report.attempt for report, _ in found), default=0) if attempt is None else attempt
    return [(report, data) for report, data in found if report.attempt == wanted]
