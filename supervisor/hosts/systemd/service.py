"""Speaking to systemd as a Type=notify service."""

import contextlib
import os
import socket

from msgspec import Struct

_PRIORITIES = {"error": 3, "warning": 4, "info": 6}


class Service(Struct, frozen=True):
    address: str
    #: Seconds of silence after which systemd takes us for dead.
    watchdog: float | None

    @classmethod
    def claim(cls) -> "Service | None":
        """The service that we are, if any. Its variables leave the environment, so no child speaks for us."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        if not address.startswith(("/", "@")):
            return None
        watchdog = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else None
        return cls("\0" + address[1:] if address[0] == "@" else address, watchdog)

    def notify(self, state: str) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.settimeout(1)
            connection.sendto(state.encode(errors="replace"), self.address)


def is_journal(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def with_priority(text: str, level: str) -> str:
    return "\n".join(f"<{_PRIORITIES[level]}>{line}" for line in text.split("\n"))
