"""The caller's side of the attendant: starting it, and a thread that follows it until it has gone."""

import contextlib
import contextvars
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

from . import attendant
from .output import Relay, descriptor_for

_LONGEST_MESSAGE = 2**18


class Connection:
    """`on_end` is called on the thread once the job is gone, while its call folder is still there."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        #: The attendant's messages, merged: `started` or `refused`, and then `ended`.
        self.heard: dict[str, Any] = {}
        self.has_answered, self.is_over = threading.Event(), threading.Event()
        self._on_end = on_end
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._channel, self._its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(True)
        self._its_end.setblocking(True)
        self._relays: list[Relay] = []
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_ours(self) -> bool:
        """False in a fork of the caller, whose exit must not stop the job."""
        return os.getpid() == self._owner

    def open(self, request: IO[bytes], pickled: IO[bytes], environ: Mapping[str, str]) -> None:
        try:
            try:
                passed = self._its_end.fileno(), pickled.fileno()
                self._process = subprocess.Popen(
                    [sys.executable, "-c", attendant.COMMAND, str(self._owner), *map(str, passed)],
                    env=environ,
                    stdin=request,
                    stdout=descriptor_for(sys.stdout, sys.__stdout__, self._relays),
                    stderr=descriptor_for(sys.stderr, sys.__stderr__, self._relays),
                    pass_fds=passed,
                )
            finally:
                self._its_end.close()
                for relay in self._relays:
                    os.close(relay.jobs_end)
        finally:
            # Also after an error, since the thread clears up. The context tells a notebook whose output this is.
            context = contextvars.copy_context()
            try:
                threading.Thread(target=context.run, args=[self._follow], name="rankwarden", daemon=True).start()
            except RuntimeError:
                self._close()
                raise

    def send(self, order: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._channel.send(order, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def _follow(self) -> None:
        try:
            if self._process:
                self._listen()
            if "started" in self.heard:
                self._on_end()
        finally:
            self._close()

    def _listen(self) -> None:
        relays, poll = {relay.pipe: relay for relay in self._relays}, select.poll()
        for descriptor in (*relays, self._channel.fileno()):
            poll.register(descriptor, select.POLLIN)
        is_open = True
        while is_open and "ended" not in self.heard:
            for descriptor, _ in poll.poll():
                if descriptor not in relays:
                    is_open = self._receive()
                elif not relays[descriptor].pass_on():
                    poll.unregister(descriptor)
        # Not until the pipes close: the attendant holds them, and so may a fork of the caller.
        for relay in self._relays:
            relay.pass_on()

    def _receive(self) -> bool:
        try:
            data = self._channel.recv(_LONGEST_MESSAGE)
        except ConnectionResetError:
            return True  # It has gone with an order unread. Its own messages can still be read.
        self.heard |= json.loads(data or "{}")
        if "started" in self.heard:
            self.has_answered.set()
        return bool(data)

    def _close(self) -> None:
        self.send(attendant.LEAVE)
        with self._lock:
            self._channel.close()
        for relay in self._relays:
            os.close(relay.pipe)
        if self._process:
            self.heard.setdefault("ended", self._process.wait())
        # The attendant has removed it, unless it was killed.
        if folder := self.heard.get("started", {}).get("call_folder"):
            shutil.rmtree(folder, ignore_errors=True)
        # It refers to the job, and that cycle would keep the job's values until the next garbage collection.
        del self._on_end
        self.is_over.set()
        self.has_answered.set()
