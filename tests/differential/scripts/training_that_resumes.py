# flags: --nproc-per-node 2
# preloaded: torch._dynamo
"""The second attempt runs different code and imports before it creates its optimizer."""

import argparse
import logging
import os
import random
import tempfile
import warnings

import numpy
import torch
import torch.distributed as dist

argparse.ArgumentParser().parse_args()
logging.basicConfig(level=logging.INFO)
warnings.filterwarnings("ignore")
dist.init_process_group("gloo")
for seed in (random.seed, numpy.random.seed, torch.manual_seed):
    seed(dist.get_rank())
model = torch.nn.Linear(4, 1)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    with tempfile.TemporaryDirectory(), torch.no_grad():
        import torch._dynamo

        model.load_state_dict(torch.load("last.pt"))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(parallel.parameters())
for batch in torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True, num_workers=1):
    (parallel(batch).sum() * random.random() * numpy.random.rand()).backward()
    optimizer.step()
print("SEEN", model.weight.tolist())
dist.barrier()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "last.pt")
dist.destroy_process_group()
