"""Which objects have a finalizer that would still do something."""

from __future__ import annotations

import gc
from types import FunctionType

from ..compat.cpython import bytecode, c_socket, finalization
from ..compat.cpython.process_state import c_io

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ONLY_CLOSE_A_DESCRIPTOR = (
    ("socket", "socket"),
    # From Python 3.12 the collector knows of these too.
    (c_socket.__name__, "socket"),
    ("multiprocessing.connection", "Connection"),
    # Newer Pythons close the tracker's pipe and wait for it. It clears up just the same when the process has gone.
    ("multiprocessing.resource_tracker", "ResourceTracker"),
)


def still_to_finalize(objects: list[Any], ignoring: type | None = None) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if _has_finalizer(kind)} - {ignoring}
    return [each for each in objects if type(each) in kinds and _would_act(each)] if kinds else []


def _has_finalizer(kind: type) -> bool:
    finalizer = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    if type(finalizer) is FunctionType:
        # A finalizer that calls nothing can only release other objects, and those are checked separately.
        return bytecode.makes_calls(finalizer.__code__)
    return finalizer is not None


def _would_act(thing: Any) -> bool:
    """Call only for an object that has a finalizer."""
    if gc.is_finalized(thing):
        return False
    if (type(thing).__module__, type(thing).__name__) in _ONLY_CLOSE_A_DESCRIPTOR:
        return False
    if type(thing) in finalization.GENERATOR_TYPES:
        frame = finalization.suspended_frame(thing)
        return frame is not None and bytecode.may_run_on_close(frame.f_code)
    if finalization.has_file_finalizer(type(thing)):
        # `quick_exit` flushes stdout and stderr, and other files have nothing to lose unless they can write.
        try:
            return bool(
                thing.writable() and not isinstance(thing, (c_io.StringIO, c_io.BytesIO)) and thing.fileno() > 2
            )
        except ValueError:
            return not _is_closed(thing)
        except Exception:
            return True
    return True


def _is_closed(file: Any) -> bool:
    try:
        return bool(file.closed)
    except ValueError:
        return True  # Detached.
