"""CPU and memory of a job's processes. The command that asks measures its own node's, to spare the supervisor."""

import contextlib
import time
from typing import Any

import psutil

_FIRST_SAMPLE = 0.2


class Meter:
    """CPU use is averaged since this meter last saw the process."""

    def __init__(self) -> None:
        self._seen: dict[int, psutil.Process] = {}

    def add_usage(self, status: dict[str, Any]) -> None:
        if not status["live"]:
            return
        # Those with a host are on other nodes, and have been measured there.
        here = [each for each in status["processes"] if "host" not in each]
        launched = [each for each in here if each["status"] is None and each["pid"]]
        rows = [*launched, *(child for each in here for child in each["children"])]
        known, self._seen = self._seen, {}
        for row in rows:
            with contextlib.suppress(psutil.Error):
                self._seen[row["pid"]] = process = known.get(row["pid"]) or psutil.Process(row["pid"])
                if row["pid"] not in known:
                    process.cpu_percent()
        if self._seen.keys() - known.keys():
            time.sleep(_FIRST_SAMPLE)
        for row in rows:
            with contextlib.suppress(psutil.Error, KeyError):
                process = self._seen[row["pid"]]
                row.update(cpu_percent=process.cpu_percent(), memory_bytes=process.memory_info().rss)
