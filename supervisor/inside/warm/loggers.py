"""The set-up of `logging`: reading it, and taking loggers out of it and putting them back."""

from __future__ import annotations

import sys

from ..compat.cpython.logs import add_logger, is_logger, logger_table
from . import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    #: Level, propagate, disabled, and the ids of its handlers and filters.
    State = tuple[int, bool, bool, tuple[int, ...], tuple[int, ...]]

ROOT = ""


def current() -> dict[str, Any]:
    """Every logger, by name."""
    root: Any = libraries.namespace_of(sys.modules.get("logging")).get("root")
    if not hasattr(root, "manager"):
        return {}
    return {ROOT: root} | {name: each for name, each in logger_table(root.manager).copy().items() if is_logger(each)}


def state_of(logger: Any) -> State:
    # `logging.disable` is kept on the manager. It is counted as a filter of the root.
    filters = (*map(id, logger.filters), *([logger.manager.disable] if logger.parent is None else ()))
    return logger.level, logger.propagate, logger.disabled, tuple(map(id, logger.handlers)), filters


def take_out(loggers: list[Any]) -> None:
    for manager in {each.manager for each in loggers}:
        unwanted = set(map(id, loggers))
        kept = [each for each in logger_table(manager).values() if is_logger(each) and id(each) not in unwanted]
        logger_table(manager).clear()
        for logger in kept:
            add_logger(logger)
