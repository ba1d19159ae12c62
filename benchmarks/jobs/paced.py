"""DDP with DataLoader workers, at a pace that leaves the cores mostly idle. It prints a line after its first step."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(10**5, 64), num_workers=2)):
    model(batch).sum().backward()
    optimizer.step()
    if step == 0:
        os.write(1, b"\n")
    time.sleep(0.1)
