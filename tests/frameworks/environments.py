"""One environment for each framework, built once and kept in `.environments/`.

Run this file to build them all. rankwarden is installed in none: it supervises them from outside.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".environments"
TORCH = "torch==2.13.0"
FROM_PYPI = {
    "tensorflow": ["tensorflow-cpu==2.22.0"],
    "lightning": [TORCH, "lightning==2.6.6", "aim==3.29.1", "setuptools<81"],
    "transformers": [TORCH, "transformers", "accelerate"],
    "paddle": ["paddlepaddle==3.3.1", "setuptools"],
    # Later wheels are built without the parameter server.
    "paddle-ps": ["paddlepaddle==3.0.0", "protobuf<7", "setuptools"],
    "jax": ["jax==0.10.2"],
}
FROM_CONDA_FORGE = {"horovod": ["horovod=0.28.1=cpu*", "pytorch=2.1.*=cpu*", "numpy<2"]}


def programs_of(name):
    """The environment's `bin` folder. Raises if it cannot be built."""
    place, wanted = FOLDER / name, (FROM_PYPI | FROM_CONDA_FORGE)[name]
    stamp, contents = place / ".built", "\n".join([sys.version, *wanted])
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != contents:
            shutil.rmtree(place, ignore_errors=True)
            for command in _commands(name, place, wanted):
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"cannot build the {name} environment:\n{done.stdout}{done.stderr}")
            stamp.write_text(contents)
    return place / "bin"


def _commands(name, place, wanted):
    if name in FROM_PYPI:
        pip = [sys.executable, "-m", "pip", "--python", place / "bin" / "python", "install", "--quiet", "--no-compile"]
        return [[sys.executable, "-m", "venv", "--without-pip", place], [*pip, *wanted]]
    if not shutil.which("micromamba"):
        raise RuntimeError(f"{name} comes from conda-forge, which needs micromamba on PATH")
    return [["micromamba", "create", "--yes", "--quiet", "--prefix", place, "--channel", "conda-forge", *wanted]]


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for folder in pool.map(programs_of, FROM_PYPI | FROM_CONDA_FORGE):
            print(folder.parent)
