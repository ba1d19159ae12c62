"""Running the job files of `configs/` in their frameworks' environments."""

import json
import os
import re
import signal

from environments import programs_of
from harness import ROOT, wait_for

#: Some frameworks listen on every address, and some call home. In here there is only loopback.
OFFLINE = [
    "unshare",
    *["--map-root-user"] * (os.geteuid() != 0),
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
ENDLESS = {"EXAMPLE_STEPS": "1000000", "EXAMPLE_STEP_TIME": "0.02"}


def variables(lab, environment):
    python = f"{programs_of(environment)}:" if environment else ""
    return {"PATH": python + lab.env["PATH"], "HOME": str(lab.folder), "OMP_NUM_THREADS": "1"}


def start(lab, environment, config, *flags, env=(), change=None):
    """`change` edits the job file's text first."""
    path = ROOT / "configs" / f"{config}.toml"
    if change:
        path = lab.file("changed.toml", change(path.read_text().replace('"../examples', f'"{ROOT}/examples')))
    return lab.start(*flags, path, command="up", prefix=OFFLINE, env=variables(lab, environment) | dict(env))


def steps(job, attempt=0):
    """Step and loss, as the job has printed them so far."""
    logs = job.run_dir.glob(f"logs/*/attempt_{attempt}/*/stdout.log")
    found = (each for log in logs for each in re.findall(r"step ([0-9]+) loss ([0-9.]+)\n", log.read_text()))
    return [(int(step), float(loss)) for step, loss in found]


def await_steps(job, count, attempt=0):
    wait_for(lambda: len(steps(job, attempt)) >= count or job.process.poll() is not None, "training steps", 200)
    assert job.process.poll() is None


def kill(lab, job, role, rank):
    """Returns the pid. Under mpirun the ranks are children of the role's one process."""
    processes = [
        each
        for each in json.loads(lab.rankwarden("status", "--json", job.run_dir).stdout)["processes"]
        if each["role"] == role
    ]
    inside = [child for each in processes for child in each["children"] if "rank" in child]
    (pid,) = (each["pid"] for each in inside or processes if each["rank"] == rank)
    os.kill(pid, signal.SIGKILL)
    return pid
