"""A small DDP training with DataLoader workers that saves, resumes, and saves again on SIGTERM.

It is an ordinary torchrun script: nothing in it knows about rankwarden.

    rankwarden run --nproc-per-node 2 examples/ddp_train.py --checkpoint /tmp/model.pt
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SAMPLES, FEATURES, BATCH = 4096, 16, 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--step-time", type=float, default=0, help="seconds added to each step")
    parser.add_argument("--crash-at", type=int, help="the last rank is killed at this step of the first attempt")
    return parser.parse_args()


def make_dataset():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES, generator=generator)
    return TensorDataset(inputs, torch.sin(inputs @ torch.randn(FEATURES, 1, generator=generator) / 4))


def batches(first_step, steps):
    """A step's samples depend only on its number, so a resumed run gets the same data as an uninterrupted one."""
    for step in range(first_step, steps):
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(step))
        yield order[dist.get_rank() :: dist.get_world_size()][:BATCH].tolist()


def save(path, model, optimizer, step):
    if dist.get_rank() == 0:
        draft = path.with_suffix(".draft")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
        draft.replace(path)
        print(f"saved step {step}")


def resume(path, model, optimizer):
    if not path.exists():
        return 0
    state = torch.load(path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if dist.get_rank() == 0:
        print(f"resumed from step {state['step']}")
    return state["step"]


def train(arguments):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step = resume(arguments.checkpoint, model, optimizer)
    parallel = nn.parallel.DistributedDataParallel(model)
    loader = DataLoader(make_dataset(), batch_sampler=batches(step, arguments.steps), num_workers=arguments.workers)

    stop = torch.zeros(1)
    signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
    crashes = dist.get_rank() == dist.get_world_size() - 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    for inputs, targets in loader:
        if crashes and step == arguments.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(parallel(inputs), targets)
        loss.backward()
        optimizer.step()
        time.sleep(arguments.step_time)
        step += 1
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}")

        # All ranks must stop at the same step, so they stop once any of them has had SIGTERM.
        votes = stop.clone()
        dist.all_reduce(votes)
        if votes.item() or step % arguments.save_every == 0 or step == arguments.steps:
            save(arguments.checkpoint, model, optimizer, step)
        if votes.item():
            break


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(parse_arguments())
    dist.destroy_process_group()
