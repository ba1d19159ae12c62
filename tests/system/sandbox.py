"""A shell inside one of the sandboxes beside this file."""

import fcntl
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, require, wait_for

WRAPPER = ROOT / "slurm" / "rankwarden.sbatch"

SERVER = """
import json, subprocess, sys
for line in sys.stdin:
    done = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(json.dumps([done.returncode, done.stdout + done.stderr]), flush=True)
"""


class Sandbox:
    def __init__(self, lab, name, **settings):
        self._lab = lab
        command = [Path(__file__).with_name(name), sys.executable, "-c", SERVER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._sandbox = subprocess.Popen(command, env=lab.env | settings, cwd=lab.folder, **pipes)

    def attempt(self, command):
        print(command, file=self._sandbox.stdin, flush=True)
        return json.loads(self._sandbox.stdout.readline())

    def __call__(self, command):
        status, output = self.attempt(command)
        assert status == 0, output
        return output.strip()

    def close(self):
        self._sandbox.communicate()


class Systemd(Sandbox):
    def install(self, job_file, *overrides):
        unit = self._lab.rankwarden("systemd-unit", job_file, check=True).stdout
        self._lab.file("job.service", "\n".join([unit, "[Service]", *overrides, ""]))
        self("cp job.service /run/systemd/system && systemctl daemon-reload")

    def show(self, name, unit="job"):
        return self(f"systemctl show --value --property {name} {unit}")

    def close(self):
        print(self.attempt("journalctl --no-pager --lines 60")[1])
        super().close()


class Slurm(Sandbox):
    def submit(self, *words):
        return self(" ".join(["sbatch --parsable --output=slurm.out", *map(str, words)])).split()[-1]

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self(f"scontrol show job {job}"))[1]

    def await_end(self, job):
        active = ("PENDING", "RUNNING", "COMPLETING", "CONFIGURING", "REQUEUED", "SIGNALING", "RESIZING")
        wait_for(lambda: self.field(job, "JobState") not in active, f"job {job} to end")
        return self.field(job, "JobState"), self.field(job, "ExitCode")


def unpacked_slurm(suite):
    """For SANDBOX_SLURM: the Slurm of a newer Debian suite. It is kept in `.environments/`, and not installed."""
    place = ROOT / ".environments" / f"slurm-{suite}"
    place.parent.mkdir(exist_ok=True)
    with open(f"{place}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not place.exists():
            with tempfile.TemporaryDirectory(dir=place.parent) as work:
                _unpack(suite, Path(work)).rename(place)
    return place


def _unpack(suite, work):
    keyring = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
    require(shutil.which("apt-get") and keyring.exists(), "apt-get and debian-archive-keyring")
    (work / "sources.list").write_text(f"deb [signed-by={keyring}] http://deb.debian.org/debian {suite} main\n")
    # With nothing listed as installed, apt fetches every library that Slurm needs.
    (work / "status").touch()
    for folder in ("lists/partial", "archives/partial"):
        (work / folder).mkdir(parents=True)
    places = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "none", "Cache": ""}
    places |= {"State::lists": "lists", "State::status": "status"}
    apt = ["apt-get", "--quiet", "--yes", *(f"-oDir::{key}={work / name}" for key, name in places.items())]
    for words in ("update", "install --download-only --no-install-recommends slurmctld slurmd slurm-client"):
        done = subprocess.run([*apt, *words.split()], capture_output=True, text=True)
        require(done.returncode == 0, f"the Slurm of Debian {suite}:\n{done.stderr}")
    for package in work.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, work / "root"], check=True)
    return work / "root"
