"""Running short of processes, descriptors or memory: errors that may pass, and descriptors kept for them."""

import contextlib
import importlib
import os
import resource
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from .retries import NO_DESCRIPTOR
from .retries import RETRY_LIMIT as RETRY_LIMIT
from .retries import is_shortage as is_shortage
from .retries import pauses as pauses
from .retries import retry as retry

T = TypeVar("T")

_SPARES, _HEADROOM = 4, 64

_spares: list[int] = []
_using_spares = threading.RLock()


def import_module(name: str, package: str | None) -> None:
    """As `retry`. A package that failed half-way would not bind its submodules again, so each try starts afresh."""
    before = set(sys.modules)

    def attempt() -> None:
        for loaded in sys.modules.keys() - before:
            del sys.modules[loaded]
        importlib.import_module(name, package)

    retry(attempt)


def reserve_descriptors() -> None:
    """Call it early: the limit is on a descriptor's number, so only low ones are of use once it is reached."""
    with _using_spares, contextlib.suppress(OSError):
        while len(_spares) < _SPARES:
            _spares.append(os.open(os.devnull, os.O_RDONLY))


def release_descriptors() -> None:
    with _using_spares:
        while _spares:
            os.close(_spares.pop())


def with_spare_descriptor(call: Callable[[], T]) -> T:
    """If the call leaves its descriptor open, call `reserve_descriptors` after closing that."""
    try:
        return call()
    except OSError as error:
        if error.errno not in NO_DESCRIPTOR:
            raise
    with _using_spares:
        try:
            release_descriptors()
            return call()
        finally:
            reserve_descriptors()


def is_near_limit(descriptor: int) -> bool:
    """For one that was just opened. It got the lowest free number, so a high one means that few are left."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return descriptor >= limit - min(_HEADROOM, limit // 4)
