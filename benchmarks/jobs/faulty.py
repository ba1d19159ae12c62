"""A gloo job in which one rank fails or pauses at one step. Usage: faulty.py KIND RANK STEP"""

import atexit
import ctypes
import os
import re
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

KIND, CULPRIT, STEP = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
IS_CULPRIT = int(os.environ["RANK"]) == CULPRIT
PAUSE = 8


def raise_error():
    raise ValueError("bad batch")


def raise_then_linger():
    try:
        raise_error()
    finally:
        dist.destroy_process_group()
        time.sleep(3)


def raise_then_block():
    atexit.register(time.sleep, 1000)
    raise_error()


def run_out_of_memory():
    Path(os.environ["SMALL_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
    hoard = []
    while True:
        hoard.append(b"x" * 2**24)


def evaluate():
    for _ in range(PAUSE * 5):
        time.sleep(0.2)
        dist.all_reduce(torch.ones(1))


IN_THE_RANK = {
    "raise": raise_error,
    "raise, slow exit": raise_then_linger,
    "raise, blocked hook": raise_then_block,
    "exit code": lambda: sys.exit(3),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: ctypes.string_at(0),
    "out of memory": run_out_of_memory,
    "early exit": sys.exit,
    "sleep": lambda: time.sleep(1000),
    "GIL": lambda: re.match("(a*)*b", "a" * 99),
    "long save": lambda: time.sleep(PAUSE),
}
IN_A_WORKER = {"worker killed": IN_THE_RANK["SIGKILL"], "worker asleep": IN_THE_RANK["sleep"]}
HEALTHY = ("slow first step", "long evaluation", "long save", "long last save")


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return STEP + 10

    def __getitem__(self, index):
        if IS_CULPRIT and index == STEP and KIND in IN_A_WORKER:
            IN_A_WORKER[KIND]()
        return index


dist.init_process_group("gloo")
optimizer = torch.optim.SGD([torch.zeros(1)], lr=1) if KIND in HEALTHY else None
dist.barrier()
for step, _ in enumerate(torch.utils.data.DataLoader(Numbers(), num_workers=2)):
    if step == STEP and KIND not in HEALTHY:
        # Without a timeout on collectives, torchrun would never end a hang.
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
    if (KIND, step) == ("slow first step", 0):
        time.sleep(PAUSE)
    if (KIND, step) == ("long evaluation", STEP):
        evaluate()
    if IS_CULPRIT and step == STEP and KIND in IN_THE_RANK:
        IN_THE_RANK[KIND]()
    dist.all_reduce(torch.ones(4))
    if optimizer:
        optimizer.step()
    time.sleep(0.01)
if IS_CULPRIT and KIND == "long last save":
    time.sleep(PAUSE)
