"""Sets up what the GPU tests need, and runs them. Its arguments go to pytest.

It runs on the standard library alone. If this Python has a CUDA build of torch, the tests use that one.
"""

import ctypes
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PLACE = CHECKOUT / ".environments" / "gpu"
FOR_TESTS = ["hypothesis", "numpy", "pyte", "pytest", "pytest-timeout"]
# By the CUDA version that the driver has to support, a torch from PyPI that is built for it.
TORCH_FOR_CUDA = {13000: "torch==2.14.1", 12000: "torch==2.8.0"}
USES_CUDA = "import torch; torch.ones(1, device='cuda').add(1).item()"
HAS_THE_REST = f"""
import {", ".join(name.replace("-", "_") for name in FOR_TESTS)}, rankwarden, pathlib
assert pathlib.Path(rankwarden.__file__).resolve().is_relative_to({str(CHECKOUT)!r})
"""


def cuda_version_of_driver():
    """Exits if there is no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise SystemExit("These tests need an NVIDIA GPU, and this machine has no NVIDIA driver.") from None
    count, version = ctypes.c_int(), ctypes.c_int()
    if (error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise SystemExit(f"These tests need an NVIDIA GPU, and the driver shows none (CUDA error {error}).")
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def runs(python, code):
    return subprocess.run([python, "-c", code], capture_output=True).returncode == 0


def python_for_tests(cuda_version):
    has_torch = runs(sys.executable, USES_CUDA)
    if has_torch and runs(sys.executable, HAS_THE_REST):
        return sys.executable
    torch = [name for needed, name in TORCH_FOR_CUDA.items() if cuda_version >= needed][:1]
    if not (has_torch or torch):
        raise SystemExit("The driver is older than CUDA 12. Give PYTHON= a Python whose torch works with it.")
    python, stamp = PLACE / "bin" / "python", PLACE / ".built"
    wanted = [*FOR_TESTS, *([] if has_torch else torch)]
    contents = "\n".join([sys.executable, *wanted, (CHECKOUT / "pyproject.toml").read_text()])
    if stamp.exists() and stamp.read_text() == contents:
        return python
    print(f"Building {PLACE}", flush=True)
    venv.create(PLACE, clear=True, symlinks=True, with_pip=True)
    if has_torch:
        share_packages()
    if subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted, "--editable", CHECKOUT]).returncode:
        raise SystemExit(f"cannot build {PLACE}")
    stamp.write_text(contents)
    return python


def share_packages():
    """Lets the new environment import this Python's packages, so that nothing is installed into the user's own."""
    folders = [folder for folder in sys.path if folder in (*site.getsitepackages(), site.getusersitepackages())]
    (packages,) = PLACE.glob("lib/python*/site-packages")
    (packages / "shared.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))


if __name__ == "__main__":
    python = python_for_tests(cuda_version_of_driver())
    if subprocess.run([python, "-c", USES_CUDA]).returncode:
        raise SystemExit(f"The torch of {python} cannot use this GPU. Give PYTHON= a Python whose torch can.")
    os.chdir(CHECKOUT)
    os.execv(python, [python, "-m", "pytest", "--override-ini", "testpaths=tests/gpu", *sys.argv[1:]])
