"""A folder of the script's own comes first on sys.path, with modules named like ones that torch._dynamo loads."""

import os
import sys

os.makedirs("lib", exist_ok=True)
for name in ("mpmath", "profile"):
    with open(f"lib/{name}.py", "w") as file:
        file.write("MINE = True\n")
sys.path.insert(0, os.path.abspath("lib"))

import torch
import mpmath
import profile

print("SEEN mine:", hasattr(mpmath, "MINE"), hasattr(profile, "MINE"))


def unused(model):
    return torch.optim.SGD(model.parameters())
