"""Runs rankwarden and a baseline, usually torchrun, and reports figures against their targets."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
OURS = [str(BIN / "rankwarden"), "run"]
TORCHRUN = [str(BIN / "torchrun")]


@dataclass
class Figure:
    name: str
    ours: str
    peer: str
    result: str
    target: str = ""
    met: bool = True


class Bench:
    """A scratch folder, which also holds the launchers' state and temporary files."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = os.environ | {
            "XDG_STATE_HOME": f"{folder}/state",
            "XDG_CACHE_HOME": f"{folder}/cache",
            "TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            # Without this, torchrun's restarts can fail outright on keys left in its store.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return str(self.folder / name)

    @contextlib.contextmanager
    def launch(self, *argv, env=(), **options):
        """Starts a job, and ends whatever is left of it when the block exits."""
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL} | options
        with subprocess.Popen(list(map(str, argv)), env=self.env | dict(env), cwd=self.folder, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
                    process.kill()
                process.wait()
                end_orphans()

    def seconds(self, *argv, **options):
        began = time.perf_counter()
        with self.launch(*argv, **options) as process:
            if process.wait():
                raise RuntimeError(f"{argv} exited with {process.returncode}")
            return time.perf_counter() - began


def end_orphans():
    """This process is a subreaper, so whatever a launcher leaves behind becomes its child."""
    while orphans := psutil.Process().children():
        for orphan in orphans:
            orphan.kill()
            orphan.wait()


def wait_for(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)
    return value


def measure(benchmark):
    with tempfile.TemporaryDirectory(prefix="rankwarden-bench-") as folder:
        return list(benchmark(Bench(folder)))
