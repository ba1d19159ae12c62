"""A trainer: batches from its loader, gradients to the parameter server, losses to the collector."""

import argparse
import json
import os
import socket

import shared
import torch
from torch.distributed import rpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--log-port", type=int, required=True)
parser.add_argument("--loader", required=True)
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()


def next_batch():
    with socket.socket(socket.AF_UNIX) as loader:
        loader.connect(f"\0loader-{arguments.loader}")
        return torch.tensor(json.load(loader.makefile()))


name = f"trainer{os.environ['RANK']}"
shared.join_world(name)
weights = torch.zeros(4)
for step in range(arguments.steps):
    batch = next_batch()
    loss = (batch[:, :-1] @ weights.requires_grad_() - batch[:, -1]).square().mean()
    weights = rpc.rpc_sync("ps", shared.apply_gradient, torch.autograd.grad(loss, weights))
    shared.record(arguments.log_port, f"{name} step {step} loss {loss.item():.5f}")
print(f"final loss {loss.item():.5f}")
rpc.shutdown(graceful=False)
