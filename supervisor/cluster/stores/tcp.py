"""PyTorch's TCPStore. The node that serves it leads, and watches the others' heartbeats.

TCPStore cannot watch a key for changes; it can only wait for a key to exist. So a writer notifies readers by
creating a `bell` key that they wait for.
"""

from __future__ import annotations

import errno
import importlib
import time
from collections.abc import Mapping
from typing import Any

from .base import LEADER, Emit, Store, StoreUnusable, short_message
from .tcp_finder import LONG_TIMEOUT, OWNER_KEY, Finder, is_local, with_pauses

#: A node that has left or expired has its heartbeat counter moved this far below zero.
_GONE = -(2**40)
_BELLS_KEPT = 4096


class TcpStore(Store):
    def __init__(self, config: Mapping[str, Any], emit: Emit) -> None:
        super().__init__(config, emit)
        self._server: Any = None
        self._boards = 0
        self._messages_sent = 0
        self._arrivals: list[str] = []

    def open(self) -> None:
        config = self.config
        if config["resume"]:
            self._await_same_server()
            self.emit("reached")
        try:
            torch = importlib.import_module("torch.distributed")
        except ImportError as error:
            raise StoreUnusable(f"the {config['backend']} back end needs torch ({error}); etcd does not") from None
        self._finder = Finder(self, torch.TCPStore)
        self.place, address, self._writer, self._server = self._finder.find()
        self.emit("located", *self.place)
        if self._server and not is_local(self.place[0]):
            self.emit("proxied")
        self._heartbeat_clients = [self._connect()]
        if not self._server:
            self.renew()
            self._notify(LEADER, f"+{self.id}")
        self.emit("connected", address, self._server is not None)
        if self._server:
            self.emit("lead", None, [self.id])
            self.in_background(lambda: self._read_mail(LEADER))
            self.in_background(self._watch_heartbeats)
        self.in_background(lambda: self._read_mail(self.id))
        self.in_background(self._read_boards)

    def renew(self) -> bool:
        try:
            client = self._heartbeat_clients.pop()
        except IndexError:
            # Every connection is busy, so open a new one. After an outage, TCP's backoff can delay an old one for as
            # long as the outage lasted.
            self.own_address()
            client = self._connect()
        is_member = client.add(f"rankwarden/beat/{self.id}", 1) > 0
        self._heartbeat_clients.append(client)
        return bool(is_member)

    def send(self, to: str, text: str) -> None:
        self._messages_sent += 1
        key = f"rankwarden/letter/{self.id}/{time.time_ns()}.{self._messages_sent}"
        self._counted_call(self._writer.set, key, text)
        self._notify(to, key)

    def publish(self, text: str) -> None:
        self._boards += 1
        self._counted_call(self._writer.set, "rankwarden/board", f"{self._boards} {text}")
        self._counted_call(self._writer.set, f"rankwarden/bell/{self._boards}", "")
        if self._boards > _BELLS_KEPT + 1:
            self._counted_call(self._writer.delete_key, f"rankwarden/bell/{self._boards - _BELLS_KEPT}")

    def leave(self) -> None:
        self.closed.set()
        self._writer.add(f"rankwarden/beat/{self.id}", _GONE)
        self._notify(LEADER, f"-{self.id}")
        # Writes are not acknowledged, so wait for a reply to know that the store has received them.
        self._writer.check([OWNER_KEY])
        self._finder.close()

    def _counted_call(self, operation: Any, *arguments: object) -> Any:
        self.operations += 1
        return operation(*arguments)

    def _await_same_server(self) -> None:
        for _ in with_pauses():
            try:
                self.own_address()
                return
            except OSError as error:
                if error.errno == errno.ECONNREFUSED:
                    raise StoreUnusable("the node that served it has gone") from None
                self.emit("waiting", short_message(error))

    def _connect(self) -> Any:
        # Each thread needs its own connection, since a wait blocks the whole connection.
        return self._finder.connect(self.place)

    def _notify(self, to: str, word: str) -> None:
        self._counted_call(self._writer.append, f"rankwarden/box/{to}", f"{word} ")
        self._counted_call(self._writer.set, f"rankwarden/bell-of/{to}", "")

    def _wait(self, store: Any, key: str) -> None:
        while True:
            began = time.monotonic()
            try:
                self._counted_call(store.wait, [key])
                return
            except RuntimeError:
                if time.monotonic() - began < LONG_TIMEOUT.total_seconds() / 2:
                    raise

    def _read_boards(self) -> None:
        store, seen = self._connect(), 0
        while True:
            self._wait(store, f"rankwarden/bell/{seen + 1}")
            number, _, text = self._counted_call(store.get, "rankwarden/board").decode(errors="replace").partition(" ")
            seen = max(seen + 1, int(number) if number.isdecimal() else 0)
            self.emit("board", text)

    def _read_mail(self, name: str) -> None:
        store, box, taken = self._connect(), f"rankwarden/box/{name}", 0
        while True:
            self._wait(store, f"rankwarden/bell-of/{name}")
            self._counted_call(store.delete_key, f"rankwarden/bell-of/{name}")
            listed = self._counted_call(store.get, box)
            words = listed[taken:].decode(errors="replace").split()
            # Empty the list unless more was appended meanwhile. In that case, remember how much has been read.
            taken = len(listed) if self._counted_call(store.compare_set, box, listed, b"") else 0
            self._arrivals += [word[1:] for word in words if word[0] == "+"]
            keys = [word for word in words if word[0] not in "+-"]
            # Getting a missing key would block forever.
            if keys and not self._counted_call(store.check, keys):
                keys = [key for key in keys if self._counted_call(store.check, [key])]
            if keys:
                self.emit(
                    "mail", *(text.decode(errors="replace") for text in self._counted_call(store.multi_get, keys))
                )
            for word in words:
                if word[0] == "-":
                    self.emit("gone", word[1:])
            for key in keys:
                self._counted_call(store.delete_key, key)

    def _watch_heartbeats(self) -> None:
        store, timeout = self._connect(), self.config["timeout"]
        last: dict[str, tuple[bytes, float]] = {}
        pause, checked_at = timeout / 30, time.monotonic()
        while not self.closed.wait(pause):
            now, before = time.monotonic(), checked_at
            while self._arrivals:
                node = self._arrivals.pop()
                store.add(f"rankwarden/beat/{node}", 0)
                last.setdefault(node, (b"", now))
            counters = store.multi_get([f"rankwarden/beat/{node}" for node in last]) if last else []
            checked_at = time.monotonic()
            for node, counter in zip(list(last), counters):
                # After a long gap in our own checks, restart the timeout: the others may have been suspended too.
                if counter != last[node][0] or checked_at - before > timeout / 3:
                    last[node] = counter, checked_at
                elif now - last[node][1] >= timeout and self._expire(store, node, counter):
                    del last[node]
                    self.emit("gone", node)

    def _expire(self, store: Any, node: str, counter: bytes) -> bool:
        """Marks the node as gone atomically, so that a concurrent renewal either prevents this or fails."""
        return bool(store.compare_set(f"rankwarden/beat/{node}", counter, str(_GONE)).startswith(b"-"))
