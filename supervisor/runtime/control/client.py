"""The control socket's client, which the commands use."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil

from ...report.journal_reader import read_journal
from ...report.record import JobRecord
from ...runs.known_jobs import ControlError, KnownJob
from ...system.linux import host_name
from ...system.peers import peer_of, short_address
from .server import fallback_address

_TIMEOUT = 30.0


def ask(job: KnownJob, command: str, timeout: float = _TIMEOUT, **arguments: object) -> dict[str, Any]:
    with _connected(job, timeout) as connection:
        return _exchange(connection, job, command, arguments)


def stop_and_wait(job: KnownJob) -> None:
    processes: list[psutil.Process] = []
    try:
        with _connected(job, _TIMEOUT) as connection:
            with contextlib.suppress(psutil.Error):
                if pid := peer_of(connection).pid:
                    supervisor = psutil.Process(pid)
                    guardian = supervisor.parent()
                    # If the guardian has just been killed, the parent is some other process.
                    processes = [
                        each for each in (supervisor, guardian) if each and each.cmdline() == supervisor.cmdline()
                    ]
            _exchange(connection, job, "stop", {})
    except ControlError:
        # Once a job has written its result, it takes no more requests and is about to exit.
        if job.is_running() and not job.folder.result.exists():
            raise
    while any(map(_is_alive, processes)) if processes else job.is_running():
        time.sleep(0.02)


def status_of(job: KnownJob) -> dict[str, Any]:
    """From the supervisor if it answers, and otherwise from the journal."""
    if job.is_running():
        with contextlib.suppress(ControlError):
            return ask(job, "status", timeout=6) | {"live": True}
    return recorded_status(job)


def recorded_status(job: KnownJob) -> dict[str, Any]:
    # Checked before the journal is read, so that a job that ends just now is not shown as crashed.
    running = job.is_running()
    return JobRecord.of(read_journal(job.folder.journal)).status(running) | {
        "run_dir": str(job.folder.path),
        "live": False,
    }


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def _connected(job: KnownJob, timeout: float) -> Iterator[socket.socket]:
    name = job.header.id
    if not job.is_running():
        raise ControlError(f"{name} is not running")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.settimeout(timeout)
            if job.folder.socket.exists():
                with short_address(job.folder.socket) as address:
                    connection.connect(address)
            else:
                connection.connect(fallback_address(name))
            if peer_of(connection).uid != os.stat(job.folder.journal).st_uid:
                raise ControlError(f"the socket of {name} is held by another user")
            yield connection
    except PermissionError:
        raise ControlError(f"{name} belongs to another user") from None
    except TimeoutError:
        raise ControlError(f"the supervisor of {name} (pid {job.header.supervisor_pid}) does not answer") from None
    except (OSError, ValueError) as error:
        if job.header.host != host_name():
            raise ControlError(f"{name} runs on {job.header.host}; give this command there") from None
        raise ControlError(f"cannot reach {name}: {error}") from None


def _exchange(connection: socket.socket, job: KnownJob, command: str, arguments: dict[str, object]) -> dict[str, Any]:
    with contextlib.suppress(BrokenPipeError):  # A refusal may come before we have asked.
        connection.sendall(json.dumps({"command": command, "job": job.header.id, **arguments}).encode() + b"\n")
    with connection.makefile("rb") as replies:
        reply: dict[str, Any] = json.loads(replies.readline())
    if "error" in reply:
        raise ControlError(reply["error"])
    return reply
