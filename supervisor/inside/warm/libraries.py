"""What we know about libraries that are worth importing once."""

from __future__ import annotations

import os

#: These survive a fork and do not cache the rank. Each is listed after those that it builds on.
SAFE = (
    "numpy",
    "scipy",
    "sympy",
    "networkx",
    "PIL",
    "pandas",
    "sklearn",
    "torch",
    "torchvision",
    "torchaudio",
    "transformers",
)
#: Worth a template by themselves.
HEAVY = ("torch", "torchvision", "torchaudio", "transformers")
#: A script that imports one of these will import torch. Most cannot be preloaded: Lightning caches the rank.
BUILT_ON_TORCH = (
    *HEAVY,
    "accelerate",
    "deepspeed",
    "diffusers",
    "lightning",
    "pytorch_lightning",
    "timm",
    "torchmetrics",
)
#: A script that names one of these will have torch import its compiler, which costs as much as torch itself.
NEEDS_DYNAMO = ("optim", "DistributedDataParallel", "compile", "Trainer")
DYNAMO = "torch._dynamo"

# Native code reads these as it loads, where we cannot watch.
_READ_NATIVELY = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "NUMEXPR_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_", "ONEDNN_", "DNNL_", "MIMALLOC_", "THP_"),
)
_READ_WHEN_USED = ("TORCH_NCCL_", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK")
_READ_BY_PYTHON = ("PYTHON", "LD_", "LANG", "LC_", "MALLOC_", "GLIBC_", "TZ")


def is_read_natively(variable: str) -> bool:
    return variable.startswith(_READ_NATIVELY) and not variable.startswith(_READ_WHEN_USED)


def is_read_at_start(variable: str) -> bool:
    return variable.startswith(_READ_BY_PYTHON) or is_read_natively(variable)


def top(module: str) -> str:
    return module.partition(".")[0]


def is_installed(path: str) -> bool:
    """In a folder of installed packages. An editable install is not: it is the user's code."""
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


_STANDARD = os.path.dirname(os.__file__)


def is_standard(path: str) -> bool:
    return (path.startswith((_STANDARD, "<frozen")) or path.endswith(".zip")) and not is_installed(path)
