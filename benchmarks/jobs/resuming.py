"""A DDP training whose steps take 50 ms. It saves every tenth, and resumes from there."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
checkpoint, first = Path("checkpoint.pt"), 0
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())
if checkpoint.exists():
    weights, moments, first = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
parallel = torch.nn.parallel.DistributedDataParallel(model)
Path(f"pid{dist.get_rank()}").write_text(str(os.getpid()))

for step in range(first + 1, 10**9):
    optimizer.zero_grad()
    parallel(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    time.sleep(0.05)
    if dist.get_rank() == 0 and step % 10 == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step), "checkpoint.draft")
        os.replace("checkpoint.draft", checkpoint)
        os.write(1, b"saved %d\n" % step)
