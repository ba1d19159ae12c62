"""A fork of the template, from its adoption until the script begins."""

from __future__ import annotations

import os
import sys
from time import monotonic

from .. import channel, imports, listener, progress, sigterm, teardown, unwinding
from ..compat.cpython.finalization import exit_with
from ..pool.worker import WorkerStart
from . import after_fork, quick_exit, watch
from .baseline import environment
from .conflicts import PossibleConflict
from .effects import in_order
from .freezing import FrozenObjects
from .layers import Layer
from .preloader import Preloader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

#: The supervisor starts the attempt again, and does not report this status.
_MISMATCH_STATUS = 75


def begin(preloader: Preloader, frozen: FrozenObjects, config: dict[str, Any]) -> None:
    _replay_leading_effects(preloader)
    if config["arguments_vary"]:
        preloader.baseline.settings.pop("its arguments")
    preloader.hidden.start(_MismatchHandler(preloader, is_rank=True))
    if config["may_hide"]:
        imports.observer = watch.Watcher(
            preloader.baseline, preloader.wanted, preloader.history.findings.excluded, frozen, preloader.looked_through
        )
    frozen.is_exit_awaited = lambda: teardown.restart_is_waiting and not unwinding.allowed
    teardown.before_finalizing.append(lambda: quick_exit.prepare(frozen, preloader))


def become_pool_worker(preloader: Preloader, frozen: FrozenObjects, rank_socket: int) -> NoReturn:
    start = WorkerStart(rank_socket)
    start.copy_rank_settings()
    if preloader.is_changed_by(environment()):
        start.exec_fresh_python()

    def on_mismatch(layer: Layer, reason: str) -> None:
        if not start.is_over:
            start.exec_fresh_python()
        _MismatchHandler(preloader, is_rank=False)(layer, reason)

    _replay_leading_effects(preloader)
    preloader.hidden.is_in_a_worker = True
    preloader.hidden.start(on_mismatch)
    teardown.before_finalizing.append(lambda: quick_exit.prepare(frozen, preloader))
    status = start.run()
    frozen.is_exit_awaited = lambda: True
    exit_with(status)


def become_store_server(preloader: Preloader, supervisor_socket: int) -> NoReturn:
    """Nothing of the script's runs. If the template has no torch, the supervisor starts a fresh Python instead."""
    from ..store import server

    try:
        server.block_signals()
        name = "torch.distributed"
        server.serve(sys.modules.get(name) or preloader.graph.modules[name], supervisor_socket)
    finally:
        os._exit(1)


def _replay_leading_effects(preloader: Preloader) -> None:
    """Do in this process what the leading imports did once in the template."""
    after_fork.reset_stdout_buffering()
    graph = preloader.visible
    for effect in in_order([*(each for layer in graph.layers for each in layer.effects), *graph.repeats.values()]):
        effect.do()
    preloader.baseline.accept_all()


class _MismatchHandler:
    """Decides what to do when a layer has a conflict and cannot be imported again: exit, or go on with a warning."""

    def __init__(self, preloader: Preloader, is_rank: bool) -> None:
        self._preloader = preloader
        self._rank = os.getpid() if is_rank else 0
        self._start_up_ends = monotonic() + watch.START_UP
        self._is_stopping = False
        listener.orders["stopping"] = self._on_stopping

    def __call__(self, layer: Layer, reason: str) -> None:
        sighting = {"name": layer.members[0], "is_entry": False, "trouble": str(reason)}
        watch.send([sighting], {}, self._preloader.history.users_files())
        goes_on = self._would_lose_work(reason)
        channel.send("mismatch", what=str(reason), library=layer.name, goes_on=goes_on)
        if not goes_on:
            # Nothing that the script has buffered is written, since all of it will run again.
            os._exit(_MISMATCH_STATUS)

    def _would_lose_work(self, reason: str) -> bool:
        """Never exit during a stop or an exit hook. After start-up, exit only for a conflict that is certain."""
        listener.take_orders_now()
        if self._is_stopping or sigterm.received or not unwinding.allowed:
            return True
        is_starting = os.getpid() == self._rank and not progress.steps_made() and monotonic() < self._start_up_ends
        return isinstance(reason, PossibleConflict) and not is_starting

    def _on_stopping(self) -> None:
        self._is_stopping = True
