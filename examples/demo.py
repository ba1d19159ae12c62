"""`make demo`: train once without a crash and once with one, and compare the weights."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("ddp_train.py")


def train(title, checkpoint, *arguments):
    command = ["run", "--nproc-per-node", "2", "--max-restarts", "1", str(SCRIPT), "--checkpoint", str(checkpoint)]
    print(f"\n== {title}\n$ rankwarden {shlex.join([*command, *arguments])}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "rankwarden", *command, *arguments]):
        sys.exit(f"the job ended with status {status}")
    return torch.load(checkpoint)["model"]


with tempfile.TemporaryDirectory() as folder:
    undisturbed = train("An undisturbed run", Path(folder, "undisturbed.pt"))
    resumed = train("A run that loses rank 1 at step 50", Path(folder, "resumed.pt"), "--crash-at", "50")
if not all(torch.equal(undisturbed[name], resumed[name]) for name in undisturbed):
    sys.exit("\nThe two runs ended with different weights.")
print("\nBoth runs ended with the same weights, bit for bit.")
