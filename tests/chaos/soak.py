"""`make chaos`: `soak.py RUNS FIRST_SEED`. The same seed gives the same job and faults."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import strain

OWN_MOUNTS = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount"]


def passes(seed):
    with tempfile.TemporaryDirectory(prefix="rankwarden-chaos-") as folder:
        command = [*OWN_MOUNTS, sys.executable, Path(__file__).with_name("trial.py"), str(seed), folder]
        trial = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if trial.returncode:
        print(f"--- seed {seed} failed; repeat it with: make chaos RUNS=1 SEED={seed}\n{trial.stdout}", flush=True)
    return trial.returncode == 0


if __name__ == "__main__":
    runs, first = map(int, sys.argv[1:3])
    if not strain.can_freeze():
        print("No disk will be frozen: that needs root, loop devices and mkfs.ext4.")
    if not strain.can_fail_forks():
        print("No fork will fail: as root, that needs a pids cgroup.")
    began = time.monotonic()
    # More runs than cores: runs mostly wait, and a loaded machine makes a harder test.
    with ThreadPoolExecutor(3 * len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(passes, range(first, first + runs)))
    print(f"{passed} of {runs} chaos runs kept every promise, in {time.monotonic() - began:.0f} s")
    sys.exit(passed != runs)
