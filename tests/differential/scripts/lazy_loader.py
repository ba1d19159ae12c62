"""A library that is imported through importlib.util.LazyLoader."""

import importlib.util
import sys

spec = importlib.util.find_spec("numpy")
spec.loader = importlib.util.LazyLoader(spec.loader)
np = sys.modules["numpy"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(np)
print("SEEN", np.arange(4).sum())

import torch

print("SEEN", torch.arange(4).sum().item())
