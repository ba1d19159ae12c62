"""What `rankwarden logs` costs on large run folders, which are written here without running a job."""

import json
import shutil
import sys
import time

from rankwarden.runs.time_index import ENTRY, SECOND, index_of

from .common import BIN, Figure

WRITE = (b"x" * 99 + b"\n") * 10
WRITES_IN_A_FILE = 64 * 2**20 // len(WRITE)
# A child's peak starts from its parent's memory, so the parent has to be small.
PEAK_MEMORY = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
with open("memory", "w") as file:
    print(usage.ru_maxrss, file=file)
sys.exit(bool(status))
"""


def make_folder(path, ranks, attempts, writes):
    """Each rank makes that many writes in each attempt, ten a second. The last is made now."""
    step, now = SECOND // 10, time.time_ns() // 1000
    roles = [{"name": "default", "kind": "rank", "count": ranks, "command": []}]
    job = {"id": "job-1", "name": "job", "host": "", "run_dir": "", "supervisor_pid": 1, "max_restarts": 0}
    records = [{"event": "job_started", "time": 0, "roles": roles, **job}]
    for attempt in range(attempts):
        began = now - (attempts - attempt) * writes * step
        common = {"time": began / SECOND, "attempt": attempt}
        records.append({"event": "attempt_started", "ports": {}, **common})
        for rank in range(ranks):
            process = {"role": "default", "rank": rank, "index": rank, "pid": 1, "kind": "rank", "start": "cold"}
            records.append({"event": "process_started", **process, **common})
            (folder := path / f"logs/default/attempt_{attempt}/{rank}").mkdir(parents=True)
            for age, first in enumerate(reversed(range(0, writes, WRITES_IN_A_FILE))):
                log, count = folder / f"stdout.log.{age}".removesuffix(".0"), min(WRITES_IN_A_FILE, writes - first)
                log.write_bytes(WRITE * count)
                entries = (ENTRY.pack((n + 1) * len(WRITE), began + (first + n) * step + rank) for n in range(count))
                with open(index_of(str(log)), "wb") as index:
                    index.writelines(entries)
    (path / "events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def logs(bench):
    folder = bench.folder / "run"

    def cost(*words, runs=3):
        """The least seconds, and the peak memory in MiB."""
        memory = bench.folder / "memory"
        command = ["prlimit", "--nofile=1024", BIN / "rankwarden", "logs", folder, *words]
        seconds = min(bench.seconds(sys.executable, "-Sc", PEAK_MEMORY, *command) for _ in range(runs))
        return seconds, int(memory.read_text()) / 1024

    def remake(**size):
        shutil.rmtree(folder, ignore_errors=True)
        make_folder(folder, **size)

    def figure(name, found, peer, peer_name, most=None):
        ratio, target = found[0] / peer, f"under {most}x" if most else ""
        ours = f"{found[0]:.2f} s, {found[1]:.0f} MiB"
        return Figure(name, ours, f"{peer:.2f} s ({peer_name})", f"{ratio:.1f}x", target, not most or ratio < most)

    remake(ranks=8, attempts=1, writes=2)
    small, _ = cost("--tail=100")
    for ranks, most in ((8, 1.5), (1000, None)):
        remake(ranks=ranks, attempts=1, writes=10**9 // len(WRITE) // ranks)
        name = f"1 GB from {ranks:,} ranks: `logs"
        for option in ("--tail=100", "--since=30s") if most else ("--tail=100",):
            yield figure(f"{name} --merged {option}`", cost("--merged", option), small, "16 kB of logs", most)
        cat = bench.seconds("cat", *folder.glob("logs/*/*/*/stdout.log*"))
        yield figure(f"{name}`", cost(runs=1), cat, "cat")
        yield figure(f"{name} --merged --timestamps`", cost("--merged", "--timestamps", runs=1), cat, "cat")
    remake(ranks=8, attempts=100, writes=20)
    young, _ = cost("--tail=100")
    remake(ranks=8, attempts=1000, writes=20)
    yield figure("`logs --tail=100` after 1,000 attempts", cost("--tail=100"), young, "after 100", 1.3)


BENCHMARKS = [logs]
