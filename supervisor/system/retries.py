"""Trying again after an error that may pass. Use it through `shortage.py`; `before_exec.py` says why it is apart."""

from __future__ import annotations

import errno
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    T = TypeVar("T")

#: Seconds for which a call is tried again.
RETRY_LIMIT = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS, *NO_DESCRIPTOR)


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
