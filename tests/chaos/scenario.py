"""A random job and its faults, generated from a seed."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")
#: What a job must come through untouched.
HARMLESS = (
    "freeze a worker",
    "freeze the guardian",
    "freeze the supervisor",
    "kill the template",
    "SIGUSR1",
    "SIGUSR2",
    "SIGWINCH",
    "fork storm",
    "output flood",
    "full disk",
)
FAILURES = ("kill a worker", "kill a worker", "raise in a worker")
STOPS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGTERM to all", "stop command")
FATAL = ("kill the guardian", "kill the supervisor")


@dataclass
class Scenario:
    seed: int
    roles: list
    nodes: int
    store: str | None
    start: str
    max_restarts: int
    cgroup: bool
    #: Each is what to do, the pause before it, and a number that picks its target.
    faults: list
    #: Whether the first fault waits until the job is up, or comes at any moment.
    patient: bool

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        kinds = ["rank", *rng.choices(["sink", "rpc", "pool", "rank"], k=rng.randint(0, 3))]
        manners = rng.choices(["prompt", "slow", "parent", "deaf parent", "stubborn"], [8, 4, 3, 1, 1], k=len(kinds))
        roles = [(f"{kind}{n}", kind, rng.randint(1, 2), manners[n]) for n, kind in enumerate(kinds)]
        store = rng.choices([None, "etcd", "c10d"], [80, 16, 4])[0]
        menu = [*HARMLESS, *FAILURES * 3, "restart command", *STOPS, *FATAL, *["lose the store"] * 2 * bool(store)]
        faults = [
            (rng.choice(menu), rng.choice([0, 0.01, 0.3]) * rng.random(), rng.randrange(1000))
            for _ in range(rng.randint(1, 4))
        ]
        nodes = rng.randint(2, 3) if store else 1
        return cls(
            seed,
            roles,
            nodes,
            store,
            rng.choice(["warm", "cold"]),
            rng.randint(0, 3),
            rng.random() < 0.5,
            faults,
            rng.random() < 0.7,
        )

    def job_file(self, folder):
        lines = [
            f'start = "{self.start}"',
            f"max_restarts = {self.max_restarts}",
            f"cgroup = {json.dumps(self.cgroup)}",
        ]
        # With no library to preload, there would be no warm start.
        lines += ['preload = ["decimal"]'] * (self.start == "warm")
        lines += ["grace = 0.7", "node_timeout = 10", 'log_max_size = "256K"']
        for name, kind, count, manner in self.roles:
            command = json.dumps([sys.executable, str(WORKER), str(folder), kind, manner])
            lines += [
                f"[roles.{name}]",
                f'kind = "{kind}"',
                f"count = {count}",
                f"command = {command}",
                'ready = { log = "up" }',
            ]
        return "\n".join(lines)
