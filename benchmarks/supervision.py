"""What supervision itself costs."""

import os
import random
import signal
import subprocess
import time
from statistics import median

import psutil

from .common import OURS, TORCHRUN, Figure, wait_for


def launch(bench):
    words = ["--nproc-per-node=8", "--no-python", "true"]
    runs = [[bench.seconds(*launcher, *words) for launcher in (OURS, TORCHRUN)] for _ in range(8)][1:]
    ours, theirs = map(median, zip(*runs, strict=True))
    ratio = theirs / ours
    yield Figure(
        "Launch 8 ranks of `true`", f"{ours:.3f} s", f"{theirs:.2f} s", f"{ratio:.1f}x faster", "10x", ratio >= 10
    )


def idle(bench):
    def idle_cost(launcher):
        with bench.launch(*launcher, "--nproc-per-node=8", "--no-python", "sleep", "1000") as process:
            root = psutil.Process(process.pid)
            wait_for(lambda: sum(each.name() == "sleep" for each in root.children(recursive=True)) == 8)
            time.sleep(2)
            own = [root, *(each for each in root.children(recursive=True) if each.name() != "sleep")]
            before = context_switches(own)
            time.sleep(10)
            return sum(each.memory_info().rss for each in own) / 2**20, context_switches(own) - before

    (our_memory, our_wakeups), (their_memory, their_wakeups) = idle_cost(OURS), idle_cost(TORCHRUN)
    share = our_memory / their_memory
    name = "Memory of the launcher's own processes (sum of RSS)"
    yield Figure(name, f"{our_memory:.1f} MiB", f"{their_memory:.0f} MiB", f"{share:.0%}", "under 25%", share < 0.25)
    yield Figure("Wake-ups in 10 idle seconds", f"{our_wakeups}", f"{their_wakeups}", "", "none", our_wakeups == 0)


def context_switches(processes):
    threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
    return sum(sum(thread.num_ctx_switches()) for thread in threads)


SIGTERM_TIMER = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.write(1, b"%s %d\\n" % (os.environ["RANK"].encode(), os.getpid()))
signal.sigwait([signal.SIGTERM])
os.write(1, b"%r\\n" % time.monotonic())
"""


def death(bench):
    """Timed from outside: from our SIGKILL to one rank until the other one receives SIGTERM."""
    script, rng = bench.file("witness.py", SIGTERM_TIMER), random.Random(0)

    def delay(launcher):
        with bench.launch(*launcher, "--nproc-per-node=2", script, stdout=subprocess.PIPE) as process:
            pids = dict(map(int, process.stdout.readline().split()) for _ in range(2))
            time.sleep(0.2 + rng.random() / 10)
            killed_at = time.monotonic()
            os.kill(pids[1], signal.SIGKILL)
            return (float(process.stdout.readline()) - killed_at) * 1000

    ours, theirs = (median(delay(launcher) for _ in range(9)) for launcher in (OURS, TORCHRUN))
    name = "A rank's death until its peer is signalled"
    yield Figure(name, f"{ours:.1f} ms", f"{theirs:.0f} ms", f"{theirs / ours:.0f}x faster", "under 10 ms", ours < 10)


FLOOD = """
import sys
block = (b"x" * 99 + b"\\n") * 1000
for _ in range(int(sys.argv[1])):
    sys.stdout.buffer.write(block)
"""


def relay(bench):
    """Two ranks' 100-byte lines, labelled, to log files and to a pipe. Timed from the first byte to the last."""
    script = bench.file("flood.py", FLOOD)

    def rate(launcher, flags, blocks):
        with bench.launch(*launcher, *flags, "--nproc-per-node=2", script, blocks, stdout=subprocess.PIPE) as process:
            lines, times = 0, []
            while chunk := os.read(process.stdout.fileno(), 2**20):
                lines += chunk.count(b"\n")
                times.append(time.perf_counter())
            if process.wait() or lines < 2000 * blocks:
                raise RuntimeError(f"{launcher} relayed only {lines} lines")
            return 0.2 * blocks / (times[-1] - times[0])

    ours = median(rate(OURS, ["--label"], 3000) for _ in range(3))
    theirs = rate(TORCHRUN, ["--tee=3"], 300)
    name = "Output relayed (torchrun: `--tee 3`)"
    yield Figure(name, f"{ours:.0f} MB/s", f"{theirs:.0f} MB/s", f"{ours / theirs:.1f}x", "100 MB/s", ours >= 100)


def scale(bench):
    """Start N ranks, see them all running at once, and stop them, with a soft limit of 1,024 open files."""

    def cycle(launcher, count):
        began = time.perf_counter()
        rank = ["--no-python", "sh", "-c", "echo; exec sleep 1000"]
        limited = ["prlimit", "--nofile=1024:", *launcher, f"--nproc-per-node={count}", *rank]
        with bench.launch(*limited, stdout=subprocess.PIPE) as process:
            if process.stdout.read(count) != b"\n" * count:
                raise RuntimeError(f"{launcher} did not start {count} ranks")
            process.terminate()
            process.wait()
            return time.perf_counter() - began

    base, ours = median(cycle(OURS, 1) for _ in range(3)), {}
    for count, target in ((100, 0), (1000, 2)):
        runs = [[cycle(launcher, count) for launcher in (OURS, TORCHRUN)] for _ in range(3)]
        ours[count], theirs = map(median, zip(*runs, strict=True))
        name, ratio = f"Start and stop {count:,} ranks", theirs / ours[count]
        times = f"{ours[count]:.2f} s", f"{theirs:.2f} s"
        yield Figure(name, *times, f"{ratio:.1f}x", f"{target}x" if target else "", ratio >= target)
    small, large = ((seconds - base) / (count - 1) * 1000 for count, seconds in ours.items())
    growth = large / small
    name = "Cost of one more rank, at 100 and at 1,000"
    yield Figure(name, f"{small:.1f} ms, {large:.1f} ms", "", f"{growth:.2f}x", "linear: under 1.5x", growth < 1.5)


BENCHMARKS = [launch, idle, death, relay, scale]
