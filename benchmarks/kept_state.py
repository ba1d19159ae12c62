"""What keeping training state costs, and what it saves."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from .common import OURS, TORCHRUN, Figure
from .endurance import KILL_EVERY, last_step
from .starts import JOBS, faster

DLROVER = Path(__file__).parent.parent / ".environments/dlrover"
SECONDS = 90


def commit_cost(bench):
    def measure(mebibytes):
        command = [*OURS, "--state-interval=1", JOBS / "commit_cost.py", mebibytes]
        with bench.launch(
            *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env={"OMP_NUM_THREADS": "1"}
        ) as job:
            output, messages = job.communicate()
        if b"warning" in messages:
            raise RuntimeError(messages.decode())
        return map(float, output.split())

    for size in (512, 5120):
        commit, plain = measure(size)
        times = f"{commit * 1000:.0f} ms", f"{plain * 1000:.0f} ms", f"{commit / plain:.2f}x"
        yield Figure(f"A commit of {size:,} MiB, against a plain copy", *times, "at most 1.3x", commit <= 1.3 * plain)


def resume_time(bench):
    def seconds(launcher, way, crashes, env=()):
        def lines_with(word):
            found = (line.split() for line in job.stdout if word in line)
            return [next(found), next(found)]

        command = [*launcher, "--nproc-per-node=2", f"--max-restarts={crashes}", JOBS / "large_state.py", way]
        with bench.launch(*command, stdout=subprocess.PIPE, env=env) as job:
            reports, times = lines_with(b"stepped"), []
            for crash in range(crashes):
                lines_with(b"saved")
                time.sleep(3)
                killed_at = time.monotonic()
                os.kill(int(reports[crash % 2][-2]), signal.SIGKILL)
                reports = lines_with(b"stepped")
                if not all(int(each[-3]) for each in reports):
                    raise RuntimeError(f"the state was lost with {way}")
                times.append(max(float(each[-1]) for each in reports) - killed_at)
        return median(times)

    if not DLROVER.exists():
        packages = "dlrover==0.6.1", "grpcio", "kubernetes", "protobuf", "tornado"
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", DLROVER, *packages], check=True)
    ours, name = seconds(OURS, "rankwarden", 5), "Killed rank to the next step, with 512 MiB for each of 2 ranks"
    yield faster(f"{name}, against torchrun and its distributed checkpoint", ours, seconds(TORCHRUN, "dcp", 3), 5)
    dlrover = [sys.executable, JOBS / "dlrover_run.py", "--standalone", "--nnodes=1"]
    yield faster("The same against DLRover", ours, seconds(dlrover, "dlrover", 3, {"PYTHONPATH": str(DLROVER)}), 5)


def steps_kept(bench):
    def steps(launcher, disturbed, *arguments):
        return last_step(bench, launcher, [JOBS / "rarely_saving.py", *arguments], 2, SECONDS, disturbed)

    ours, theirs, calm = steps(OURS, True, "keep"), steps(TORCHRUN, True), steps(OURS, False)
    name = f"Steps kept in {SECONDS} s, with a kill every {KILL_EVERY} s and checkpoints 60 s apart; calm, {calm}"
    shares = (f"{each} ({each / calm:.0%})" for each in (ours, theirs))
    yield Figure(name, *shares, f"{ours / theirs:.1f}x", "95%", ours >= 0.95 * calm)


BENCHMARKS = [commit_cost, resume_time, steps_kept]
