"""The HTTP server of `--metrics-port`."""

import asyncio
import socket
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client

from ...core.records import journal as j
from ...report.metrics import Metrics
from ...report.wording import Entry
from ..journal import Journal
from ..state.holder import StateHolder
from ..units.manager import UnitManager

_TIMEOUT = 10.0
_MOST_CLIENTS = 16


class _Handler(WSGIRequestHandler):
    timeout = _TIMEOUT

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes are not logged."""


class _Server(ThreadingMixIn, WSGIServer):
    """Limits its clients, so that they cannot use up the descriptors that a restart needs."""

    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self._clients: set[object] = set()
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients.add(request)
        return len(self._clients) <= _MOST_CLIENTS

    def close_request(self, request: Any) -> None:
        self._clients.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client's timeout or disconnection is not logged."""


def serve_metrics(address: tuple[str, int], journal: Journal, units: UnitManager, state: StateHolder) -> None:
    """On threads, so that no client can hold up the loop."""
    loop = asyncio.get_running_loop()

    async def status() -> Entry:
        return journal.job.status() | state.status() | {"processes": units.process_statuses()}

    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    roles = [role["name"] for role in journal.job.roles]
    metrics = Metrics(lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(_TIMEOUT), roles)
    journal.listeners.append(metrics.on_record)
    try:
        server = _Server(*address)
    except OSError as error:
        journal.record(j.Note(text=f"--metrics-port: cannot listen on port {address[1]}: {error.strerror}"))
        return
    server.set_app(prometheus_client.make_wsgi_app(metrics.registry))
    loop.run_in_executor(None, server.serve_forever, None)  # type: ignore[arg-type]
    journal.record(j.MetricsServed(address=address[0], port=server.server_port))
