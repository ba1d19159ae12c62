"""`--metrics-port`."""

import asyncio

import prometheus_client

from ...core.records import journal as j
from ...report.metrics import Metrics
from ...report.wording import Entry
from ..journal import Journal
from ..state.holder import StateHolder
from ..units.manager import UnitManager
from . import http


def serve_metrics(address: tuple[str, int], journal: Journal, units: UnitManager, state: StateHolder) -> None:
    loop = asyncio.get_running_loop()

    async def status() -> Entry:
        return journal.job.status() | state.status() | {"processes": units.process_statuses()}

    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    roles = [role["name"] for role in journal.job.roles]
    metrics = Metrics(lambda: asyncio.run_coroutine_threadsafe(status(), loop).result(http.TIMEOUT), roles)
    journal.listeners.append(metrics.on_record)
    try:
        port = http.serve(address, prometheus_client.make_wsgi_app(metrics.registry))
    except OSError as error:
        journal.record(j.Note(text=f"--metrics-port: cannot listen on port {address[1]}: {error.strerror}"))
        return
    journal.record(j.MetricsServed(address=address[0], port=port))
