"""Starts real jobs from tests, watches them, and checks that they leave no process behind."""

import contextlib
import fcntl
import json
import os
import pty
import pwd
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import psutil
import pyte
import pytest

ROOT = Path(__file__).resolve().parent.parent
RANKWARDEN = str(Path(sys.executable).with_name("rankwarden"))
TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
PATIENCE = 90

PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path

RANK = int(os.environ.get("RANK", os.environ.get("RANKWARDEN_INDEX", 0)))
ATTEMPT = int(os.environ.get("RANKWARDEN_ATTEMPT", 0))
HERE = Path(__file__).resolve().parent

def mark(name, text=""):
    draft = HERE / f".{name}.{os.getpid()}"
    draft.write_text(str(text))
    draft.replace(HERE / name)

def note(line):
    with open(HERE / "notes", "a") as notes:
        notes.write(f"{line}\\n")

def await_mark(*names):
    while not all((HERE / name).exists() for name in names):
        time.sleep(0.01)

def on_term(handler):
    signal.signal(signal.SIGTERM, lambda *_: (handler(), os._exit(0)))

def idle():
    while True:
        time.sleep(0.05)

"""


# A real gloo job in a few lines. `step` does one optimizer step with one collective.
TORCH = """
    import torch, torch.distributed as dist
    from datetime import timedelta

    def join(timeout=300):
        dist.init_process_group("gloo", timeout=timedelta(seconds=300))
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))

    def step(group=None):
        dist.all_reduce(torch.ones(4), group=group)
        time.sleep(0.01)

    barrier, new_group = dist.barrier, dist.new_group

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            on_item(index)
            return index

    def on_item(index):
        pass
"""

# The same job as it behaves on NCCL.
ON_THE_STAND_IN = """
    import nccl_stand_in as nccl

    def join(timeout=300):
        nccl.init(timeout)

    def step(group=None):
        loss = nccl.all_reduce(torch.ones(4), group)
        loss.item()
        time.sleep(0.01)

    def barrier():
        done = nccl.barrier()
        done.item()

    new_group = nccl.new_group
"""


def wait_for(condition, what="a condition", timeout=PATIENCE, pause=0.01):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return value


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def sample_of(cases, step):
    """One case in `step` runs with its own suite, and the rest under `make test-sweeps`."""
    return [pytest.param(case, marks=[pytest.mark.sweep] * bool(index % step)) for index, case in enumerate(cases)]


def require_root():
    require(os.geteuid() == 0, "root")


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants():
    """The test's process is a subreaper, so whatever a job leaves shows up here."""
    return [process for process in psutil.Process().children(recursive=True) if alive(process.pid)]


def as_ordinary_user():
    """A command prefix that runs as `nobody`, still able to read all files, since Python may be in root's home."""
    if os.geteuid() != 0:
        return []
    nobody = pwd.getpwnam("nobody")
    identity = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    return ["setpriv", *identity, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


class Job:
    def __init__(self, process, run_dir, stdout=None, stderr=None):
        self.process = process
        self.pid = process.pid
        self.run_dir = run_dir
        self._stdout, self._stderr = stdout, stderr

    def wait(self):
        self.process.wait(PATIENCE * 2)
        return self

    def signal(self, signum):
        self.process.send_signal(signum)
        return self

    @property
    def status(self):
        return self.process.returncode

    @property
    def stdout_bytes(self):
        return self._stdout.read_bytes()

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_bytes().decode(errors="replace")

    @property
    def result(self):
        return json.loads((self.run_dir / "result.json").read_text())

    @property
    def culprit(self):
        return self.result["culprit"]

    def events(self, *names):
        entries = []
        with contextlib.suppress(FileNotFoundError):
            lines = (self.run_dir / "events.jsonl").read_text().splitlines(keepends=True)
            entries = [json.loads(line) for line in lines if line.endswith("\n")]
        return [entry for entry in entries if not names or entry["event"] in names]

    @property
    def starts(self):
        """How each process was started: `warm` or `cold`."""
        return [entry["start"] for entry in self.events("process_started")]

    def await_event(self, name, count=1):
        return wait_for(lambda: self.events(name)[count - 1 :], f"event {name}")[0]

    @property
    def supervisor_pid(self):
        return self.await_event("job_started")["supervisor_pid"]

    def log(self, rank, stream="stdout", role="default", attempt=0):
        return self.run_dir / "logs" / role / f"attempt_{attempt}" / str(rank) / f"{stream}.log"

    def signal_every_process(self, signum):
        """As Slurm's linuxproc and systemd's control-group mode do. The guardian is signalled last."""
        for process in [*reversed(psutil.Process(self.pid).children(recursive=True)), psutil.Process(self.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)


class Terminal:
    """A real pseudo-terminal, and an emulator that shows what a person would see on it."""

    def __init__(self, columns=100, lines=30):
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen = pyte.Screen(columns, lines)
        self._emulator = pyte.ByteStream(self.screen)

    def rows(self):
        while select.select([self.master], [], [], 0)[0]:
            self._emulator.feed(os.read(self.master, 65536))
        return [row.rstrip() for row in self.screen.display if row.strip()]

    def await_text(self, text, count=1):
        try:
            wait_for(lambda: "\n".join(self.rows()).count(text) >= count, repr(text))
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *self.rows()])) from None

    def type(self, keys):
        os.write(self.master, keys.encode())

    def close(self):
        for descriptor in (self.master, self.slave):
            if descriptor is not None:
                os.close(descriptor)
        self.master = self.slave = None


class Lab:
    """One test's folder, scripts and jobs."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        #: What `torch_script` runs on: `gloo`, or NCCL's `stand-in`.
        self.backend = "gloo"
        #: Makes a `torch_script` warm from its first launch, which saves an import of torch for each rank.
        self.imports_torch_first = False
        self._terminals = []
        unwanted = ("PET_", "TORCHELASTIC_", "SLURM_", "RANKWARDEN_", "PYTEST_", "OMP_", "CUDA_", "PYTHONUNBUFFERED")
        unwanted += ("KUBERNETES_",)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        self.env |= {
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TERM": "xterm",
            "GLOO_SOCKET_IFNAME": "lo",
            "TP_SOCKET_IFNAME": "lo",
        }

    def __truediv__(self, name):
        return self.folder / name

    def file(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return str(path)

    def script(self, body, name="job.py"):
        return self.file(name, PRELUDE + textwrap.dedent(body))

    def torch_script(self, body):
        parts = [TORCH, ON_THE_STAND_IN * (self.backend == "stand-in"), body]
        shutil.copy(ROOT / "tests/nccl_stand_in.py", self.folder)
        first = "import torch, torch.distributed\n" * self.imports_torch_first
        return self.file("job.py", first + PRELUDE + "".join(map(textwrap.dedent, parts)))

    def job_file(self, *roles, **settings):
        def toml(value):
            if isinstance(value, dict):
                return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
            return json.dumps(value)

        lines = [f"{key} = {toml(value)}" for key, value in settings.items()]
        for name, code, keys in roles:
            self.script(code, f"{name}.py")
            lines += [
                f"[roles.{name}]",
                *(f"{key} = {toml(value)}" for key, value in ({"command": f"python {name}.py"} | keys).items()),
            ]
        return self.file("job.toml", "\n".join(lines))

    def up(self, *roles, flags=(), options=(), **settings):
        return self.start(*flags, self.job_file(*roles, **settings), command="up", **dict(options))

    def rankwarden(self, *words, **options):
        return self.call(RANKWARDEN, *words, **options)

    def await_marks(self, *names):
        wait_for(lambda: all((self / name).exists() for name in names), f"marks {names}")
        return [(self / name).read_text() for name in names]

    @property
    def notes(self):
        return (self / "notes").read_text().splitlines() if (self / "notes").exists() else []

    def terminal(self, **size):
        self._terminals.append(Terminal(**size))
        return self._terminals[-1]

    def start(self, *words, command="run", run_dir=True, prefix=(), env=(), terminal=None, **popen):
        number = len(self.jobs)
        run_dir = self / f"run{number}" if run_dir is True else run_dir
        argv = [*prefix, RANKWARDEN, command, *(["--run-dir", run_dir] if run_dir else []), *words]
        stdout, stderr = self / f"stdout{number}", self / f"stderr{number}"
        with open(stdout, "wb") as out, open(stderr, "wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": self.folder}
            if terminal:
                options |= dict.fromkeys(("stdin", "stdout", "stderr"), terminal.slave)
                options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            process = subprocess.Popen(
                list(map(str, argv)), env=self.env | dict(env), start_new_session=True, **options | popen
            )
        self.jobs.append(Job(process, run_dir, stdout, stderr))
        return self.jobs[-1]

    def run(self, *words, **options):
        return self.start(*words, **options).wait()

    def call(self, *argv, env=(), **options):
        """Run any command to its end."""
        defaults = {"capture_output": True, "text": True, "timeout": PATIENCE * 2, "cwd": self.folder}
        return subprocess.run(list(map(str, argv)), env=self.env | dict(env), **defaults | options)

    def close(self):
        """End whatever is left, and return a description of it."""
        left = []
        for job in self.jobs:
            with contextlib.suppress(OSError):
                print(f"--- {job.process.args}\n{job.stdout[-3000:]}\n{job.stderr[-6000:]}")
        while processes := descendants():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    left.append(f"{process.pid}: {process.cmdline()}")
                    process.send_signal(signal.SIGKILL)
            wait_for(lambda: not any(alive(process.pid) for process in processes), "leftovers to die")
        for job in self.jobs:
            job.process.poll()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        for terminal in self._terminals:
            terminal.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        return left


def role(name, code, **keys):
    """A role's table whose command is `python NAME.py`. `Lab.job_file` writes the script."""
    return name, code, keys


def orderly(name, first="", **keys):
    """A role that notes its start and its stop. It is ready once its SIGTERM handler is installed."""
    code = f"""
        on_term(lambda: note("stop {name}"))
        note("start {name}")
        print("listening")
        {first}
        idle()
    """
    return role(name, code, **{"ready": {"log": "listening"}} | keys)
