"""Health and stragglers on nodes whose clocks differ."""

import json
import signal
import sys

from lock_step import LOCK_STEP, samples_of

from harness import require_root, wait_for

#: Runs a command with the monotonic clock half a tick out of step.
OTHER_CLOCK = """
import ctypes, os, sys
assert ctypes.CDLL(None).unshare(0x80) == 0
with open("/proc/self/timens_offsets", "w") as offsets:
    offsets.write("monotonic 1000 125000000")
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_a_straggler_that_is_alone_on_its_node_is_found(lab, nodes):
    """Its node's own ticks come later, so without a common clock it would seem to be ahead."""
    require_root()
    script = lab.script(f"""{LOCK_STEP}
        while True:
            step(0.12 if RANK == 1 else 0.01)
    """)
    jobs = [nodes.start(0, script, nnodes=2)]
    jobs.append(nodes.start(1, script, nnodes=2, prefix=[sys.executable, "-c", OTHER_CLOCK]))
    for job in jobs:
        found = job.await_event("straggler")
        assert (found["rank"], found["node"]) == (1, 1)
    wait_for(lambda: samples_of(jobs[0], 0)[-1].time >= found["time"], pause=0.1)
    fast, slow = json.loads(lab.rankwarden("status", "--json", jobs[1].run_dir).stdout)["processes"]
    assert (fast["straggler"], slow["straggler"]) == (False, True)
    assert fast["health"]["waited"] > 0.5 > slow["health"]["waited"]
    jobs[0].signal(signal.SIGTERM)
    assert [job.wait().events("internal_error") for job in jobs] == [[], []]
    report = json.loads(lab.rankwarden("report", "--json", jobs[0].run_dir).stdout)
    assert [(each["rank"], each["node"]) for each in report["health"]] == [(0, 0), (1, 1)]
    assert [each["rank"] for each in report["stragglers"]] == [1]
