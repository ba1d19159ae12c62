"""How a process gets a store from torch: the launcher's, or one that the script serves on a port of its own."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from datetime import timedelta

from .. import channel
from ..compat.torch import distributed
from ..patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The launcher starts its server at the first connection, which a short timeout of the script's must not cut off.
_SERVER_START = timedelta(seconds=120)
#: How long the program that has a port gets to prove that it is a store.
_FOREIGN_ANSWER = timedelta(seconds=30)
_LISTENER_WAIT = 3.0
#: Any rank but 0 makes torch connect and not serve.
_A_CLIENT = 1
_KEYS = "rankwarden/ranks"

#: `is_private`: torch is to ignore the launcher's store. `is_launchers`: the last store made was the launcher's.
_this_thread = threading.local()
_ports_served: set[tuple[int, int]] = set()


def choose_the_server(rendezvous: Any) -> None:
    """With a launcher's store torch makes every rank a client, on any port. On other ports it would wait for ever."""
    create = getattr(rendezvous, distributed.CREATE_STORE)
    uses_launchers = getattr(rendezvous, distributed.USES_LAUNCHERS_STORE)

    def create_store(
        hostname: str, port: int, rank: int, world_size: int, timeout: Any, *more: Any, **keywords: Any
    ) -> Any:
        def connect(host: str, port: int, rank: int, timeout: Any, limit: Any) -> Any:
            store = create(host, port, rank, world_size, limit, *more, **keywords)
            if limit != timeout:
                store.set_timeout(timeout)
            return store

        our_host, *our_ports = os.environ.get(channel.STORE_VARIABLE, "").split(" ")
        _this_thread.is_launchers = str(port) in our_ports
        if _this_thread.is_launchers:
            if str(port) != our_ports[0]:
                # The launch line's port is the nodes' store, which would hold the keys of earlier attempts.
                hostname, port = our_host, int(our_ports[0])
            return connect(hostname, port, rank or _A_CLIENT, timeout, max(timeout, _SERVER_START))
        was_a_client = bool(our_ports) and uses_launchers()
        _this_thread.is_private = was_a_client
        try:
            if rank != 0 and os.environ.get("MASTER_PORT") == str(port):
                try_call(_await_listener, hostname, port)
            elif rank == 0 and was_a_client and (os.getpid(), port) not in _ports_served and _has_listener(port):
                try:
                    return connect(hostname, port, _A_CLIENT, timeout, min(timeout, _FOREIGN_ANSWER))
                except RuntimeError:
                    pass  # Serving tells the script that the port is in use.
            store = connect(hostname, port, rank, timeout, timeout)
        finally:
            _this_thread.is_private = False
        if rank == 0:
            _ports_served.add((os.getpid(), port))
        return store

    replace(rendezvous, distributed.CREATE_STORE, create_store)
    replace(
        rendezvous,
        distributed.USES_LAUNCHERS_STORE,
        lambda: not getattr(_this_thread, "is_private", False) and uses_launchers(),
    )


def separate_default_groups(c10d: Any) -> None:
    """Every default group has the same keys, so a second one would read the addresses of the first."""
    rendezvous = getattr(c10d, distributed.RENDEZVOUS)

    def rendezvous_afresh(*arguments: object, **keywords: object) -> object:
        _this_thread.is_launchers = False
        return map(_with_fresh_keys, rendezvous(*arguments, **keywords))

    replace(c10d, distributed.RENDEZVOUS, rendezvous_afresh)


def _with_fresh_keys(found: tuple[Any, int, int]) -> tuple[Any, int, int]:
    if not _this_thread.is_launchers:
        return found
    store, rank, world_size = found
    # Counted in the store, since a rank may join each group from a new process.
    joins = store.add(f"{_KEYS}/joins/{world_size}/{rank}", 1)
    if joins == 1 and int(store.compare_set(f"{_KEYS}/first_size", "", str(world_size))) == world_size:
        return found
    return sys.modules["torch.distributed"].PrefixStore(f"{_KEYS}/{world_size}/{joins}", store), rank, world_size


def _await_listener(host: str, port: int) -> None:
    """For a store that a rank serves. torch would sleep half a second before it retries, most of a warm restart."""
    deadline, pause = time.monotonic() + _LISTENER_WAIT, 0.002
    is_here = os.environ.get("GROUP_RANK") == "0"
    while time.monotonic() < deadline and not (_has_listener(port) if is_here else _accepts(host, port)):
        time.sleep(pause := min(pause * 1.2, 0.05))


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _LISTENER_WAIT).close()
    except ConnectionRefusedError:
        return False
    return True


def _has_listener(port: int) -> bool:
    """This bind does not keep a listener from starting, and torch would log a test connection."""
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
    except (OSError, OverflowError):
        return 0 <= port < 2**16
    return False
