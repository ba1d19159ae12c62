"""Finding the job's TCPStore, and serving it if that falls to this node.

It is at the endpoint, with two exceptions. If another job or program has the endpoint's port, this job's store is on a
free port of one of its nodes, and a key in the store at the endpoint says where. If the endpoint is a file, a note
beside it says where the store is.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from .base import Place, Store, StoreUnusable, address_towards, short_message

#: The supervisor applies the real timeouts. This is near the most that fits torch's 32-bit milliseconds.
LONG_TIMEOUT = timedelta(days=20)
#: Holds the run id of the job that a store belongs to.
OWNER_KEY = "rankwarden/owner"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
#: For a server that was listening a moment ago. It may have gone since, and torch would wait for another.
_CONNECT_TIMEOUT = timedelta(seconds=20)
#: How long a node that has to serve the store waits for the job before it to release the port.
_PORT_TIMEOUT = 10.0
#: A store that has had no owner for this long is another program's, such as torchrun's.
_OWNER_TIMEOUT = 3.0
#: How long a node that is not to serve waits for one that is, when the store at the endpoint is another program's.
_STAND_IN_AFTER = 6.0
_SIGNPOST_INTERVAL = 2.0
_NO_JOB = "\0"


class Found(NamedTuple):
    place: Place
    #: This node's own, on the route to the store.
    address: str
    client: Any
    #: None unless this node serves it.
    server: Any


class _NotYet(Exception):
    pass


class Finder:
    def __init__(self, store: Store, tcp_store: Any) -> None:
        self._store, self._config = store, store.config
        self._tcp_store = tcp_store
        self._endpoint = store.place
        self._run_id: str = store.config["run_id"]
        self._moved_key = f"rankwarden/moved/{self._run_id}"
        digest = hashlib.sha256(self._run_id.encode(errors="replace")).hexdigest()[:12]
        self._note = f"{store.config['file']}.rankwarden-{digest}"
        self._server: Any = None
        self._signpost: Any = None
        self._began_at = time.monotonic()
        #: When a store with no owner was first found at the endpoint.
        self._ownerless_since: float | None = None

    def find(self) -> Found:
        """Waits for as long as it takes. Each try looks the name up again, and so decides again who serves."""
        by_file = self._config["file"] and not self._config["resume"]
        pauses = with_pauses()
        while True:
            next(pauses)
            try:
                found = self._find_by_file() if by_file else self._find_at_endpoint()
            # torch raises RuntimeError when the store of the job before goes away under us.
            except (_NotYet, OSError, RuntimeError) as error:
                self._store.emit("waiting", short_message(error))
            else:
                self._server = found.server
                return found

    def connect(self, place: Place) -> Any:
        client = self._tcp_store(*place, is_master=False, timeout=_CONNECT_TIMEOUT)
        client.set_timeout(LONG_TIMEOUT)
        return client

    def close(self) -> None:
        if self._config["file"] and self._server:
            with contextlib.suppress(OSError):
                os.unlink(self._note)

    def _find_at_endpoint(self) -> Found:
        config, (host, port) = self._config, self._endpoint
        should_serve = not config["resume"] and (is_local(host) if config["is_host"] is None else config["is_host"])
        if should_serve and not self._server:
            try:
                self._server = self._serve(port, self._run_id)
            except RuntimeError as error:
                # Without `is_host`, another node on this machine may be serving it.
                if config["is_host"] and time.monotonic() - self._began_at > _PORT_TIMEOUT:
                    raise StoreUnusable(f"cannot serve it here: {short_message(error)}") from None
                if config["is_host"]:
                    raise
        found, owner = self._visit(self._endpoint)
        if owner == self._run_id:
            return found
        whose = "another program" if owner in (None, _NO_JOB) else f"the job with --rdzv-id {owner!r:.80}"
        obstacle = f"it belongs to {whose}; give each job a port of its own"
        if config["resume"]:
            raise StoreUnusable(obstacle)
        # A store that runs by itself may have no node beside it, so any node may have to serve.
        now = time.monotonic()
        self._ownerless_since = (self._ownerless_since or now) if owner is None else None
        stands_in = now - (self._ownerless_since or now) >= _STAND_IN_AFTER
        if config["backend"] == "c10d" and (moved := self._find_moved(found, should_serve or stands_in)):
            return moved
        raise _NotYet(obstacle)

    def _find_moved(self, at_endpoint: Found, should_serve: bool) -> Found | None:
        store = at_endpoint.client
        listed = store.get(self._moved_key).decode() if store.check([self._moved_key]) else ""
        if (found := self._follow(listed)) or not should_serve or self._server:
            return found
        server, is_here = self._serve(0, self._run_id), is_local(self._endpoint[0])
        signpost = str(server.port) if is_here else f"{self._config['local_addr'] or at_endpoint.address} {server.port}"
        # Another node may be doing the same.
        if store.compare_set(self._moved_key, listed, signpost).decode() != signpost:
            return None
        self._server = server
        self._store.in_background(lambda: self._keep_signpost(signpost, is_here))
        return self._follow(signpost)

    def _follow(self, signpost: str) -> Found | None:
        """It reads `HOST PORT`, or `PORT` for the endpoint's machine."""
        host, _, port = signpost.rpartition(" ")
        return self._visit_if_ours(host or self._endpoint[0], port)

    def _keep_signpost(self, signpost: str, may_take_endpoint: bool) -> None:
        """Nodes can come at any time, also after the job that had the endpoint has ended."""
        while not self._store.closed.wait(_SIGNPOST_INTERVAL):
            with contextlib.suppress(RuntimeError):
                if may_take_endpoint:
                    self._signpost = self._serve(self._endpoint[1], _NO_JOB)
                    self._signpost.set(self._moved_key, signpost)
                    return
            with contextlib.suppress(OSError, RuntimeError):
                address_towards(self._endpoint)
                self.connect(self._endpoint).compare_set(self._moved_key, "", signpost)

    def _find_by_file(self) -> Found:
        with open(self._note, "a+", errors="replace") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            note.seek(0)
            host, _, port = note.read(1024).strip().rpartition(" ")
            if found := self._visit_if_ours(host, port):
                return found
            # There is no note, or the job that left it is over.
            self._server = self._server or self._serve(0, self._run_id)
            place = self._config["local_addr"] or socket.getfqdn(), self._server.port
            note.truncate(0)
            print(*place, file=note)
        return self._visit(place)[0]

    def _visit(self, place: Place) -> tuple[Found, str | None]:
        """Also returns the store's owner."""
        # torch's client would wait too, but it retries slowly and gives no reason.
        address, client = address_towards(place), self.connect(place)
        deadline = time.monotonic() + _OWNER_TIMEOUT
        for _ in with_pauses():
            if (has_owner := client.check([OWNER_KEY])) or time.monotonic() > deadline:
                break
        # Where every node was told to serve, the endpoint leads to only one of them.
        server = self._server if client.check([f"rankwarden/served-by/{self._store.id}"]) else None
        owner = client.get(OWNER_KEY).decode(errors="replace") if has_owner else None
        return Found(place, address, client, server), owner

    def _visit_if_ours(self, host: str, port: str) -> Found | None:
        with contextlib.suppress(OSError, RuntimeError, ValueError, OverflowError):
            found, owner = self._visit((host, int(port)))
            return found if owner == self._run_id else None
        return None

    def _serve(self, port: int, owner: str) -> Any:
        """The server listens on every address, whatever the endpoint's name resolves to."""
        server = self._tcp_store("127.0.0.1", port, is_master=True, timeout=LONG_TIMEOUT, wait_for_workers=False)
        server.set(f"rankwarden/served-by/{self._store.id}", "")
        # Unlike `set`, this waits for the server to have taken both.
        server.compare_set(OWNER_KEY, "", owner)
        return server


def with_pauses() -> Iterator[None]:
    pause = _FIRST_PAUSE
    while True:
        yield
        time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))


def is_local(host: str) -> bool:
    """Behind address translation, a machine's own name can resolve to an address that it cannot bind."""
    addresses = _addresses_of(host)
    for family, address in addresses:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind(address)
            return True
    return bool(addresses and addresses & _addresses_of(socket.gethostname()))


def _addresses_of(host: str) -> set[tuple[int, Any]]:
    try:
        return {(each[0], each[4]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()
