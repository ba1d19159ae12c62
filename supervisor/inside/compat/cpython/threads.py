"""Threads without `threading`, and the private parts of `threading`."""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: For patching. The aliases below keep the original functions.
c_thread = _thread
allocate_lock = _thread.allocate_lock
get_ident = _thread.get_ident
interrupt_main: Any = _thread.interrupt_main
start_new_thread = _thread.start_new_thread
RLock = _thread.RLock

#: The function of `threading` that Python calls at exit, before any exit hook, to wait for non-daemon threads.
WAIT_FOR_THREADS = "_shutdown"
#: The function of `threading` that gives each new Thread the function that it calls with its uncaught exception.
MAKE_THREAD_ERROR_HOOK = "_make_invoke_excepthook"
#: The function in which an idle thread of a `ThreadPoolExecutor` waits.
EXECUTOR_LOOP = "_worker"


def count_other_threads() -> int:
    """Running Python threads, not counting the main one."""
    return _thread._count()


def thread_objects() -> dict[int, Any]:
    """`threading.Thread` objects by thread id. Unlike `threading.enumerate`, this takes no lock."""
    return getattr(sys.modules.get("threading"), "_active", {})


def set_native_id(thread: Any, native_id: int) -> None:
    thread._native_id = native_id
