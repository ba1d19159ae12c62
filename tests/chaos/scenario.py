"""A random job and its faults, generated from a seed."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")
NODE_TIMEOUT = 10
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
)
#: These last while other faults strike, and a job must come through them too.
STRAINS = ("frozen disk", "full disk", "Ctrl-Z", "few descriptors", "failing forks")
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
    starts_on_full_disk: bool
    #: If a second job follows at the same endpoint, the node on which the first is slow to end.
    lingering_node: int | None
    #: The settings with which the first role's ranks keep state. Empty if they keep none.
    state: dict

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        kinds = ["rank", *rng.choices(["sink", "rpc", "pool", "rank"], k=rng.randint(0, 3))]
        manners = rng.choices(["prompt", "slow", "parent", "deaf parent", "stubborn"], [8, 4, 3, 1, 1], k=len(kinds))
        roles = [(f"{kind}{n}", kind, rng.randint(1, 2), manners[n]) for n, kind in enumerate(kinds)]
        store = rng.choices([None, "etcd", "c10d"], [80, 16, 4])[0]
        has_sequel = bool(store) and rng.random() < 0.4
        nodes = rng.choice([2, 3, *[3] * has_sequel]) if store else 1
        menu = [*HARMLESS, *FAILURES * 3, "restart command", *STOPS]
        # After these, a node of the next job may rightly take the lost one's place.
        menu += [] if has_sequel else [*FATAL, *["lose the store"] * 2 * bool(store)]
        names = rng.choices(menu, k=rng.randint(1, 4))
        for strain in rng.sample(STRAINS, k=rng.choice([0, 1, 1, 2])):
            names.insert(rng.choice([0, rng.randint(0, len(names))]), strain)
        return cls(
            seed=seed,
            roles=roles + [("last", "sink", 1, "lingering")] * has_sequel,
            nodes=nodes,
            store=store,
            start=rng.choice(["warm", "cold"]),
            max_restarts=rng.randint(0, 3),
            cgroup=rng.random() < 0.5,
            faults=[(name, rng.choice([0, 0.01, 0.3]) * rng.random(), rng.randrange(1000)) for name in names],
            patient=rng.random() < 0.7 or has_sequel,
            starts_on_full_disk=rng.random() < 0.1 and not {"frozen disk", "full disk"} & set(names),
            lingering_node=rng.randrange(nodes) if has_sequel else None,
            state={"state_interval": rng.choice([1, 1, 3]), "state_copies": rng.randint(1, min(nodes, 2))}
            if rng.random() < 0.5
            else {},
        )

    def job_file(self, folder):
        lines = [
            f'start = "{self.start}"',
            f"max_restarts = {self.max_restarts}",
            f"cgroup = {json.dumps(self.cgroup)}",
        ]
        # With no library to preload, there would be no warm start.
        lines += ['preload = ["decimal"]'] * (self.start == "warm")
        lines += ["grace = 0.7", f"node_timeout = {NODE_TIMEOUT}", 'log_max_size = "256K"']
        lines += [f"{name} = {value}" for name, value in self.state.items()]
        lines += ['state_dir = "kept"'] * (bool(self.state) and self.seed % 3 == 0)
        for name, kind, count, manner in self.roles:
            keeps = ["keeps state"] * (bool(self.state) and name == "rank0")
            command = json.dumps([sys.executable, str(WORKER), str(folder), kind, manner, *keeps])
            lines += [
                f"[roles.{name}]",
                f'kind = "{kind}"',
                f"count = {count}",
                f"command = {command}",
                'ready = { log = "up" }',
                *["grace = 60"] * (manner == "lingering"),
            ]
        return "\n".join(lines)
