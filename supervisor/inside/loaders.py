"""DataLoader workers: reporting them to the supervisor, and making them ignore SIGTERM unless their rank sent it."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from time import monotonic

from . import channel, imports, sigterm, stacks, teardown
from .compat.cpython.frames import get_frame
from .compat.cpython.processes import START_PROGRAM
from .compat.cpython.signals import c_signal, set_handler
from .compat.cpython.threads import get_ident, start_new_thread
from .compat.torch import dataloader
from .patching import hide_our_frames, is_ours, replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TERM = [sigterm.SIGTERM]
_WORKERS_LIMIT = 1.0

_iterators: weakref.WeakSet[Any] = weakref.WeakSet()
_ignores_sigterm = False


def watch(module: Any) -> None:
    iterator_type, handling = dataloader.iterator_class(module), dataloader.signal_module(module)
    start_workers, set_native_handlers = iterator_type.__init__, getattr(handling, dataloader.SET_WORKER_HANDLERS)

    @functools.wraps(start_workers)
    def __init__(self: Any, loader: Any) -> None:
        _iterators.add(self)
        own_context, context = loader.multiprocessing_context, _chosen_context()
        if context:
            loader.multiprocessing_context = context
        # Workers inherit the mask, which blocks SIGTERM until `_become_worker` has run.
        mask = c_signal.pthread_sigmask(c_signal.SIG_BLOCK, _TERM if _workers_inherit_mask(loader) else [])
        try:
            start_workers(self, loader)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            c_signal.pthread_sigmask(c_signal.SIG_SETMASK, mask)
            if context:
                loader.multiprocessing_context = own_context

    def at_worker_start() -> None:
        stacks.around_native_handlers(set_native_handlers)
        try_call(_become_worker)

    iterator_type.__init__ = __init__
    replace(handling, dataloader.SET_WORKER_HANDLERS, at_worker_start)
    stacks.details.append(_awaited_workers)
    teardown.steps["pool"].append(_end_workers)
    os.register_at_fork(after_in_child=_forget_after_fork)


def _chosen_context() -> Any:
    """What --loader-start asks for, if anything."""
    method = os.environ.get(channel.LOADER_VARIABLE)
    if method == "pool" and channel.descriptor() is not None:
        from .pool.context import PoolContext

        return PoolContext()
    return sys.modules["multiprocessing"].get_context(method.replace("pool", "spawn")) if method else None


def _workers_inherit_mask(loader: Any) -> bool:
    context = loader.multiprocessing_context or sys.modules["multiprocessing"]
    method = context.get_start_method(allow_none=True) or ("fork" if sys.version_info < (3, 14) else "forkserver")
    if method == "spawn":
        # Start the tracker now: starting it later would unblock the signal again.
        __import__("multiprocessing.resource_tracker").resource_tracker.ensure_running()
    # A fork server would pass the mask on to processes that are no workers.
    return method != "forkserver"


def _become_worker() -> None:
    global _ignores_sigterm
    c_signal.pthread_sigmask(c_signal.SIG_BLOCK, _TERM)
    try:
        start_new_thread(_take_sigterms, (sys.modules["multiprocessing"].parent_process().pid, get_ident()))
    except BaseException:
        _stop_ignoring_sigterm()
        raise
    _ignores_sigterm = True
    # For threads that began before the mask, as they can under a fork server.
    set_handler(sigterm.SIGTERM, lambda *_: None)
    sigterm.on_own_handler = _stop_ignoring_sigterm
    imports.after_import("subprocess", _unblock_sigterm_in_children)
    loop = get_frame()
    while is_ours(loop) and loop.f_back:
        loop = loop.f_back
    channel.send("worker", index=loop.f_locals.get(dataloader.WORKER_ID))


def _take_sigterms(rank: int, main_thread: int) -> None:
    c_signal.pthread_sigmask(c_signal.SIG_BLOCK, c_signal.valid_signals())
    while True:
        sender = c_signal.sigwaitinfo(_TERM).si_pid
        if not _ignores_sigterm:
            c_signal.pthread_kill(main_thread, sigterm.SIGTERM)
            return
        if sender == rank:
            os._exit(0)  # As torch's own handler does.
        if sender == os.getpid():
            os._exit(128 + sigterm.SIGTERM)


def _stop_ignoring_sigterm() -> None:
    """The worker has a handler of its own for SIGTERM, so it is to get the signal."""
    global _ignores_sigterm
    _ignores_sigterm = False
    c_signal.pthread_sigmask(c_signal.SIG_UNBLOCK, _TERM)
    channel.notice("unshielded")


def _unblock_sigterm_in_children(subprocess: Any) -> None:
    """A program that a worker starts would inherit the mask, and ignore `Popen.terminate`."""
    execute = getattr(subprocess.Popen, START_PROGRAM)

    @functools.wraps(execute)
    def start_program(*arguments: object, **keywords: object) -> object:
        mask = c_signal.pthread_sigmask(c_signal.SIG_UNBLOCK, _TERM if _ignores_sigterm else [])
        try:
            return execute(*arguments, **keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            c_signal.pthread_sigmask(c_signal.SIG_SETMASK, mask)

    setattr(subprocess.Popen, START_PROGRAM, start_program)


def _forget_after_fork() -> None:
    global _ignores_sigterm
    _iterators.clear()
    if _ignores_sigterm:
        _ignores_sigterm = False
        set_handler(sigterm.SIGTERM, c_signal.SIG_DFL)
        c_signal.pthread_sigmask(c_signal.SIG_UNBLOCK, _TERM)


def _awaited_workers() -> dict[str, object]:
    """For each loader, the worker that has not yet delivered the next batch."""
    awaited = map(dataloader.awaited_worker, list(_iterators))
    return {"owing_workers": [worker.pid for worker in awaited if worker is not None]}


def _end_workers() -> None:
    workers: list[Any] = []
    for iterator in list(_iterators):
        # Otherwise torch would raise in whichever exit hook is running when it sees them die.
        dataloader.mark_shut_down(iterator)
        workers += dataloader.workers_of(iterator)
    for worker in workers:
        worker.terminate()
    deadline = monotonic() + _WORKERS_LIMIT
    for worker in workers:
        worker.join(max(0, deadline - monotonic()))
        if teardown.is_clean_finish() and worker.is_alive() and not _blocks_sigterm(worker.pid):
            worker.join()  # It is in a handler of its own, and multiprocessing would wait for that too.
        worker.kill()


def _blocks_sigterm(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            return bool(int(status.read().partition(b"SigBlk:")[2].split()[0], 16) >> (sigterm.SIGTERM - 1) & 1)
    except OSError:
        return True
