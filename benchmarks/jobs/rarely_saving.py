"""A DDP training whose steps take 50 ms, with a checkpoint every 60 s. With an argument, it also keeps its state."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
checkpoint, first = Path("checkpoint.pt"), 0
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.AdamW(model.parameters())
if checkpoint.exists():
    weights, moments, first = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
parallel, state = torch.nn.parallel.DistributedDataParallel(model), None
if sys.argv[1:]:
    import rankwarden

    state = rankwarden.keep_state(first, model=model, optimizer=optimizer)
    first = state.step
Path(f"pid{dist.get_rank()}").write_text(str(os.getpid()))

for step in range(first + 1, 10**9):
    optimizer.zero_grad()
    parallel(torch.randn(32, 512)).square().mean().backward()
    optimizer.step()
    time.sleep(0.05)
    if state:
        state.commit()
    if dist.get_rank() == 0:
        os.write(1, b"at %d\n" % step)
        # By the clock since the launch, so that a job that is killed every 15 s still gets checkpoints.
        last = checkpoint.stat().st_mtime if checkpoint.exists() else float(os.environ["LAUNCHED_AT"])
        if time.time() > last + 60:
            torch.save((model.state_dict(), optimizer.state_dict(), step), "checkpoint.draft")
            os.replace("checkpoint.draft", checkpoint)
