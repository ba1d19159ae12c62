"""Prints the median seconds of a commit, and of a plain copy of the same tensors. Usage: commit_cost.py MIB"""

import statistics
import sys
import time

import torch

import rankwarden

model = torch.nn.ParameterList(torch.ones(2**20) for _ in range(int(sys.argv[1]) // 4))


def seconds(action):
    """The first two calls map the memory."""
    times = []
    for _ in range(11):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


with torch.no_grad():
    targets = [torch.empty_like(each) for each in model]
    plain = seconds(lambda: list(map(torch.Tensor.copy_, targets, model)))
targets.clear()
print(seconds(rankwarden.keep_state(model=model).commit), plain)
