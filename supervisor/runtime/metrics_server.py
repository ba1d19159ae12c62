"""`--metrics-port`."""

import asyncio

import prometheus_client

from ..report.metrics import Metrics
from ..report.record import Entry
from .job import Job
from .journal import Journal

_PATIENCE = 10.0


def serve_metrics(address: tuple[str, int], job: Job, journal: Journal) -> None:
    """On threads, so that no client can hold up the loop."""
    loop = asyncio.get_running_loop()

    async def status() -> Entry:
        return journal.job.status() | {"processes": job.own_processes()}

    roles = [role["name"] for role in journal.job.roles]
    metrics = Metrics(lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(_PATIENCE), roles)
    journal.listeners.append(metrics.on_entry)
    try:
        server, _ = prometheus_client.start_http_server(address[1], address[0], metrics.registry)
    except OSError as error:
        journal.record("note", text=f"--metrics-port: cannot listen on port {address[1]}: {error.strerror}")
    else:
        # A garbled request is not the job's news.
        server.handle_error = lambda *_: None  # type: ignore[method-assign]
        journal.record("metrics_served", address=address[0], port=server.server_port)
