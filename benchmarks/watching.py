"""What it costs to watch a job that is running well."""

import math
import subprocess
import time
from pathlib import Path

import psutil

from rankwarden.core.health.history import MOST_TICKS, History
from rankwarden.core.health.stragglers import StragglerFinder
from rankwarden.core.health.waiting import waits_of
from rankwarden.core.records.collectives import GroupCount
from rankwarden.core.records.probe_messages import Counts
from rankwarden.inside.listener import TICK
from rankwarden.runtime.health.comparing import GAP_FOR_EACH_RANK

from .common import OURS, TORCHRUN, Figure

JOBS = Path(__file__).parent / "jobs"


def share_of_a_core(bench, launcher, count, words, seconds):
    """Of the launcher's own processes, from when every rank has printed a line."""
    with bench.launch(*launcher, f"--nproc-per-node={count}", *words, stdout=subprocess.PIPE) as process:
        if process.stdout.read(count) != b"\n" * count:
            raise RuntimeError(f"{launcher} did not start {count} ranks")
        time.sleep(5)
        root = psutil.Process(process.pid)
        own = [root, *(each for each in root.children() if each.cmdline() == root.cmdline())]
        before = sum(sum(each.cpu_times()[:2]) for each in own)
        time.sleep(seconds)
        return (sum(sum(each.cpu_times()[:2]) for each in own) - before) / seconds


def compare(bench, name, count, words, seconds, most):
    ours, theirs = (share_of_a_core(bench, each, count, words, seconds) for each in (OURS, TORCHRUN))
    ratio = f"{ours / theirs:.1f}x" if theirs else ""
    return Figure(name, f"{ours:.2%}", f"{theirs:.2%}", ratio, f"under {most:.0%} of a core", ours < most)


def watching(bench):
    yield compare(bench, "Watching 8 DDP ranks with 16 loader workers", 8, [JOBS / "paced.py"], 30, 0.01)


def watching_many(bench):
    sleeper = ["--no-python", "sh", "-c", "echo; exec sleep 1000"]
    yield compare(bench, "Watching 1,000 sleeping ranks", 1000, sleeper, 32, 0.05)

    histories, ticks = [History() for _ in range(1000)], range(MOST_TICKS + 1)
    for tick in ticks:
        for rank, history in enumerate(histories):
            group = GroupCount("0", ((0, 1000, 1),), begun := 3 * tick + (rank > 0))
            history.add(tick * TICK, Counts(steps=3 * tick, collectives=begun, groups=(group,)))
    least = math.inf
    for _ in range(3):
        began = time.process_time()
        tracks = [history.track("trainer", rank, ticks, 0) for rank, history in enumerate(histories)]
        StragglerFinder().take(0, tracks, waits_of(tracks, 0))
        least = min(least, time.process_time() - began)
    share = least / (1000 * GAP_FOR_EACH_RANK)
    name = "Comparing 1,000 ranks, on the first node"
    yield Figure(name, f"{least * 1000:.0f} ms", "", f"{share:.2%}", "under 1% of a core", share < 0.01)


BENCHMARKS = [watching, watching_many]
