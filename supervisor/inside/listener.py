"""The probe's thread. It takes the supervisor's orders and reports progress.

It starts only when a framework is imported or the script calls us, so a plain script keeps its
one thread. `threading` does not know of it.
"""

from __future__ import annotations

import os
from select import POLLIN, poll
from time import monotonic

from . import channel
from .compat.cpython.signals import c_signal
from .compat.cpython.threads import allocate_lock, get_ident, start_new_thread
from .connection import Descriptor
from .patching import try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: Every process samples at the same moments of the node's clock, so their counts can be compared.
TICK = 0.25

#: Handlers by an order's first word. The other words are their arguments.
orders: dict[str, Callable[..., None]] = {}
on_tick: list[Callable[[], None]] = []
on_start: list[Callable[[], None]] = []
running = False
thread_id = 0
#: How far this node's clock is ahead of the first node's, whose ticks all nodes keep to.
_offset = 0.0
_busy = allocate_lock()
_tasks: list[Callable[[], None]] = []
_wakeup_pipe: tuple[Descriptor, ...] = ()


def start() -> None:
    global running, _wakeup_pipe
    if running:
        return
    running = True
    _wakeup_pipe = tuple(map(Descriptor, os.pipe()))
    # The thread inherits this mask, so it never takes a signal that is meant for the script.
    mask = c_signal.pthread_sigmask(c_signal.SIG_BLOCK, c_signal.valid_signals())
    try:
        start_new_thread(_listen, ())
    finally:
        c_signal.pthread_sigmask(c_signal.SIG_SETMASK, mask)
    channel.notice("listening")
    for action in on_start:
        action()


def submit(task: Callable[[], None]) -> None:
    """Have the thread run something. Python refuses new threads once it is exiting."""
    _tasks.append(task)
    if _has_wakeup_pipe():
        os.write(_wakeup_pipe[1].number, b".")


def pause_for_good() -> None:
    """Stop the thread from running anything more. If it returned from C++ while Python finalizes, it would abort."""
    if running:
        _busy.acquire(timeout=2)


def take_orders_now() -> None:
    """Carry out, in the calling thread, the orders that the supervisor has sent by now."""
    if running and _busy.acquire(timeout=2):
        try:
            take_orders()
        finally:
            _busy.release()


def take_orders() -> bool:
    """Returns whether the connection is still open."""
    while words := channel.receive():
        if words[0] in orders:
            try_call(orders[words[0]], *words[1:])
    return words is not None


def forget_after_fork() -> None:
    global running, thread_id, _busy, _wakeup_pipe
    for descriptor in _wakeup_pipe:
        descriptor.close()
    _tasks.clear()
    running, thread_id, _busy, _wakeup_pipe = False, 0, allocate_lock(), ()


def _tick_at(offset: str) -> None:
    global _offset
    _offset = float(offset)


orders["tick_at"] = _tick_at


def _has_wakeup_pipe() -> bool:
    """If the script has closed the pipe, a task waits for the next tick."""
    return all(end.status() for end in _wakeup_pipe)


def _listen() -> None:
    global thread_id
    thread_id = get_ident()
    has_orders = True
    while True:
        # Made anew each time, since the script may close our descriptors and the channel reconnect.
        sources = poll()
        wakeup = _wakeup_pipe[0].number if _has_wakeup_pipe() else None
        connection = channel.descriptor() if has_orders else None
        for source in (wakeup, connection):
            if source is not None:
                sources.register(source, POLLIN)
        ready = dict(sources.poll(1 + 1000 * (TICK - (monotonic() - _offset) % TICK)))
        with _busy:
            has_orders = connection not in ready or take_orders()
            if wakeup in ready and _has_wakeup_pipe():
                try_call(os.read, wakeup, 1)
            while _tasks:
                try_call(_tasks.pop(0))
            for action in () if ready else (channel.send_queued, *on_tick):
                try_call(action)
