"""`rankwarden report --html`: one page that needs no network. The job's text reaches it only as JSON data."""

import base64
import hashlib
import json
import string
from collections.abc import Mapping
from importlib import resources
from typing import Any

from ..wording import culprit_line, plain


def page(report: Mapping[str, Any]) -> str:
    def explained(culprit: Mapping[str, Any] | None) -> dict[str, Any] | None:
        if not culprit:
            return None
        evidence = culprit["traceback"] or "\n".join(culprit.get("last_lines", ()))
        return {**culprit, "headline": plain(culprit_line(culprit, report["roles"])), "evidence": plain(evidence)}

    columns = list(report["processes"][0]) if report["processes"] else []
    data = {
        **report,
        "culprit": explained(report["culprit"]),
        "attempts": [{**each, "culprit": explained(each["culprit"])} for each in report["attempts"]],
        # Rows, since there may be 100,000.
        "columns": columns,
        "processes": [list(each.values()) for each in report["processes"]],
    }
    files = resources.files(__name__)
    script, style = (files.joinpath(name).read_text() for name in ("page.js", "page.css"))
    return string.Template(files.joinpath("page.html").read_text()).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )
