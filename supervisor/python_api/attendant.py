"""The caller's one child. It forks the guardian, stops the job if the caller dies, and removes the pickles.

Its stdin has the caller's `sys.path` and a `Request`. Its arguments are the caller's pid, and the descriptors of the
channel to the caller and of the function's pickle.
"""

import contextlib
import fcntl
import json
import marshal
import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from typing import NamedTuple, NoReturn

from ..plan.errors import UserError
from ..system import linux
from ..system.signals import SignalQueue
from .call_folder import CALL_FILE, FOLDER_VARIABLE, PATH_FILE

COMMAND = f"import marshal, sys; sys.path[:] = marshal.load(sys.stdin.buffer); import {__name__} as it; it.main()"
#: What the caller sends, one byte each.
STOP, KILL, LEAVE = b"s", b"k", b"l"

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
#: How long a supervisor that has outlived its guardian gets to end the job and write the result.
_ORPHAN_WAIT = 5.0


class Request(NamedTuple):
    script: str
    arguments: list[str]
    flags: dict[str, object]
    is_function: bool
    #: Whether the guardian stays in the caller's process group, where Ctrl-C and Jupyter's interrupt reach it.
    in_foreground: bool


def main() -> NoReturn:
    caller, channel, pickled = int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    channel.set_inheritable(False)
    request = Request(*marshal.load(sys.stdin.buffer))
    # They stay blocked until the guardian takes them, so that a stop is never lost and always leaves a result.
    signal.pthread_sigmask(signal.SIG_SETMASK, _STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.become_subreaper()
    folder, attendant = None, os.getpid()
    try:
        try:
            if request.is_function:
                folder = os.environ[FOLDER_VARIABLE] = os.path.abspath(tempfile.mkdtemp(prefix="rankwarden-call-"))
                _fill(folder, pickled)
            os.close(pickled)
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
            if not request.in_foreground:
                os.setpgid(0, 0)
            guardian = os.fork()
        except OSError as error:
            _tell(channel, refused=f"cannot start the job: {error}" + f" (in {folder})" * bool(folder))
        else:
            if guardian == 0:
                _become_guardian(request, channel, attendant, folder)
            # A SIGKILL to the caller's group must leave this process to clear up.
            os.setpgid(0, 0)
            _attend(caller, channel, guardian)
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _fill(folder: str, pickled: int) -> None:
    with contextlib.suppress(OSError):
        # systemd-tmpfiles leaves a locked folder alone, however long the job runs.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    with open(os.open(os.path.join(folder, PATH_FILE), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        marshal.dump(sys.path, file)
    with open(os.open(os.path.join(folder, CALL_FILE), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        while data := os.read(pickled, 2**20):
            file.write(data)


def _become_guardian(request: Request, channel: socket.socket, attendant: int, folder: str | None) -> NoReturn:
    try:
        linux.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() != attendant:
            os._exit(1)
        from ..commands.run import plan_of
        from ..commands.starting import with_nodes
        from ..runtime.guardian.guard import guard
        from ..runtime.startup.prepare import prepare

        run = prepare(plan_of(request.script, request.arguments, request.flags, with_nodes))
        about = {"id": run.job_id, "name": run.plan.name, "run_dir": str(run.folder.path), "size": run.plan.size}
        _tell(channel, started=about | {"call_folder": folder})
        channel.close()
        guard(run)
    except UserError as error:
        _tell(channel, refused=str(error))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _attend(caller: int, channel: socket.socket, guardian: int) -> None:
    """Returns when the job is gone, and the caller has taken the values or is gone too."""
    signals = SignalQueue({signal.SIGCHLD, *_STOP_SIGNALS})
    # The channel stays open while a fork of the caller lives. This signal also comes when only a thread has ended.
    linux.signal_on_parent_death(signal.SIGCHLD)
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    poll.register(signals, select.POLLIN)
    status, give_up_at, has_told, has_caller = None, math.inf, False, True
    while True:
        orders = _receive(channel) if has_caller else b""
        if any(each.signum == signal.SIGTERM for each in signals.take()):
            orders += STOP
        if has_caller and (LEAVE in orders or os.getppid() != caller):
            has_caller, orders = False, orders + STOP
            poll.unregister(channel)
        if status is None and (STOP in orders or KILL in orders):
            os.kill(guardian, signal.SIGKILL if KILL in orders else signal.SIGTERM)
            os.kill(guardian, signal.SIGCONT)
        ended, has_children = _reap()
        if guardian in ended and status is None:
            status, give_up_at = ended[guardian], time.monotonic() + _ORPHAN_WAIT
        if not has_told and (not has_children or time.monotonic() >= give_up_at):
            has_told, give_up_at = True, math.inf
            _tell(channel, ended=status)
        if has_told and not has_caller:
            return
        poll.poll(None if give_up_at == math.inf else max(0, give_up_at - time.monotonic()) * 1000)


def _reap() -> tuple[dict[int, int], bool]:
    """The statuses by pid, and whether any child is left."""
    ended = {}
    try:
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            ended[waited[0]] = os.waitstatus_to_exitcode(waited[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def _receive(channel: socket.socket) -> bytes:
    orders = b""
    try:
        while more := channel.recv(1, socket.MSG_DONTWAIT):
            orders += more
    except BlockingIOError:
        return orders
    except ConnectionResetError:
        pass
    return orders + LEAVE


def _tell(channel: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        channel.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)
