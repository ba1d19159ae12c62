"""`rankwarden report --html`: one page that needs no network. The job's text reaches it only as JSON data."""

import base64
import hashlib
import json
import string
from importlib import resources
from typing import Any

from ..time_spent import part_names
from ..timeline import Timeline
from ..wording import Entry, culprit_line, plain
from .processes import drawn_processes
from .series import plots

_SCRIPTS = ("common", "summary", "plots", "lanes", "attempts", "start")
#: The characters of evidence that the attempts share, and the fewest that each may have.
_EVIDENCE, _LEAST_EVIDENCE = 1_000_000, 1000


def page(timeline: Timeline, running: bool) -> str:
    report = timeline.overview(running)
    room = max(_LEAST_EVIDENCE, _EVIDENCE // max(1, len(report["attempts"])))
    last_failed = next((each for each in reversed(report["attempts"]) if each["culprit"]), None)
    attempts = [
        {**each, "culprit": _explained(each["culprit"], report, _EVIDENCE if each is last_failed else room)}
        for each in report["attempts"]
    ]
    data = {
        **{key: value for key, value in report.items() if key not in ("health", "stragglers", "victims")},
        "culprit": _explained(report["culprit"], report, _EVIDENCE),
        "attempts": attempts,
        "part_names": part_names(report),
        "plots": plots(report),
        **drawn_processes(timeline.lives, timeline.attempts),
    }
    script = "\n".join(_text(f"scripts/{name}.js") for name in _SCRIPTS)
    library = f"/*\n{_text('uplot/LICENSE')}\n*/\n{_text('uplot/uPlot.iife.min.js')}"
    return string.Template(_text("page.html")).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        library=library,
        library_hash=_hash(library),
        script=script,
        script_hash=_hash(script),
        style=_text("uplot/uPlot.min.css") + _text("page.css"),
    )


def _explained(culprit: Entry | None, report: Entry, room: int) -> dict[str, Any] | None:
    if not culprit:
        return None
    evidence = plain(culprit["traceback"] or "\n".join(culprit.get("last_lines", ())))
    return {
        **{key: culprit.get(key) for key in ("role", "pid", "advice")},
        "headline": plain(culprit_line(culprit, report["roles"])),
        "evidence": evidence if len(evidence) <= room else f"...{evidence[-room:]}",
    }


def _text(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
