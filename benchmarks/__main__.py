"""`make bench`: measures rankwarden and torchrun in the same run. Exits 1 if a target is missed."""

import sys

from rankwarden.system import linux

from . import diagnosis, endurance, kept_state, logs, nodes, starts, supervision, watching
from .common import measure

BENCHMARKS = {
    benchmark.__name__: benchmark
    for module in (supervision, watching, starts, diagnosis, kept_state, nodes, logs, endurance)
    for benchmark in module.BENCHMARKS
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"no such benchmark: {', '.join(sorted(unknown))}. Choose from: {', '.join(BENCHMARKS)}")
linux.become_subreaper()
print("| Figure | rankwarden | Peer | Result | Target |\n|---|---|---|---|---|")
missed = False
for name in sys.argv[1:] or BENCHMARKS:
    for figure in measure(BENCHMARKS[name]):
        missed |= not figure.met
        target = figure.target + ("" if figure.met else " MISSED")
        print(f"| {figure.name} | {figure.ours} | {figure.peer} | {figure.result} | {target} |", flush=True)
sys.exit(int(missed))
