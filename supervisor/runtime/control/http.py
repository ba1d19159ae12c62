"""The HTTP server for `/healthz` and the metrics. It runs on threads, so that no client can hold up the loop."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ...core.records import journal as j
from ...plan.errors import PlanError
from ...plan.values import integer
from ..journal import Journal

TIMEOUT = 10.0
_MOST_CLIENTS = 16
_EVERY_ADDRESS = ("0.0.0.0", "::")
App = Callable[[dict[str, Any], Any], Iterable[bytes]]


class _Handler(WSGIRequestHandler):
    timeout = TIMEOUT

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged."""


class _Server(ThreadingMixIn, WSGIServer):
    """Limits its clients, so that they cannot use up the descriptors that a restart needs."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        #: The oldest first.
        self._clients: dict[socket.socket, None] = {}
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        """The base class would look up this machine's name, which can take long in a pod that is starting."""
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        TCPServer.server_bind(self)
        self.server_name, self.server_port = "localhost", self.socket.getsockname()[1]
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        # The oldest gives way, or a few idle connections would fail a liveness probe.
        self._clients[request] = None
        for oldest in list(self._clients)[:-_MOST_CLIENTS]:
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        return len(self._clients) <= 4 * _MOST_CLIENTS

    def close_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client's timeout or disconnection is not logged."""


def serve(address: tuple[str, int], other_paths: App | None = None) -> int:
    """Returns the port. The supervisor is healthy while its loop runs, whatever the ranks are doing."""
    loop = asyncio.get_running_loop()

    def app(request: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if other_paths and request["PATH_INFO"].rstrip("/") != "/healthz":
            return other_paths(request, start_response)
        loop.call_soon_threadsafe((answered := threading.Event()).set)
        status, text = ("200 OK", "ok") if answered.wait(TIMEOUT) else ("503 Service Unavailable", "no answer")
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{text}\n".encode()]

    server = _Server(*address)
    server.set_app(app)
    loop.run_in_executor(None, server.serve_forever, None)  # type: ignore[arg-type]
    return server.server_port


def serve_health(given_port: str, metrics: tuple[str, int] | None, journal: Journal) -> None:
    """On every address, since a kubelet asks at the pod's."""
    try:
        port = integer(given_port, 1, 65535)
        if not (metrics and metrics[0] in _EVERY_ADDRESS and metrics[1] == port):
            serve(("::" if socket.has_dualstack_ipv6() else "0.0.0.0", port))
    except PlanError as error:
        journal.record(j.Note(text=f"TORCHELASTIC_HEALTH_CHECK_PORT: {error}"))
    except OSError as error:
        journal.record(j.Note(text=f"TORCHELASTIC_HEALTH_CHECK_PORT: cannot listen on {given_port}: {error.strerror}"))
