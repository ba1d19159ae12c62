"""The process that connects a node to its store.

It exchanges JSON lists with the supervisor over a socket, one list on each line.
"""

from __future__ import annotations

import functools
import json
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from .base import Emit, Store, StoreUnusable, short_message
from .etcd import EtcdStore
from .tcp import TcpStore

STORES: Mapping[str, Callable[[Mapping[str, Any], Emit], Store]] = {"tcp": TcpStore, "etcd": EtcdStore}
_MAX_RENEWALS = 8


def main() -> None:
    # Survive signals sent to every process of the job: the nodes need the store to stop in order.
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    connection, send_lock = socket.socket(fileno=int(sys.argv[1])), threading.Lock()
    requests = map(json.loads, connection.makefile("rb"))

    def emit(*event: object) -> None:
        with send_lock:
            connection.sendall(json.dumps(event).encode() + b"\n")

    try:
        config = next(requests)
        emit("host_name", _own_name_is_reachable())
        store = STORES[config["store"]](config, emit)
        store.open()
        writes: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        store.in_background(lambda: _write(store, writes))
        renewing = threading.Semaphore(_MAX_RENEWALS)
        for request in requests:
            if request[0] != "renew":
                writes.put(request)
            elif renewing.acquire(blocking=False):
                # Each renewal gets a thread, so that neither a long message nor a stuck renewal delays the next one.
                try:
                    store.in_background(functools.partial(_renew, store, request[1], renewing))
                except RuntimeError:
                    # The machine has no thread to spare, and could not start another helper either.
                    _renew(store, request[1], renewing)
    except StoreUnusable as error:
        emit("refused", str(error))
    except Exception as error:
        emit("broken", short_message(error))
    finally:
        os._exit(0)


def _renew(store: Store, sent_at: float, renewing: threading.Semaphore) -> None:
    try:
        store.emit("renewed" if store.renew() else "expired", sent_at)
    except OSError as error:
        store.emit("waiting", short_message(error))
    finally:
        renewing.release()


def _write(store: Store, writes: queue.SimpleQueue[list[str]]) -> None:
    while (request := writes.get())[0] != "leave":
        store.send(*request[1:]) if request[0] == "send" else store.publish(*request[1:])
    try:
        store.leave()
    finally:
        os._exit(0)


def _own_name_is_reachable() -> bool:
    """Whether the host name resolves to an address other than loopback. Gloo gives that address to its peers."""
    try:
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:
        return False
    return not address.startswith("127.") and address != "::1"
