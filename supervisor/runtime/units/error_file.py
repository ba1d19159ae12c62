"""torch's error files: the one that a rank's `@record` writes, and the one that our own launcher may ask for."""

import contextlib
import json
import os

from ...core.diagnosis.traces import LONGEST_TRACEBACK
from ...core.records.evidence import Raised
from ...core.records.outcome import Culprit

_LONGEST_ERROR_FILE = 2**20


def recorded_exception(error_file: str) -> Raised | None:
    """What `@record` wrote, in its nested or its flat form. The job wrote it, so it may be anything."""
    try:
        with open(error_file, "rb") as file:
            message = json.loads(file.read(_LONGEST_ERROR_FILE))["message"]
        if isinstance(message, str):
            return Raised(message[:LONGEST_TRACEBACK], "")
        stack = str(message.get("extraInfo", {}).get("py_callstack", ""))
        return Raised(str(message["message"])[:LONGEST_TRACEBACK], stack[-LONGEST_TRACEBACK:])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def pass_on_error_file(culprit: Culprit, failed_at: float) -> None:
    """Write the root cause to our own TORCHELASTIC_ERROR_FILE, as torchrun does."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": culprit.traceback or "", "timestamp": str(int(failed_at))}
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump(
                {"message": {"message": culprit.message, "errorCode": culprit.exit_code, "extraInfo": extra}}, file
            )
