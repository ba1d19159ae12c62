"""NCCL's behaviour on the CPU, for scripts to import. It runs on real gloo, so torch's counts are true.

| As on NCCL | Here |
|---|---|
| A collective returns at once | It is begun with `async_op=True` |
| The rank blocks later, in native code | `item` is gloo's own `wait`, called straight from the script |
| A dead peer raises no error | The other ranks keep its sockets open |
| A watchdog aborts a rank that has waited too long | A thread prints torch's report and aborts |
| Destroying a group waits for the peers | `ProcessGroup.shutdown` blocks natively until all have called it |
"""

import contextlib
import ctypes
import os
import socket
import stat
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LIBC = ctypes.CDLL(None)

_state = SimpleNamespace(timeout=600, keeper=None, shared=set(), pending=[], store=None, leaving=None)


def init(timeout=600):
    _state.keeper = socket.socket(socket.AF_UNIX)
    _state.keeper.bind("")
    _state.keeper.listen(1024)
    _state.shared = set(_connections())
    dist.init_process_group("gloo", timeout=timedelta(hours=1))
    _state.store = dist.distributed_c10d._get_default_store()
    _state.store.set(f"keeper/{RANK}", _state.keeper.getsockname())
    _silence_our_death()
    _state.timeout = timeout
    dist.ProcessGroup.shutdown = _shutdown
    threading.Thread(target=_watchdog, daemon=True).start()


def set_timeout(seconds):
    _state.timeout = seconds


def new_group(ranks):
    group = dist.new_group(ranks, timeout=timedelta(hours=1))
    _silence_our_death()
    return group


def all_reduce(tensor, group=None):
    return _enqueue(dist.all_reduce(tensor, group=group, async_op=True))


def barrier(group=None):
    return _enqueue(dist.barrier(group=group, async_op=True))


def send(tensor, peer):
    return _enqueue(dist.isend(tensor, peer), is_watched=False)


def recv(tensor, peer):
    return _enqueue(dist.irecv(tensor, peer), is_watched=False)


def native_wait(seconds):
    """A call that blocks in native code with no collective, and that no signal interrupts."""
    mutex = ctypes.create_string_buffer(64)
    LIBC.pthread_mutex_lock(mutex)
    _lock_within(mutex, seconds)


def abort_as_watchdog(first_line):
    """The telling line is followed by far more lines than a person, or a naive reader, looks at."""
    prefix = f"[rank{RANK}]:[E101 00:00:00.0 ProcessGroupNCCL.cpp:1] [PG ID 0 Rank {RANK}]"
    frames = "".join(f"frame #{number}: <unknown function> + 0x{number:x} (libtorch_cuda.so)\n" for number in range(30))
    last = "To avoid data inconsistency, we are taking the entire process down."
    sys.stderr.write(f"{prefix} {first_line}\n{frames}{prefix} {last}\n{frames}")
    sys.stderr.flush()
    os.abort()


def _enqueue(work, is_watched=True):
    """gloo cannot tell when a send or a receive has finished, so the watchdog leaves those out."""
    if is_watched:
        _state.pending = [*(each for each in _state.pending if not each[0].is_completed()), (work, time.monotonic())]
    return SimpleNamespace(item=work.wait, wait=work.wait)


def _lock_within(mutex, seconds):
    whole, part = divmod(time.time() + seconds, 1)
    LIBC.pthread_mutex_timedlock(mutex, (ctypes.c_long * 2)(int(whole), int(part * 1e9)))


def _connections():
    """The inode and descriptor of each open socket."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                yield status.st_ino, int(name)


def _silence_our_death():
    """A descriptor that is sent and never received stays open for as long as the receiver lives."""
    new = set(_connections()) - _state.shared
    _state.shared |= new
    tcp = []
    for _, descriptor in new:
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            tcp += [descriptor] * (copy.family != socket.AF_UNIX)
    for peer in range(WORLD):
        if tcp and peer != RANK:
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(_state.store.get(f"keeper/{peer}"))
                socket.send_fds(link, [b"."], tcp)
    dist.barrier()


def _shutdown(group):
    # The probe destroys gloo's groups at exit, from its own thread. It leaves NCCL's alone.
    if group is dist.group.WORLD and threading.get_ident() == threading.main_thread().ident:
        mutex = ctypes.create_string_buffer(64)
        LIBC.pthread_mutex_lock(mutex)
        if _state.store.add("leaving", 1) < WORLD:
            _state.leaving = mutex
            _lock_within(mutex, 3600)


def _watchdog():
    while True:
        time.sleep(0.05)
        if _state.leaving and _state.store.add("leaving", 0) == WORLD:
            LIBC.pthread_mutex_unlock(_state.leaving)
            return
        if any(time.monotonic() - at > _state.timeout and not work.is_completed() for work, at in _state.pending):
            abort_as_watchdog("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE)")


def mock_cuda_graph(seconds):
    """A real `torch.cuda.CUDAGraph` whose native replay only takes time."""
    native = torch.cuda.CUDAGraph.__mro__[1]
    native.replay = lambda self: native_wait(seconds)
    # Its constructor needs a GPU, so the attributes that it would set read as None, but for these.
    attributes = {"_retained": SimpleNamespace(sync_before_fire=False, fire=bool), "_has_graph_exec": True}
    mocked = type("Graph", (torch.cuda.CUDAGraph,), {"__getattr__": lambda self, name: None, **attributes})
    return (native if torch.backends.cuda.is_built() else object).__new__(mocked)
