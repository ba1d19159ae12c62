"""`make demo`: train with and without a crash, and compare the weights. First with checkpoints, then with none."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent


def train(title, words, weights):
    command = ["run", "--nproc-per-node", "2", "--max-restarts", "1", *map(str, words)]
    print(f"\n== {title}\n$ rankwarden {shlex.join(command)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "rankwarden", *command]):
        sys.exit(f"the job ended with status {status}")
    return torch.load(weights)["model"]


def compare(title, *words):
    """`words` end in the option that takes the path of the weights."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "undisturbed.pt"), Path(folder, "resumed.pt")
        undisturbed = train(f"{title}: an undisturbed run", [*words, first], first)
        resumed = train(f"{title}: a run that loses rank 1 at step 50", [*words, second, "--crash-at", 50], second)
    if not all(torch.equal(undisturbed[name], resumed[name]) for name in undisturbed):
        sys.exit("\nThe two runs ended with different weights.")
    print("\nBoth runs ended with the same weights, bit for bit.")


compare("A torchrun script with checkpoints", HERE / "ddp_train.py", "--checkpoint")
compare("State kept in memory", "--state-interval", 1, HERE / "keep_state.py", "--output")
