"""The one place where events are recorded: to `events.jsonl`, to the live record, and for the user."""

import asyncio
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import msgspec

from ..hosts import systemd
from ..report import messages
from ..report.record import JobRecord
from ..report.summary import summary
from .errors import guarded
from .output.consoles import Consoles
from .output.logfile import Disk, LogFile
from .startup.run import Run

# structlog imports rich if it can, for pretty tracebacks. That alone would double our start-up time.
_rich_was_loaded = "rich" in sys.modules
sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
import structlog  # noqa: E402

if not _rich_was_loaded:
    del sys.modules["rich"]


class Journal:
    """Owns the disk's writer and the consoles, since their troubles are events too."""

    def __init__(self, run: Run) -> None:
        self.job = JobRecord()
        #: Each is called with every entry, after `job` has taken it in.
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self.disk = Disk(on_trouble=lambda reason: self.record("logs_unwritable", reason=reason))
        self.consoles = Consoles(self.record)
        self._file = LogFile(self.disk, run.folder.journal, watched=True)
        self._as_json = run.plan.settings.log_format == "json"
        self._to_journald = systemd.is_journal(2)
        self._render = structlog.processors.JSONRenderer()
        self._log = structlog.wrap_logger(
            structlog.ReturnLogger(),
            processors=[
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(key="time"),
                self._publish,
            ],
            wrapper_class=structlog.BoundLogger,
        ).bind()

    def record(self, event: str, **fields: object) -> None:
        """Never raises: the callers are in the middle of starting or stopping the job."""
        with guarded():
            getattr(self._log, messages.level_of(event))(event, **msgspec.to_builtins(fields, enc_hook=repr))

    def show_last_screen(self) -> None:
        with guarded():
            if not self._as_json:
                self._say(summary(self.job), "error" if self.job.outcome == "failed" else "info")

    def _say(self, text: str, level: str) -> None:
        self.consoles.say(systemd.with_priority(text, level) if self._to_journald else text)

    async def flush(self) -> None:
        await self.disk.writer.flush()
        # Trouble on the disk is reported through the loop, and makes one more entry.
        await asyncio.sleep(0)

    def _publish(self, logger: object, method: str, fields: MutableMapping[str, Any]) -> str:
        entry = {"event": fields["event"], **fields}
        line = str(self._render(logger, method, entry))
        self._file.put(line.encode() + b"\n")
        with guarded():
            self.job.apply(entry)
        with guarded():
            if text := line if self._as_json else messages.describe(entry, self.job):
                self._say(text, entry["level"])
        for listener in self.listeners:
            with guarded():
                listener(entry)
        return line
