# flags: --nproc-per-node 2
# restart: no
# preloaded: torch
"""Every generator that an import seeds from the system differs between ranks, wherever the import is."""

import multiprocessing
import random

import numpy
import torch
import torch.distributed as dist

dist.init_process_group("gloo")

import sympy.core.random

draws = {
    "random": random.random(),
    "numpy": numpy.random.rand(),
    "torch": torch.rand(1, dtype=torch.float64).item(),
    "sympy": sympy.core.random.random(),
    "dummy": sympy.Dummy().dummy_index,
    "authkey": bytes(multiprocessing.current_process().authkey),
}
both = [None, None]
dist.all_gather_object(both, draws)
print("SEEN shared:", [name for name in draws if both[0][name] == both[1][name]])
dist.destroy_process_group()
