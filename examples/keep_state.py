"""A DDP training with no checkpoint at all. Two lines make it resume from the step at which a rank was lost.

rankwarden run --nproc-per-node 2 --max-restarts 1 examples/keep_state.py --crash-at 50
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn

import rankwarden

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output", help="where to save the weights at the end")
parser.add_argument("--crash-at", type=int, help="the last rank is killed at this step of the first attempt")
arguments = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.1), nn.Linear(64, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
crashes = dist.get_rank() == dist.get_world_size() - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

state = rankwarden.keep_state(model=model, optimizer=optimizer)
for step in range(state.step, 120):
    if crashes and step == arguments.crash_at:
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(32, 16)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
    optimizer.step()
    state.commit()

if arguments.output and dist.get_rank() == 0:
    torch.save({"model": model.state_dict()}, arguments.output)
dist.destroy_process_group()
