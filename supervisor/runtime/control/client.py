"""The control socket's client, which the commands use."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import psutil

from ...core.records.health import NodeHealth
from ...report.health import latest_health
from ...report.latest_state import latest_state
from ...report.open_warnings import listed
from ...report.record import furthest_step
from ...runs.direct_line import connect_directly
from ...runs.known_jobs import ControlError, KnownJob
from ...system.linux import host_name
from ...system.peers import peer_of, short_address
from .server import fallback_address

_TIMEOUT = 30.0
_STATUS_TIMEOUT, _OVERVIEW_TIMEOUT = 6.0, 2.0


class _NoAnswer(ControlError):
    pass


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
        if job.is_running() and not job.read(job.folder.result.exists):
            raise
    # A hook of this job would wait for the job, and the job for it.
    with contextlib.suppress(psutil.Error):
        if any(each in processes for each in psutil.Process().parents()):
            return
    while any(map(_is_alive, processes)) if processes else job.is_running():
        time.sleep(0.02)


def status_of(job: KnownJob) -> dict[str, Any]:
    """From the supervisor if it answers, and otherwise from the journal."""
    try:
        live: dict[str, Any] = ask(job, "status", timeout=_STATUS_TIMEOUT) | {"live": True}
    except ControlError as error:
        return _recorded_status(job, error)
    # A supervisor of an earlier release gives fewer keys.
    return live if "warnings" in live else _recorded_status(job) | live | {"step": furthest_step(live["processes"])}


def listed_status(job: KnownJob, in_detail: bool) -> dict[str, Any]:
    """The other nodes are not asked. Without detail, the processes may be missing or stale."""
    if not job.is_from_journal:
        return status_of(job)
    try:
        overview = ask(job, "describe", timeout=_OVERVIEW_TIMEOUT).get("overview")
    except ControlError as error:
        return _recorded_status(job, error, in_detail)
    return (_recorded_status(job) if in_detail or not overview else {}) | (overview or {})


def _recorded_status(job: KnownJob, error: ControlError | None = None, in_detail: bool = True) -> dict[str, Any]:
    """`error` is why the supervisor has not given it."""
    status = job.read(lambda: _read_status(job, in_detail))
    if isinstance(error, _NoAnswer) and status["finished"] is None:
        text = f"the supervisor (pid {job.header.supervisor_pid}) does not answer; this is from its journal"
        status["warnings"].insert(0, listed("supervisor_silent", text))
    return status


def _read_status(job: KnownJob, in_detail: bool) -> dict[str, Any]:
    # Checked before the journal is read, so that a job that ends just now is not shown as crashed.
    running = job.is_running()
    record = latest_state(job.folder.journal, in_detail or running)
    result = None if running or record.outcome else job.folder.read_result()
    status = record.status(running) | {"run_dir": str(job.folder.path), "live": False}
    if record.outcome is None and (health := latest_health(job.folder.health)):
        _add_steps(status, health)
    if not job.is_from_journal:
        status |= {key: getattr(job.header, key) for key in ("id", "name", "host", "started", "supervisor_pid")}
    if result:
        # The result has space reserved, so it is there even if a full disk lost the journal's end.
        status |= {key: result.get(key) for key in ("outcome", "exit_code", "attempts", "finished")}
        status["state"] = result["outcome"]
    return status


def _add_steps(status: dict[str, Any], health: NodeHealth) -> None:
    """The journal has a process's step only once that has exited."""
    steps = {(role, each.rank): each.step for role, samples in health.samples.items() for each in samples}
    for process in status["processes"]:
        if process["attempt"] == health.attempt and process["step"] is None:
            process["step"] = steps.get((process["role"], process["rank"]))
    status["step"] = furthest_step(status["processes"])


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def _connected(job: KnownJob, timeout: float) -> Iterator[socket.socket]:
    name = job.header.id or str(job.folder.path)
    if not job.is_running():
        raise ControlError(f"{name} is not running")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.settimeout(timeout)
            if not connect_directly(connection, job.header.id):
                _connect_by_folder(connection, job, name)
            yield connection
    except PermissionError:
        raise ControlError(f"{name} belongs to another user") from None
    except TimeoutError:
        raise _NoAnswer(f"the supervisor of {name} (pid {job.header.supervisor_pid}) does not answer") from None
    except (OSError, ValueError) as error:
        if job.header.host not in ("", host_name()):
            raise ControlError(f"{name} runs on {job.header.host}; give this command there") from None
        raise ControlError(f"cannot reach {name}: {error}") from None


def _connect_by_folder(connection: socket.socket, job: KnownJob, name: str) -> None:
    """For root, and from another container or with another state folder."""
    if job.folder.socket.exists():
        with short_address(job.folder.socket) as address:
            connection.connect(address)
    else:
        connection.connect(fallback_address(name))
    if peer_of(connection).uid != os.stat(job.folder.journal if job.is_from_journal else job.folder.lock).st_uid:
        raise ControlError(f"the socket of {name} is held by another user")


def _exchange(connection: socket.socket, job: KnownJob, command: str, arguments: dict[str, object]) -> dict[str, Any]:
    with contextlib.suppress(BrokenPipeError):  # A refusal may come before we have asked.
        which = {"job": job.header.id} if job.header.id else {}
        connection.sendall(json.dumps({"command": command, **which, **arguments}).encode() + b"\n")
    with connection.makefile("rb") as replies:
        reply: dict[str, Any] = json.loads(replies.readline())
    if "error" in reply:
        raise ControlError(reply["error"])
    return reply
