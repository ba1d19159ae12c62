"""A shell inside one of the sandboxes beside this file."""

import json
import subprocess
import sys
from pathlib import Path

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
