"""Running short of processes, descriptors or memory: errors that may pass, and descriptors kept for them."""

import contextlib
import errno
import importlib
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

#: Seconds for which a call is tried again.
RETRY_LIMIT = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS, *_NO_DESCRIPTOR)
_SPARES, _HEADROOM = 4, 64

_spares: list[int] = []
_using_spares = threading.RLock()


def is_shortage(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _SHORTAGES or (type(error) is RuntimeError and "new thread" in str(error))


def pauses() -> Iterator[float]:
    """How long to wait before each further try."""
    pause, deadline = _FIRST_PAUSE, time.monotonic() + RETRY_LIMIT
    while time.monotonic() < deadline:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def retry(call: Callable[[], T]) -> T:
    """It sleeps between tries, so it is not for the loop while a job runs."""
    for pause in pauses():
        try:
            return call()
        except Exception as error:
            if not is_shortage(error):
                raise
        time.sleep(pause)
    return call()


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
        if error.errno not in _NO_DESCRIPTOR:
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
