"""A pool worker, from its launch to torch's worker loop. It is a fork of the template, or else a fresh Python."""

from __future__ import annotations

import atexit
import os
import pickle
import socket
import sys
from multiprocessing import process as processes
from multiprocessing import resource_tracker, spawn
from typing import TYPE_CHECKING, Any, NoReturn

from .. import channel, files, probe
from ..disguise import quietly
from ..native import signals
from . import process

if TYPE_CHECKING:
    from ..warm.hiding import Hidden


def main(line: int, hidden: Hidden | None = None, descriptors: list[int] | None = None) -> NoReturn:
    descriptors = descriptors or _receive(line)
    parcel_descriptor, stdout, stderr, tracker, *process.inherited[:] = descriptors
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    with open(parcel_descriptor, "rb") as parcel:
        parcel.seek(0)
        rank = pickle.load(parcel)
        os.environ.clear()
        os.environ.update(rank["env"])
        os.sched_setaffinity(0, rank["cpus"])
        if hidden and hidden.changed_for(hidden.packages):
            _start_afresh(line, descriptors)
        signals.pthread_sigmask(signals.SIG_SETMASK, [signals.SIGTERM])
        for descriptor in (stdout, stderr):
            os.close(descriptor)
        for descriptor in (line, tracker, *process.inherited):
            os.set_inheritable(descriptor, False)
        if not probe.active:
            probe.attach()
        vars(resource_tracker)["_resource_tracker"]._fd = tracker
        code = _run(parcel, line)
    quietly(atexit._run_exitfuncs)
    quietly(files.close_all)
    os._exit(code)


def _receive(line: int) -> list[int]:
    connection = socket.socket(fileno=line)
    descriptors, mark = [], b"+"
    while mark == b"+":
        mark, some, _, _ = socket.recv_fds(connection, 1, process.DESCRIPTORS_A_MESSAGE)
        descriptors += some
    connection.detach()
    return descriptors


def _start_afresh(line: int, descriptors: list[int]) -> NoReturn:
    """The rank has set a variable that a preloaded library has read. None of the user's code has run yet."""
    for descriptor in (line, *descriptors):
        os.set_inheritable(descriptor, True)
    os.execv(
        sys.executable, [sys.executable, "-u", "-c", channel.WORKER_COMMAND.format(f"{line}, None, {descriptors}")]
    )


def _run(parcel: Any, line: int) -> int:
    current: Any = processes.current_process()
    current._inheriting = True
    try:
        spawn.prepare(pickle.load(parcel))
        worker = pickle.load(parcel)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    del current._inheriting
    parcel.close()
    return int(worker._bootstrap(line))
