"""The set-up of `logging`: reading it, and taking loggers out of it and putting them back."""

from __future__ import annotations

import sys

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
    return {ROOT: root} | {name: each for name, each in root.manager.loggerDict.copy().items() if _is_logger(each)}


def state_of(logger: Any) -> State:
    # `logging.disable` is kept on the manager. It is counted as a filter of the root.
    filters = (*map(id, logger.filters), *([logger.manager.disable] if logger.parent is None else ()))
    return logger.level, logger.propagate, logger.disabled, tuple(map(id, logger.handlers)), filters


def put_in(logger: Any) -> None:
    """As `getLogger` does with one that it has made."""
    manager = logger.manager
    placeholder = manager.loggerDict.get(logger.name)
    manager.loggerDict[logger.name] = logger
    if placeholder is not None and not _is_logger(placeholder):
        manager._fixupChildren(placeholder, logger)
    manager._fixupParents(logger)
    logger._cache.clear()


def take_out(loggers: list[Any]) -> None:
    for manager in {each.manager for each in loggers}:
        unwanted = set(map(id, loggers))
        kept = [each for each in manager.loggerDict.values() if _is_logger(each) and id(each) not in unwanted]
        manager.loggerDict.clear()
        for logger in kept:
            put_in(logger)


def _is_logger(entry: object) -> bool:
    """The other kind of entry is a placeholder for a parent that nobody has asked for."""
    return hasattr(entry, "handlers")
