"""Warm starts, restarts and loader pools."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from statistics import median

import psutil

from .common import OURS, TORCHRUN, Figure

JOBS = Path(__file__).with_name("jobs")


def measure_job(bench, launcher, script, ranks, crashes):
    """Returns seconds to the first step, MiB of the whole job, and seconds from each SIGKILL to the next step."""

    def first_steps():
        """The pids, and when the last rank had made its first step."""
        reports = []
        while len(reports) < ranks:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{launcher} ended early")
            reports += [line.split()[-2:]] * (b"first step" in line)
        return sorted(int(pid) for pid, _ in reports), max(float(at) for _, at in reports)

    began = time.monotonic()
    command = [*launcher, f"--nproc-per-node={ranks}", f"--max-restarts={crashes}", JOBS / script]
    with bench.launch(*command, stdout=subprocess.PIPE, env={"HF_HUB_OFFLINE": "1"}) as process:
        pids, stepped = first_steps()
        launch, recoveries = stepped - began, []
        wait_until_settled(root := psutil.Process(process.pid), pids)
        memory = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)]) / 2**20
        for crash in range(crashes):
            killed_at = time.monotonic()
            os.kill(pids[crash % ranks], signal.SIGKILL)
            pids, stepped = first_steps()
            recoveries.append(stepped - killed_at)
            time.sleep(1.5)
    return launch, memory, recoveries


def wait_until_settled(root, ranks):
    """Waits until the launcher's own processes are idle, as they are after the first seconds of a real job."""
    used, before = 0, -1
    while abs(used - before) > 0.1:
        time.sleep(2)
        before, used = used, 0
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                used += sum(each.cpu_times()[:2]) * (each.pid not in ranks)


def faster(name, ours, theirs, target=None):
    ratio = theirs / ours
    return Figure(
        name,
        f"{ours:.2f} s",
        f"{theirs:.2f} s",
        f"{ratio:.1f}x faster",
        f"{target}x" * bool(target),
        ratio >= (target or 0),
    )


def compare(bench, title, script, ranks, runs=1, targets=()):
    """`targets` may have a ratio for `restart`, `first_restart`, `launch`, `first_launch` and `memory`."""
    target = dict(targets).get
    empty, ours, theirs = [], [], []
    for _ in range(runs):
        shutil.rmtree(bench.folder / "cache", ignore_errors=True)
        empty.append(measure_job(bench, OURS, script, ranks, crashes=1))
        ours.append(measure_job(bench, OURS, script, ranks, crashes=3))
        theirs.append(measure_job(bench, TORCHRUN, script, ranks, crashes=1))
    launch, memory = ([median(run[field] for run in side) for side in (ours, theirs)] for field in (0, 1))
    first, later, peers = (median(seconds for run in side for seconds in run[2]) for side in (empty, ours, theirs))
    yield faster(f"{title}: SIGKILL to the next step", later, peers, target("restart"))
    yield faster(f"{title}: the same, the first time in its very first run", first, peers, target("first_restart"))
    yield faster(f"{title}: launch to first step", *launch, target("launch"))
    yield faster(
        f"{title}: the same with an empty cache", median(run[0] for run in empty), launch[1], target("first_launch")
    )
    ratio = memory[1] / memory[0]
    sizes = (f"{each:.0f} MiB" for each in memory)
    yield Figure(
        f"{title}: memory (PSS)",
        *sizes,
        f"{ratio:.1f}x smaller",
        f"{target('memory')}x" * bool(target("memory")),
        ratio >= target("memory", 0),
    )


def restart(bench):
    targets = {"restart": 20, "first_restart": 20, "launch": 2.5, "first_launch": 1.3, "memory": 2.5}
    yield from compare(bench, "4 ranks", "ddp.py", 4, runs=3, targets=targets)


def one_rank_for_each_core(bench):
    """The usual setup. Also times a restart in a job's first run, when nothing is known about its imports."""
    ranks = len(os.sched_getaffinity(0))
    title = f"{ranks} ranks on {ranks} cores"
    targets = {"restart": 35, "first_restart": 20, "first_launch": 1.3}
    yield from compare(bench, title, "ddp.py", ranks, runs=3, targets=targets)
    yield from compare(bench, f"{title}, Lightning", "lightning_ddp.py", ranks, targets={"restart": 20})
    targets = {"restart": 10, "first_restart": 10}
    yield from compare(bench, f"{title}, Trainer and datasets", "transformers_ddp.py", ranks, targets=targets)


def more_ranks(bench):
    for ranks in (8, 16):
        yield from compare(bench, f"{ranks} ranks", "ddp.py", ranks)


def trainers(bench):
    yield from compare(bench, "Lightning", "lightning_ddp.py", 4)
    yield from compare(bench, "Transformers", "transformers_ddp.py", 4)


def pools(bench):
    """The baseline is rankwarden with torch starting the workers itself."""

    def alternating(length, other, runs):
        def epoch(method):
            command = [*OURS, f"--loader-start={method}", JOBS / "loader.py", length]
            with bench.launch(*command, stdout=subprocess.PIPE) as process:
                return float(process.communicate()[0])

        return map(median, zip(*[(epoch("pool"), epoch(other)) for _ in range(runs)], strict=True))

    yield faster("A short epoch with 4 pool workers, against spawn", *alternating("short", "spawn", 3), 10)
    pool, fork = ((40_000 - 3200) / seconds for seconds in alternating("steady", "script", 5))
    name = "Steady loader throughput, against fork"
    yield Figure(
        name, f"{pool:,.0f} samples/s", f"{fork:,.0f} samples/s", f"{pool / fork:.2f}x", "0.95x", pool >= 0.95 * fork
    )


BENCHMARKS = [restart, one_rank_for_each_core, more_ranks, trainers, pools]
