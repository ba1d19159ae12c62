"""How often the right culprit is named, whether healthy jobs get killed, and what the probe costs."""

import itertools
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
from typing import NamedTuple

from tests.memory_limit import memory_limit

from .common import OURS, TORCHRUN, Figure, end_orphans

FAULTY, CRASHING = (Path(__file__).with_name("jobs") / name for name in ("faulty.py", "crashing.py"))
WITH_THE_STAND_IN = {"PYTHONPATH": str(Path(__file__).parent.parent / "tests")}
BACKENDS = ("gloo", "stand-in")
FAULTS = 400
#: torchrun imports torch for every rank, and waits 30 s for a blocked one, so it gets only every 11th fault.
PEERS_SHARE = slice(None, None, 11)
CAUSES = {
    "raise": "exception",
    "raise, slow exit": "exception",
    "raise, blocked hook": "exception",
    "raise, barrier in finally": "exception",
    "sys.exit in a handler": "exception",
    "os._exit in a handler": "exception",
    "exit code": "exit",
    "SIGKILL": "signal",
    "SIGTERM": "signal",
    "segfault": "signal",
    "device fault": "signal",
    "out of memory": "oom",
    "early exit": "early_exit",
    "exit 0 in a handler": "early_exit",
    "exit before joining": "early_exit",
    "sleep": "hang",
    "native stall": "hang",
    "dead thread": "hang",
    "GIL": "hang",
    "worker killed": "loader",
    "worker asleep": "loader",
}


class Fault(NamedTuple):
    number: int
    size: int
    has_hang_timeout: bool
    backend: str
    shape: str
    kind: str
    rank: int
    step: int

    @property
    def job(self):
        return [f"--nproc-per-node={self.size}", FAULTY, self.backend, self.shape, self.kind, self.rank, self.step]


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


def random_faults(kinds):
    rng = random.Random(0)
    for number in range(FAULTS):
        size, shape = rng.randint(2, 8), rng.choice(["one group", "mesh", "pipeline"])
        backend = BACKENDS[number // len(kinds) % 2]
        # The other hangs are ended by the collective's own timeout, which the stand-in's transfers do not have.
        has_hang_timeout = rng.random() < 0.5 or (backend, shape) == ("stand-in", "pipeline")
        where = rng.randrange(size), rng.randint(5, 40)
        yield Fault(number, size, has_hang_timeout, backend, shape, kinds[number % len(kinds)], *where)


def our_verdict(bench, fault, env):
    """The rank and the cause."""
    flags = [f"--run-dir=run{fault.number}", "--grace=4", *["--hang-timeout=4"] * fault.has_hang_timeout]
    _, stderr = finish(bench, [*OURS, *flags, *fault.job], env)
    result = bench.folder / f"run{fault.number}/result.json"
    culprit = (result.exists() and json.loads(result.read_text())["culprit"]) or {}
    verdict = None if culprit.get("cause") == "unknown" else culprit.get("rank"), culprit.get("cause")
    if verdict != (fault.rank, CAUSES[fault.kind]):
        print(f"rankwarden's verdict on {fault} was {verdict}:\n{stderr[-3000:]}", file=sys.stderr)
    return verdict


def blame(bench):
    with memory_limit(bench.folder.name, 64) as cgroup:
        kinds = [kind for kind in CAUSES if cgroup or kind != "out of memory"]
        faults, env = list(random_faults(kinds)), {"SMALL_CGROUP": str(cgroup), **WITH_THE_STAND_IN}

        def torchrun_is_right(fault):
            _, stderr = finish(bench, [*TORCHRUN, *fault.job], env)
            return re.findall(r"Root Cause.*?rank +: (\d+)", stderr, re.DOTALL) == [str(fault.rank)]

        verdicts = dict(zip(faults, several_at_once(lambda each: our_verdict(bench, each, env), faults), strict=True))
        right = sum(rank == fault.rank for fault, (rank, _) in verdicts.items())
        wrong = sum(rank not in (None, fault.rank) for fault, (rank, _) in verdicts.items())
        explained = sum(verdict == (fault.rank, CAUSES[fault.kind]) for fault, verdict in verdicts.items())
        name = f"Right culprit in {FAULTS} faults of {len(kinds)} kinds"
        yield Figure(name, f"{right}", "", f"{right / FAULTS:.1%}", "99%", right >= 0.99 * FAULTS)
        yield Figure("A wrong rank named", f"{wrong}", "", "", "none", wrong == 0)
        yield Figure("Right culprit and right cause", f"{explained}", "", f"{explained / FAULTS:.1%}")
        shared = faults[PEERS_SHARE]
        theirs = several_at_once(torchrun_is_right, shared)
    ours = sum(verdicts[fault][0] == fault.rank for fault in shared)
    yield Figure(f"Right culprit in {len(shared)} of those", f"{ours}", f"{sum(theirs)}", "")
    misses = Counter(fault.kind for fault, was_right in zip(shared, theirs, strict=True) if not was_right)
    yield Figure("torchrun's misses", "", ", ".join(f"{kind}: {count}" for kind, count in misses.items()), "")


def healthy(bench):
    """Each pause takes 8 s. A save in mid-run gets no hang timeout, which is meant to end exactly such a pause."""
    impatient = ["--hang-warning=2", "--hang-timeout=4"]
    limits = dict.fromkeys(("slow first step", "long evaluation", "graph replay", "long last save"), impatient)
    limits |= dict.fromkeys(("long save", "long native save"), impatient[:1])
    jobs = itertools.product(BACKENDS, ("mesh", "pipeline"), limits)
    cases = [(job, flags) for job in jobs for flags in ([], limits[job[2]])]

    def trial(case):
        status, stderr = finish(
            bench, [*OURS, *case[1], "--nproc-per-node=3", FAULTY, *case[0], 1, 10], WITH_THE_STAND_IN
        )
        if status:
            print(f"{case} was killed:\n{stderr[-3000:]}", file=sys.stderr)
        return status

    killed = sum(map(bool, several_at_once(trial, cases)))
    yield Figure(f"Healthy control jobs killed, of {len(cases)}", f"{killed}", "", "", "none", killed == 0)


def blocked_survivor(bench):
    """The survivor is blocked in native code, where its SIGTERM handler cannot run."""

    def once(launcher):
        argv = [*launcher, "--nproc-per-node=2", "--max-restarts=1", CRASHING]
        with bench.launch(*argv, env=WITH_THE_STAND_IN, stdout=subprocess.PIPE, text=True) as process:
            crash, *steps = map(float, re.findall(r"at ([0-9.]+)", process.communicate()[0]))
        return max(steps) - crash

    ours, theirs = median(once(OURS) for _ in range(5)), once(TORCHRUN)
    name = "On the stand-in, from a crash to the next step"
    yield Figure(name, f"{ours:.2f} s", f"{theirs:.1f} s", f"{theirs / ours:.0f}x", "under 2 s", ours < 2)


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


BENCHMARKS = [blame, healthy, blocked_survivor, rpc_exit, probe_cost]
