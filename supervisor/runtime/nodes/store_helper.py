"""The owner of the store's helper process; see `cluster/stores/`."""

import asyncio
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ... import cluster
from ...system.spawn import Launch
from ..processes.children import Processes, Tree

_START = "import sys; sys.path[0] = sys.argv.pop(); from stores.helper import main; main()"


def python_for(store: str) -> str:
    """Ours if it will do, since PYTHON_EXEC may lack torch, or be a wrapper that only works for a rank."""
    lacks_torch = store == "tcp" and importlib.util.find_spec("torch") is None
    return (os.environ.get("PYTHON_EXEC") if lacks_torch else None) or sys.executable


class StoreHelper:
    """Calls back with each batch of its events. The last event is `ended`, or `no_start` with the reason."""

    def __init__(
        self,
        python: str,
        config: Mapping[str, Any],
        processes: Processes,
        file_limit: tuple[int, int],
        on_events: Callable[[list[list[Any]]], None],
    ) -> None:
        self.ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._processes = processes
        self._on_events = on_events
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._tree = Tree(on_exit=lambda _: self._read(), on_empty=self.ended.set, whole=True)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(self._socket.close)
            launch = Launch(
                argv=[python, "-c", _START, str(theirs.fileno()), cluster.__path__[0]],
                env={**os.environ, "OMP_NUM_THREADS": "1"},
                shares_stdin=False,
                inherits=(theirs.fileno(),),
                shielded=True,
                # It serves four connections for each node.
                file_limit=(file_limit[1], file_limit[1]),
            )
            processes.start(self._tree, launch, subprocess.DEVNULL, subprocess.DEVNULL)
            on_error.pop_all()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._write(config)

    @property
    def pid(self) -> int:
        return self._tree.pid

    def request(self, *words: object) -> None:
        self._write(words)

    def close(self) -> None:
        """No more events follow."""
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._processes.kill(self._tree)

    def _write(self, value: object) -> None:
        if self._socket.fileno() >= 0:
            self._outgoing += json.dumps(value).encode() + b"\n"
            self._flush()

    def _flush(self) -> None:
        try:
            del self._outgoing[: self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()
        if self._outgoing:
            self._loop.add_writer(self._socket.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        if self._socket.fileno() < 0:
            return
        has_ended = False
        with contextlib.suppress(BlockingIOError):
            while not has_ended:
                with contextlib.suppress(ConnectionResetError):
                    self._incoming += (data := self._socket.recv(2**20))
                    has_ended = not data
        *lines, self._incoming = self._incoming.split(b"\n")
        events = list(map(json.loads, lines))
        if has_ended:
            self._processes.check_start(self._tree)
            events.append(["no_start", str(self._tree.refusal)] if self._tree.refusal else ["ended"])
            self.close()
        self._on_events(events)
