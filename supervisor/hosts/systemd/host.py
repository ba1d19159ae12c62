"""The supervisor as a Type=notify service, and its messages in journald."""

import contextlib
import os
import signal
import socket
import time

from ...core.records import journal as j
from ...core.records.journal_format import Level, Record
from ...core.records.outcome import Ending, Outcome
from ...plan.model import Plan
from ..base import ExitStatus, Host, Services, means_ready

_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
#: Beyond a deadline, for acting on it and reporting the next one.
_MARGIN = 10.0


class SystemdHost(Host):
    """`address` is None for a service of another type. systemd kills one that is silent for `watchdog` seconds."""

    name = "systemd"
    variable_prefixes = ("INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_")

    def __init__(self, address: str | None, watchdog: float | None) -> None:
        self._address = address
        self._watchdog = watchdog
        self._stderr_is_journald = self._ready = self._stopping = False
        self._status = ""
        self._deadline: float | None = None

    @classmethod
    def claim(cls, plan: Plan) -> Host | None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        if not address.startswith(("/", "@")):
            return cls(None, None) if "JOURNAL_STREAM" in os.environ else None
        watchdog = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else None
        return cls("\0" + address[1:] if address[0] == "@" else address, watchdog)

    def start(self, services: Services) -> None:
        self._services = services
        stderr = os.fstat(2)
        self._stderr_is_journald = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
        if self._watchdog:
            self._feed_watchdog(self._watchdog / 4)

    def on_record(self, record: Record) -> None:
        if means_ready(record) and not self._ready:
            self._ready = True
            self._notify("READY=1")
        elif isinstance(record, j.StopRequested | j.JobFinished) and not self._stopping:
            self._stopping = True
            self._notify("STOPPING=1")
            self.on_deadline(self._deadline)
        if (status := self._services.status()) != self._status:
            self._status = status
            self._notify(f"STATUS={status}")

    def on_deadline(self, deadline: float | None) -> None:
        """systemd's start or stop timeout is extended to last as long as we wait."""
        self._deadline = deadline
        if deadline is not None and (self._stopping or not self._ready):
            self._notify(f"EXTEND_TIMEOUT_USEC={int((max(0, deadline - time.monotonic()) + _MARGIN) * 1e6)}")

    def format_message(self, text: str, level: Level) -> str:
        if not self._stderr_is_journald:
            return text
        return "\n".join(f"<{_PRIORITIES[level]}>{line}" for line in text.split("\n"))

    def finish(self, ending: Ending, status: ExitStatus) -> ExitStatus:
        if self._address and ending.outcome is Outcome.STOPPED and not status.die_by:
            # systemd would take any exit code for a failure, and restart the job that was just stopped.
            return status._replace(die_by=signal.SIGTERM)
        return status

    def relay(self, text: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.settimeout(1)
                connection.sendto(text.encode(errors="replace"), self._address)

    def _feed_watchdog(self, interval: float) -> None:
        self._notify("WATCHDOG=1")
        self._services.loop.call_later(interval, self._feed_watchdog, interval)

    def _notify(self, state: str) -> None:
        # systemd listens only to the service's main process, which is the guardian.
        if self._address:
            self._services.send_to_guardian(state)
