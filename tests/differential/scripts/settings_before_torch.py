# env: OMP_NUM_THREADS=1
# preloaded: torch
"""The script sets a variable that native code reads, and checks that `torch._dynamo` is not loaded before its use."""

import os
import sys

os.environ["OMP_NUM_THREADS"] = "2"
print("SEEN", "torch" in sys.modules, "numpy" in sys.modules, "logging" in sys.modules)

import torch
import tqdm

print("SEEN", torch.get_num_threads(), "_dynamo" in vars(torch), hasattr(torch.manual_seed, "__wrapped__"))
print("SEEN", "TORCHINDUCTOR_CACHE_DIR" in os.environ, "sympy" in sys.modules)
list(tqdm.tqdm([], disable=True))
torch.optim.AdamW([torch.zeros(1)], lr=1)
print("SEEN", "_dynamo" in vars(torch), hasattr(torch.manual_seed, "__wrapped__"))
print("SEEN", "TORCHINDUCTOR_CACHE_DIR" in os.environ, "sympy" in sys.modules)
