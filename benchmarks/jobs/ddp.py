"""A small DDP training that prints its pid and the time after its first optimizer step, and goes on."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10**9):
    model(torch.randn(32, 64)).sum().backward()
    optimizer.step()
    if step == 0:
        os.write(1, f"first step {os.getpid()} {time.monotonic()}\n".encode())
    time.sleep(0.01)
