"""A fork of the template, from its adoption until the script begins."""

from __future__ import annotations

import functools
import os

from .. import channel, imports, teardown, unwinding
from ..pool.worker import Start
from . import after_fork, watch
from .baseline import environment
from .contents import Contents
from .effects import in_order
from .finalizing import Frozen, exit_with
from .layers import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

#: The supervisor starts the attempt again, and does not report this.
_MISMATCH_STATUS = 75


def begin(contents: Contents, frozen: Frozen, config: dict[str, Any]) -> None:
    _take_over(contents)
    if config["arguments_vary"]:
        contents.baseline.settings.pop("its arguments")
    contents.hidden.start(functools.partial(_give_up, contents))
    if config["may_hide"]:
        imports.observer = watch.Watcher(contents.baseline, contents.wanted, contents.notes.findings.excluded, frozen)
    frozen.is_in_a_hurry = lambda: teardown.restart_is_waiting and not unwinding.allowed
    teardown.before_finalizing.append(lambda: frozen.finish(contents))


def become_pool_worker(contents: Contents, frozen: Frozen, line: int) -> NoReturn:
    start = Start(line)
    start.take_the_ranks_place()
    if contents.is_changed_by(environment()):
        start.again_in_a_fresh_python()

    def on_mismatch(layer: Layer, reason: str) -> NoReturn:
        if not start.is_over:
            start.again_in_a_fresh_python()
        _give_up(contents, layer, reason)

    _take_over(contents)
    contents.hidden.start(on_mismatch)
    teardown.before_finalizing.append(lambda: frozen.finish(contents))
    status = start.run()
    frozen.is_in_a_hurry = lambda: True
    exit_with(status)


def _take_over(contents: Contents) -> None:
    """Do in this process what the leading imports did once in the template."""
    after_fork.follow_stdout()
    for effect in in_order(each for layer in contents.in_sight.layers for each in layer.effects):
        effect.do()
    contents.baseline.accept_all()


def _give_up(contents: Contents, layer: Layer, reason: str) -> NoReturn:
    """Nothing more of the script runs, and nothing that it has buffered is written: all of it will run again."""
    stamps = contents.notes.users_files()
    watch.send([{"name": layer.members[0], "is_entry": False, "trouble": reason}], {}, stamps)
    channel.send("mismatch", what=reason, library=layer.name)
    os._exit(_MISMATCH_STATUS)
