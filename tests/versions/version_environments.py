"""One environment for each pair of Python and torch that is tested, built once and kept in `.environments/`.

PyPI's torch for x86-64 Linux is a CUDA build, which also runs without a GPU.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# Checkouts can share one folder, since each environment takes several GB.
FOLDER = Path(os.environ.get("ENVIRONMENTS") or CHECKOUT / ".environments").resolve()
FOR_TESTS = [
    "accelerate",
    "datasets>=3",
    "grpcio",
    "hypothesis",
    "lightning",
    "numpy",
    "py-spy",
    "pyte",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "setuptools",
    "tqdm",
]
# Compiling every file of torch takes minutes, and leaving it all to the first test would make that one time out.
IMPORTS = "import torch._dynamo, torch.distributed.checkpoint"
# Python, then the packages whose release matters.
VERSIONS = {
    "torch-2.4": ("3.10", ["torch==2.4.1", "transformers<5"]),
    "torch-2.8": ("3.12", ["torch==2.8.0", "transformers"]),
    "torch-2.14": ("3.13", ["torch==2.14.1", "transformers"]),
}


@contextlib.contextmanager
def environment(name):
    """The environment's `bin` folder, with this checkout installed. Another checkout waits until the block ends."""
    place = FOLDER / name
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        python, packages = VERSIONS[name]
        if not shutil.which("micromamba") and not place.exists():
            raise SystemExit(f"Python {python} comes from conda-forge, which needs micromamba on PATH")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", place, "--channel", "conda-forge"]
        install = [place / "bin" / "uv", "pip", "install", "--quiet", "--python", place / "bin" / "python"]
        if not _is_stamped(place / ".python", python):
            print(f"Building {place}", flush=True)
            shutil.rmtree(place, ignore_errors=True)
            _run_and_stamp(place / ".python", python, [*create, f"python={python}", "uv"])
        wanted = [*packages, *FOR_TESTS]
        _run_and_stamp(place / ".packages", "\n".join(wanted), [*install, *wanted])
        project = f"{CHECKOUT}\n{(CHECKOUT / 'pyproject.toml').read_text()}"
        compile_imports = ["env", "-u", "PYTHONDONTWRITEBYTECODE", place / "bin" / "python", "-c", IMPORTS]
        _run_and_stamp(place / ".compiled", "\n".join(wanted), compile_imports)
        _run_and_stamp(place / ".project", project, [*install, "--editable", CHECKOUT])
        yield place / "bin"


def _is_stamped(stamp, contents):
    return stamp.exists() and stamp.read_text() == contents


def _run_and_stamp(stamp, contents, command):
    """Runs `command`, unless `stamp` shows that it has already been run for `contents`."""
    if _is_stamped(stamp, contents):
        return
    if subprocess.run(command).returncode:
        raise SystemExit(f"cannot build {stamp.parent}")
    stamp.write_text(contents)
