"""On the stand-in for NCCL, with a SIGTERM handler: rank 1 is killed in the first attempt. It prints the times."""

import os
import signal
import time

import nccl_stand_in as nccl
import torch

IS_FIRST_ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

signal.signal(signal.SIGTERM, lambda *_: None)
nccl.init()
for step in range(1000 if IS_FIRST_ATTEMPT else 1):
    if (nccl.RANK, step) == (1, 300):
        print("at", time.time(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    loss = nccl.all_reduce(torch.ones(4))
    loss.item()
    time.sleep(0.01)
print("at", time.time(), flush=True)
