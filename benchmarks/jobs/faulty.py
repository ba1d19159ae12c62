"""A job in which one rank fails or pauses at one step. Usage: faulty.py BACKEND SHAPE KIND RANK STEP"""

import atexit
import ctypes
import os
import queue
import re
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import nccl_stand_in as nccl
import torch
import torch.distributed as dist

BACKEND, SHAPE, KIND, CULPRIT, STEP = *sys.argv[1:4], *map(int, sys.argv[4:])
RANK, WORLD = nccl.RANK, nccl.WORLD
IS_CULPRIT, ON_GLOO = RANK == CULPRIT, BACKEND == "gloo"
PAUSE, COLLECTIVE_TIMEOUT = 8, 6


def communicate(name, *arguments, **keywords):
    if ON_GLOO:
        getattr(dist, name)(*arguments, **keywords)
    else:
        result = getattr(nccl, name)(*arguments, **keywords)
        result.wait() if name in ("send", "recv") else wait_as_for_a_gpu(result)


def wait_as_for_a_gpu(loss):
    loss.item()


def raise_error():
    raise ValueError("bad batch")


def raise_through(*clean_up):
    try:
        raise_error()
    finally:
        for action in clean_up:
            action()


def raise_then_block():
    atexit.register(time.sleep, 1000)
    raise_error()


def exit_in_handler(leave, code):
    try:
        raise_error()
    except ValueError:
        leave(code)


def starve():
    threading.Thread(target=raise_error, name="prefetch", daemon=True).start()
    queue.Queue().get()


def run_out_of_memory():
    Path(os.environ["SMALL_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
    hoard = []
    while True:
        hoard.append(b"x" * 2**24)


def evaluate():
    for _ in range(PAUSE * 5):
        time.sleep(0.2)
        communicate("all_reduce", torch.ones(1))


def replay_a_graph():
    graph = nccl.mock_cuda_graph(0.1)
    for _ in range(PAUSE * 10):
        graph.replay()


DEVICE_FAULT = "Process group watchdog thread terminated with exception: CUDA error: an illegal memory access"
IN_ONE_RANK = {
    "raise": raise_error,
    "raise, slow exit": lambda: raise_through(dist.destroy_process_group, lambda: time.sleep(3)),
    "raise, blocked hook": raise_then_block,
    "raise, barrier in finally": lambda: raise_through(lambda: communicate("barrier")),
    "sys.exit in a handler": lambda: exit_in_handler(sys.exit, 3),
    "os._exit in a handler": lambda: exit_in_handler(os._exit, 3),
    "exit 0 in a handler": lambda: exit_in_handler(sys.exit, 0),
    "exit code": lambda: sys.exit(3),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: ctypes.string_at(0),
    "device fault": lambda: nccl.abort_as_watchdog(DEVICE_FAULT),
    "out of memory": run_out_of_memory,
    "early exit": sys.exit,
    "sleep": lambda: time.sleep(1000),
    "native stall": lambda: nccl.native_wait(1000),
    "dead thread": starve,
    "GIL": lambda: re.match("(a*)*b", "a" * 99),
    "long save": lambda: time.sleep(PAUSE),
    "long native save": lambda: nccl.native_wait(PAUSE),
}
IN_EVERY_RANK = {"long evaluation": evaluate, "graph replay": replay_a_graph}
IN_A_WORKER = {"worker killed": IN_ONE_RANK["SIGKILL"], "worker asleep": IN_ONE_RANK["sleep"]}
IS_HEALTHY = KIND in IN_EVERY_RANK or KIND.startswith(("long", "slow"))


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return STEP + 10

    def __getitem__(self, index):
        if IS_CULPRIT and index == STEP and KIND in IN_A_WORKER:
            IN_A_WORKER[KIND]()
        return index


def own_subgroups():
    """A mesh of pairs: its rows, and then its columns."""
    everyone = range(WORLD)
    parts = [*(everyone[start : start + 2] for start in everyone[::2]), everyone[::2], everyone[1::2]]
    groups = [((dist if ON_GLOO else nccl).new_group(list(part)), part) for part in parts if len(part) > 1]
    return [group for group, part in groups if RANK in part]


def limit_collectives(groups):
    """Without a timeout on collectives, torchrun would never end a hang."""
    nccl.set_timeout(COLLECTIVE_TIMEOUT)
    for group in groups if ON_GLOO else ():
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=COLLECTIVE_TIMEOUT), group)


def train(groups):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1) if IS_HEALTHY else None
    for step, _ in enumerate(torch.utils.data.DataLoader(Numbers(), num_workers=2)):
        if step == STEP - 1 and not IS_HEALTHY:
            limit_collectives(groups)
        if (KIND, step) == ("slow first step", 0):
            time.sleep(PAUSE)
        if step == STEP and KIND in IN_EVERY_RANK:
            IN_EVERY_RANK[KIND]()
        if SHAPE == "pipeline" and RANK > 0:
            communicate("recv", torch.ones(4), RANK - 1)
        if IS_CULPRIT and step == STEP and KIND in IN_ONE_RANK:
            IN_ONE_RANK[KIND]()
        if SHAPE == "pipeline" and RANK < WORLD - 1:
            communicate("send", torch.ones(4), RANK + 1)
        for group in groups:
            communicate("all_reduce", torch.ones(4), group=group)
        if optimizer:
            optimizer.step()
        time.sleep(0.01)


if IS_CULPRIT and KIND == "exit before joining":
    sys.exit()
dist.init_process_group("gloo", timeout=timedelta(seconds=60)) if ON_GLOO else nccl.init()
subgroups = own_subgroups() if SHAPE == "mesh" else []
communicate("barrier")
train([*subgroups, None])
if IS_CULPRIT and KIND == "long last save":
    nccl.native_wait(PAUSE)
