"""Long runs: steps completed despite failures, and what a job and a look at it cost after a thousand restarts."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import psutil

from .common import OURS, TORCHRUN, Figure, wait_for
from .starts import JOBS

SECONDS, KILL_EVERY, RANKS = 300, 15, 4


def last_step(bench, launcher, job, ranks, seconds, disturbed):
    """The step that the job has printed last, that long after its launch."""
    rng, began, log = random.Random(0), time.monotonic(), bench.folder / "steps"
    for stale in [*bench.folder.glob("pid*"), *bench.folder.glob("checkpoint*")]:
        stale.unlink()
    command = [*launcher, f"--nproc-per-node={ranks}", "--max-restarts=100", *job]
    with (
        open(log, "wb") as output,
        bench.launch(*command, stdout=output, env={"LAUNCHED_AT": str(time.time())}) as process,
    ):
        for moment in range(KILL_EVERY, seconds, KILL_EVERY) if disturbed else ():
            time.sleep(max(0, began + moment - time.monotonic()))
            with contextlib.suppress(OSError, ValueError):
                pid = int((bench.folder / f"pid{rng.randrange(ranks)}").read_text())
                if pid in [each.pid for each in psutil.Process(process.pid).children(recursive=True)]:
                    os.kill(pid, signal.SIGKILL)
        time.sleep(began + seconds - time.monotonic())
        return int(log.read_text().split()[-1])


def goodput(bench):
    def saved_steps(launcher, disturbed):
        """A step that is repeated after a restart counts once."""
        return last_step(bench, launcher, [JOBS / "resuming.py"], RANKS, SECONDS, disturbed)

    ours, theirs, undisturbed = saved_steps(OURS, True), saved_steps(TORCHRUN, True), saved_steps(OURS, False)
    name = f"Steps in {SECONDS} s with a rank killed every {KILL_EVERY} s; undisturbed, {undisturbed}"
    shares = (f"{steps} ({steps / undisturbed:.0%})" for steps in (ours, theirs))
    yield Figure(name, *shares, f"{ours / theirs:.2f}x", "90%", ours >= 0.9 * undisturbed)


FAILING = """
import os, sys, time
print("a line of output\\n" * 100)
if int(os.environ["RANKWARDEN_ATTEMPT"]) in (100, 1000):
    open("resting-" + os.environ["RANKWARDEN_ATTEMPT"], "w").close()
    while not os.path.exists("go-" + os.environ["RANKWARDEN_ATTEMPT"]):
        time.sleep(0.01)
if os.environ["RANK"] == "1":
    raise ValueError("again")
time.sleep(1000)
"""


LOOKS = {
    "ls": ["ls"],
    "status": ["status", "run"],
    "status of a copy of the folder": ["status", "copy"],
    "logs --tail 20": ["logs", "--tail=20", "run"],
}
#: How much each figure may grow and still be flat. A command's CPU time may grow by 15%.
SLACK = {"MiB of memory": 1.02, "descriptors": 1, "MiB of logs": 1.02, "MiB of journal": None}


def cost_of(bench, words):
    """The least CPU time of 5 runs, in ms."""

    def once():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([OURS[0], *words], env=bench.env, cwd=bench.folder, stdout=subprocess.DEVNULL, check=True)
        return 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))

    return min(once() for _ in range(5))


def many_restarts(bench):
    def sample(attempt):
        wait_for((bench.folder / f"resting-{attempt}").exists, 1000)
        time.sleep(1)
        with open(journal) as lines:
            supervisor = psutil.Process(json.loads(next(lines))["supervisor_pid"])
        logs = sum(path.stat().st_size for path in (bench.folder / "run/logs").rglob("*"))
        sizes = supervisor.memory_info().rss / 2**20, supervisor.num_fds(), logs / 2**20, journal.stat().st_size / 2**20
        # It has no supervisor to ask, like a job that has ended or runs on another host.
        shutil.copytree(journal.parent, bench.folder / "copy", ignore=shutil.ignore_patterns("logs", ".*"))
        costs = {f"ms of CPU for {name}": cost_of(bench, words) for name, words in LOOKS.items()}
        shutil.rmtree(bench.folder / "copy")
        (bench.folder / f"go-{attempt}").touch()
        return dict(zip(SLACK, sizes, strict=True)) | costs

    journal = bench.folder / "run/events.jsonl"
    flags = [
        "--run-dir=run",
        "--nproc-per-node=2",
        "--max-restarts=1000",
        "--max-backoff=0",
        "--start=warm",
        "--preload=decimal",
        "--on-event=true",
    ]
    with bench.launch(*OURS, *flags, bench.file("failing.py", FAILING)):
        early, late = sample(100), sample(1000)
    for name, after in late.items():
        before, slack = early[name], SLACK.get(name, 1.15)
        flat, target = slack is None or after <= before * slack, "flat" * bool(slack)
        figures = f"{after:.3g}", f"{before:.3g}", f"{after / before:.2f}x"
        yield Figure(f"After 1,000 restarts (and 100): {name}", *figures, target, flat)


BENCHMARKS = [goodput, many_restarts]
