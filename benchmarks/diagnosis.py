"""How often the right culprit is named, whether healthy jobs get killed, and what the probe costs."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from .common import OURS, TORCHRUN, Figure, end_orphans

FAULTY = Path(__file__).with_name("jobs") / "faulty.py"
FAULTS = 210
CAUSES = {
    "raise": "exception",
    "raise, slow exit": "exception",
    "raise, blocked hook": "exception",
    "exit code": "exit",
    "SIGKILL": "signal",
    "SIGTERM": "signal",
    "segfault": "signal",
    "out of memory": "oom",
    "early exit": "early_exit",
    "sleep": "hang",
    "GIL": "hang",
    "worker killed": "loader",
    "worker asleep": "loader",
}


def finish(bench, argv, env=()):
    """Run a job to its end. Returns its status and its stderr."""
    log = bench.folder / f"stderr-{os.urandom(8).hex()}"
    with open(log, "w") as stderr:
        options = {"stdout": subprocess.DEVNULL, "stderr": stderr, "stdin": subprocess.DEVNULL, "cwd": bench.folder}
        process = subprocess.Popen(list(map(str, argv)), env=bench.env | dict(env), **options)
    try:
        process.wait(180)
    except subprocess.TimeoutExpired:
        process.kill()
    return process.wait(), log.read_text(errors="replace")


def several_at_once(trial, cases):
    """Runs trials in parallel: they mostly wait, and a loaded machine makes a harder test."""
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(trial, cases))
    end_orphans()
    return results


@contextlib.contextmanager
def small_cgroup(name):
    """A memory cgroup of 64 MiB, or None where we may not make one."""
    cgroups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = "memory" in cgroups
    cgroup = Path("/sys/fs/cgroup/memory" + cgroups["memory"] if v1 else "/sys/fs/cgroup", name)
    try:
        cgroup.mkdir()
    except OSError:
        yield None
        return
    try:
        (cgroup / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(64 * 2**20))
        yield cgroup
    finally:
        cgroup.rmdir()


def blame(bench):
    with small_cgroup(bench.folder.name) as cgroup:
        kinds, rng = [kind for kind in CAUSES if cgroup or kind != "out of memory"], random.Random(0)
        sizes = [rng.choice([2, 2, 3, 4]) for _ in range(FAULTS)]
        cases = [
            (n, kinds[n % len(kinds)], size, rng.randrange(size), rng.randint(5, 40)) for n, size in enumerate(sizes)
        ]
        env = {"SMALL_CGROUP": str(cgroup)}

        def ours(case):
            number, kind, size, rank, step = case
            # Half of the hangs are ended by --hang-timeout, and half by the collective's own timeout.
            flags = [f"--run-dir=run{number}", "--grace=4", *["--hang-timeout=4"] * (number // len(kinds) % 2)]
            _, stderr = finish(bench, [*OURS, *flags, f"--nproc-per-node={size}", FAULTY, kind, rank, step], env)
            culprit = json.loads((bench.folder / f"run{number}/result.json").read_text())["culprit"] or {}
            if (culprit.get("rank"), culprit.get("cause")) != (rank, CAUSES[kind]):
                print(f"rankwarden's verdict on {case} was off:\n{stderr[-3000:]}", file=sys.stderr)
            return culprit.get("rank") == rank, culprit.get("cause") == CAUSES[kind]

        def theirs(case):
            _, kind, size, rank, step = case
            _, stderr = finish(bench, [*TORCHRUN, f"--nproc-per-node={size}", FAULTY, kind, rank, step], env)
            return re.findall(r"Root Cause.*?rank +: (\d+)", stderr, re.DOTALL) == [str(rank)]

        our_results, their_results = several_at_once(ours, cases), several_at_once(theirs, cases)
    right, explained = sum(rank for rank, _ in our_results), sum(map(all, our_results))
    name = f"Right culprit in {FAULTS} faults of {len(kinds)} kinds"
    yield Figure(name, f"{right}", f"{sum(their_results)}", f"{right / FAULTS:.1%}", "99%", right >= 0.99 * FAULTS)
    yield Figure("Right culprit and right cause", f"{explained}", "", f"{explained / FAULTS:.1%}")
    misses = Counter(case[1] for case, was_right in zip(cases, their_results, strict=True) if not was_right)
    yield Figure("torchrun's misses", "", ", ".join(f"{kind}: {count}" for kind, count in misses.items()), "")


def healthy(bench):
    """Each pause takes 8 s. The mid-run save gets no hang timeout, which is meant to end exactly such a pause."""
    short_limits = ["--hang-warning=2", "--hang-timeout=4"]
    kinds = ("slow first step", "long evaluation", "long last save", "long save")
    cases = [(kind, flags) for kind in kinds for flags in ([], short_limits[:1], short_limits)][:-1]

    def trial(case):
        return finish(bench, [*OURS, *case[1], "--nproc-per-node=2", FAULTY, case[0], 0, 10])[0]

    killed = sum(map(bool, several_at_once(trial, cases)))
    yield Figure(f"Healthy control jobs killed, of {len(cases)}", f"{killed}", "", "", "none", killed == 0)


RPC = """
import operator, os, time
from torch.distributed import rpc
rank = int(os.environ["RANK"])
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
rpc.rpc_sync(f"worker{1 - rank}", operator.add, (1, 2))
calls = [rpc.rpc_async(f"worker{1 - rank}", time.sleep, (0.2,)) for _ in range(100)]
"""


def rpc_exit(bench):
    script = bench.file("rpc.py", RPC)

    def trial(launcher):
        return finish(bench, [*launcher, "--nproc-per-node=2", script], {"TP_SOCKET_IFNAME": "lo"})[0] == 0

    ours, theirs = sum(several_at_once(trial, [OURS] * 50)), sum(several_at_once(trial, [TORCHRUN] * 10))
    yield Figure("Exit 0 with RPC calls in flight", f"{ours} of 50", f"{theirs} of 10", "", "50 of 50", ours == 50)


STEPS = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
weights = torch.zeros(4, requires_grad=True)
weights.grad = torch.ones(4)
optimizer = torch.optim.SGD([weights], lr=0.1)
for step in range(-50, 500):
    if step == 0:
        began = time.perf_counter()
    due = time.perf_counter() + 0.0095
    while time.perf_counter() < due:
        pass
    dist.all_reduce(weights.grad)
    optimizer.step()
print((time.perf_counter() - began) / 500 * 1000)
"""
STARTS = """
import statistics, subprocess, sys, time
def start():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], check=True)
    return (time.perf_counter() - began) * 1000
print(statistics.median(start() for _ in range(30)))
"""


def probe_cost(bench):
    """The baseline is rankwarden with --no-probe. The step holds the GIL throughout, which is the worst case."""

    def compare(script):
        def once(*flags):
            with bench.launch(*OURS, *flags, bench.file("job.py", script), stdout=subprocess.PIPE) as process:
                return float(process.communicate()[0])

        return map(median, zip(*[(once(), once("--no-probe")) for _ in range(5)], strict=True))

    probed, plain = compare(STEPS)
    cost = probed / plain - 1
    yield Figure(
        "A 10 ms step, against --no-probe",
        f"{probed:.3f} ms",
        f"{plain:.3f} ms",
        f"{cost:+.2%}",
        "under 1%",
        cost < 0.01,
    )
    probed, plain = compare(STARTS)
    name, added = "Python's start-up, against --no-probe", probed - plain
    yield Figure(name, f"{probed:.1f} ms", f"{plain:.1f} ms", f"{added:+.1f} ms", "under 20 ms", added < 20)


BENCHMARKS = [blame, healthy, rpc_exit, probe_cost]
