"""What we know about libraries, and about where a module comes from."""

from __future__ import annotations

import os
from types import ModuleType

from ..compat.cpython.importing import external
from ..compat.torch.state import GENERATED_MODULE

#: These import torch and more. If one cannot be preloaded, the libraries under it are learnt instead.
LIGHTNING = frozenset(("lightning", "lightning_fabric", "pytorch_lightning"))
#: Slow enough to import that one of them makes a template worthwhile.
HEAVY = frozenset(
    ("accelerate", "diffusers", "peft", "timm", "torch", "torchaudio", "torchmetrics", "torchvision", "transformers")
).union(LIGHTNING)
#: The template may try these. Another library could reach outside its process as it loads, which cannot be undone.
KNOWN = HEAVY | {
    *("datasets", "einops", "huggingface_hub", "networkx", "numpy", "pandas", "PIL", "pyarrow", "safetensors"),
    *("scipy", "sklearn", "sympy", "tokenizers", "tqdm", "yaml"),
}

# Native code puts these names together as it loads, so a search of its file does not find them.
_READ_NATIVELY = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "NUMEXPR_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_", "ONEDNN_", "DNNL_", "MIMALLOC_", "THP_"),
    "MKLDNN_",
)
# Triton's Python code hands these names to its native code, as it loads and as a kernel is defined.
_READ_BY_TRITON = ("TRITON_", "PTXAS_OPTIONS")
# These are read when a device or a process group is set up or a kernel compiled, which no import in the template does.
_READ_WHEN_USED = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_", "NCCL_", "TORCH_NCCL_", "GLOO_", "TP_", "MASTER_", "TORCH_HOME"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK", "RANKWARDEN_"),
    *("TRITON_CACHE_DIR", "TRITON_DUMP_DIR", "TRITON_OVERRIDE_DIR", "TRITON_HOME"),
)
_READ_BY_PYTHON = ("PYTHON", "LD_", "LANG", "LC_", "MALLOC_", "GLIBC_", "TZ")
_STANDARD = os.path.dirname(os.__file__)
PATH_FINDER = external.PathFinder
_PLAIN_LOADERS = (external.SourceFileLoader, external.SourcelessFileLoader, external.ExtensionFileLoader)
_dict_of_module = vars(ModuleType)["__dict__"].__get__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def is_read_when_used(variable: str) -> bool:
    return variable.startswith(_READ_WHEN_USED)


def is_read_natively(variable: str) -> bool:
    return variable.startswith(_READ_NATIVELY + _READ_BY_TRITON) and not is_read_when_used(variable)


def is_tritons(variable: str) -> bool:
    return variable.startswith(_READ_BY_TRITON)


def is_read_at_start(variable: str) -> bool:
    return variable.startswith(_READ_BY_PYTHON) or is_read_natively(variable)


def top_package(module: str) -> str:
    return module.partition(".")[0]


def is_probe(module: str) -> bool:
    return module.startswith(("_rankwarden_probe", "rankwarden"))


def is_installed(path: str) -> bool:
    """In a folder of installed packages. An editable install is not: it is the user's code."""
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def is_standard(path: str) -> bool:
    return path in ("built-in", "frozen") or (path.startswith((_STANDARD, "<frozen")) and not is_installed(path))


def is_users(path: str) -> bool:
    return path.startswith("/") and not (is_installed(path) or is_standard(path) or GENERATED_MODULE in path)


def location_of(spec: ModuleSpec) -> str:
    """Its file, or a namespace package's first folder. Empty for a module that some finder makes up."""
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")


def is_extension(spec: ModuleSpec) -> bool:
    return (spec.origin or "").endswith(".so")


def is_loaded_plainly(spec: ModuleSpec) -> bool:
    """False if an import hook may change the code of its file."""
    loader = spec.loader
    return not spec.has_location or (type(loader) in _PLAIN_LOADERS and vars(loader).keys() <= {"name", "path"})


def namespace_of(module: object) -> dict[str, Any]:
    """The module's globals, without making a lazy module load. Empty for an object that is not a module."""
    return _dict_of_module(module) or {} if issubclass(type(module), ModuleType) else {}


def file_of(module: object) -> str:
    file = namespace_of(module).get("__file__")
    return file if isinstance(file, str) else ""


def stamp_of(path: str) -> tuple[int, int]:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0, 0
    return status.st_ctime_ns, status.st_size
