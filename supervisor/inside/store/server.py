"""Serves torch's own TCPStore on each listening socket that the supervisor sends, and drops the one before it.

It runs in a fork of the template, or as a script in any Python that has torch, so it imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    # This file's folder, whose modules could hide torch's dependencies.
    del sys.path[0]

import importlib
import resource
import signal
import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


def serve(distributed: Any, descriptor: int) -> NoReturn:
    """`distributed` is the module `torch.distributed`, and `descriptor` the socket to the supervisor."""
    # Each rank of the job has at least one connection.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    supervisor = socket.socket(fileno=descriptor)
    stores: list[Any] = []
    supervisor.setblocking(True)
    while True:
        port, listeners, _, _ = socket.recv_fds(supervisor, 16, 1)
        if not listeners:
            os._exit(0)
        stores.clear()
        stores.append(_store_on(distributed, int(port), listeners[0]))
        supervisor.send(port)


def _store_on(distributed: Any, port: int, listener: int) -> Any:
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener}
    try:
        return distributed.TCPStore("127.0.0.1", port, **options)
    except NotImplementedError:
        # In older torch, only the server without libuv takes a socket that is already listening.
        return distributed.TCPStore("127.0.0.1", port, use_libuv=False, **options)


def block_signals() -> None:
    """A signal that is sent to all of the job's processes must leave the store to the ranks that are saving."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


if __name__ == "__main__":
    block_signals()
    serve(importlib.import_module("torch.distributed"), int(sys.argv[1]))
