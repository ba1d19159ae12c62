"""The one place where records are written: to `events.jsonl`, to the live state, and as messages for the user."""

import asyncio
import sys
import time
from collections.abc import Callable, MutableMapping
from typing import Any

from ..core.records import journal as j
from ..core.records.journal_format import Level, Record, event_of, fields_of
from ..report import messages
from ..report.record import JobRecord
from ..report.summary import summary
from .errors import guarded
from .output.consoles import Consoles
from .output.logfile import Disk, LogFile
from .startup.run import Run

# structlog imports these if it can, for features that we do not use. rich alone would double our start-up time.
_unwanted = {"rich", "greenlet"} - sys.modules.keys()
sys.modules.update(dict.fromkeys(_unwanted))  # type: ignore[arg-type]
import structlog  # noqa: E402

for _name in _unwanted:
    del sys.modules[_name]


class Journal:
    """It owns the disk's writer and the consoles, because their errors become records too."""

    def __init__(self, run: Run) -> None:
        self.job = JobRecord()
        self.job.runs_under = run.host.name
        #: Each is called with every record, after it has been applied to `job`.
        self.listeners: list[Callable[[Record], None]] = []
        self.disk = Disk(on_error=lambda reason: self.record(j.LogsUnwritable(reason=reason)))
        self.consoles = Consoles(self.record)
        self._file = LogFile(self.disk, run.folder.journal, watched=True)
        self._as_json = run.plan.settings.log_format == "json"
        self._host = run.host
        self._log = structlog.wrap_logger(
            structlog.ReturnLogger(),
            processors=[_event_first, structlog.processors.JSONRenderer()],
            wrapper_class=structlog.BoundLogger,
        ).bind()

    def record(self, record: Record) -> None:
        """Never raises: the callers are in the middle of starting or stopping the job."""
        with guarded():
            record.time = time.time()
            line = self._log.msg(event_of(type(record)), **fields_of(record), level=record.level, time=record.time)
            self._publish(record, line)

    def show_last_screen(self) -> None:
        with guarded():
            if not self._as_json:
                self._show(summary(self.job), "error" if self.job.outcome == "failed" else "info")

    def _show(self, text: str, level: Level) -> None:
        self.consoles.say(self._host.format_message(text, level))

    async def flush(self) -> None:
        await self.disk.writer.flush()
        # A disk error is reported through the loop, and adds one more record.
        await asyncio.sleep(0)

    def _publish(self, record: Record, line: str) -> None:
        self._file.put_soon(line.encode() + b"\n")
        with guarded():
            self.job.apply(record)
        with guarded():
            if text := line if self._as_json else messages.describe(record, self.job):
                self._show(text, record.level)
        for listener in self.listeners:
            with guarded():
                listener(record)


def _event_first(logger: object, method: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    return {"event": fields["event"], **fields}
