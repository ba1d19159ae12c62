"""The private parts of `logging` and `warnings`."""

from __future__ import annotations

import sys
import time

from .importing import import_unlisted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: Globals of `logging`: the dicts between levels and their names, and weak references to all handlers.
LEVEL_TO_NAME, NAME_TO_LEVEL, ALL_HANDLERS = "_levelToName", "_nameToLevel", "_handlerList"
LOGGING_LOCK = "logging._lock"
#: A counter in `warnings`, from Python 3.14.
FILTERS_VERSION = "_filters_version"
#: The list that `warnings.filters` starts as. It is in force even before `warnings` is imported.
FIRST_FILTERS: list[Any] = import_unlisted("_warnings").filters


def logger_table(manager: Any) -> Any:
    """Loggers by name, with placeholders for parents that nobody has asked for."""
    return manager.loggerDict


def is_logger(entry: object) -> bool:
    """False for a placeholder."""
    return hasattr(entry, "handlers")


def add_logger(logger: Any) -> None:
    """Link an existing logger into the tree, as `getLogger` does with a new one."""
    manager, table = logger.manager, logger_table(logger.manager)
    placeholder = table.get(logger.name)
    table[logger.name] = logger
    if placeholder is not None and not is_logger(placeholder):
        manager._fixupChildren(placeholder, logger)
    manager._fixupParents(logger)
    logger._cache.clear()


def clear_level_caches(manager: Any) -> None:
    manager._clear_cache()


def reset_start_time(logging: Any) -> None:
    """A record's `relativeCreated` counts from it. It is in nanoseconds from Python 3.13."""
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()


def note_filters_changed() -> None:
    """Until this is called, Python keeps skipping the warnings that it has already shown once."""
    vars(sys.modules.get("warnings", sys)).get("_filters_mutated", bool)()
