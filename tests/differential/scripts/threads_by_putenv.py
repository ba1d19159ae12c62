# env: OMP_NUM_THREADS=1
"""`os.environ` does not show this change."""

import os

os.putenv("OMP_NUM_THREADS", "2")

import torch

print("SEEN", torch.get_num_threads())
