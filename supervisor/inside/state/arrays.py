"""Tensors and arrays as raw bytes, and what it takes to make the same tensor from those again."""

from __future__ import annotations

import importlib
import sys
from typing import Any, NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

#: safetensors' names for the types that torch and NumPy name alike. Any other type is stored as bytes.
_TYPE_NAMES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class CannotKeep(Exception):
    """Its message tells the user why state cannot be kept, or cannot be resumed from."""


class Array(NamedTuple):
    name: str
    #: As safetensors lists it.
    type_name: str
    shape: tuple[int, ...]
    item_size: int
    size: int
    #: A plain tensor, or bytes.
    source: Any


def of_tensor(tensor: Any, name: str) -> Array:
    item_size, kind = tensor.element_size(), str(tensor.dtype)[len("torch.") :]
    return _array(name, kind, tuple(tensor.shape), item_size, item_size * tensor.numel(), tensor)


def of_numpy(array: Any, name: str) -> Array:
    kind, item_size = (array.dtype.name, array.itemsize) if array.dtype.name in _TYPE_NAMES else ("", 1)
    return _array(name, kind if array.dtype.isnative else "", array.shape, item_size, array.nbytes, array.tobytes())


def of_bytes(data: bytes, name: str) -> Array:
    return _array(name, "", (), 1, len(data), data)


def _array(name: str, kind: str, shape: tuple[int, ...], item_size: int, size: int, source: object) -> Array:
    listed = (_TYPE_NAMES[kind], shape) if kind in _TYPE_NAMES else ("U8", (size,))
    return Array(name, *listed, item_size, size, source)


def is_distributed(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def take_apart(tensor: Any, path: str) -> tuple[Any, dict[str, object]]:
    """Its data in this process, and its details. Call with gradients off."""
    torch: Any = sys.modules["torch"]
    details: dict[str, object] = {}
    if is_distributed(tensor):
        details["whole"] = [sharding_of(tensor), list(tensor.shape), list(tensor.stride())]
        tensor = tensor.to_local()
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise CannotKeep(f"{path} is not a plain dense tensor")
    if not tensor.is_contiguous():
        # An optimizer's kernels need its state laid out as the parameter is, for example with channels last.
        details["order"] = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    return tensor, {"dtype": str(tensor.dtype), "shape": list(tensor.shape), "device": str(tensor.device), **details}


def sharding_of(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"{tensor.placements} at {tuple(mesh.get_coordinate() or ())} of a mesh of {tuple(mesh.shape)}"


def describe(tensor: Any) -> str:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        return "lazy"
    sharding = f", {sharding_of(tensor)}" if is_distributed(tensor) else ""
    return f"{str(tensor.dtype)[len('torch.') :]} {list(tensor.shape)}{sharding}"


def torch_dtype(name: str) -> Any:
    torch: Any = importlib.import_module("torch")
    if not isinstance(dtype := vars(torch).get(name.rpartition(".")[2]), torch.dtype):
        raise CannotKeep(f"this torch has no type {name}")
    return dtype


def view_of(data: memoryview, dtype: Any, shape: Iterable[int]) -> Any:
    """A tensor that shares this memory."""
    torch: Any = sys.modules["torch"]
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")).view([*shape])


def copy_of(view: Any, details: Any, device: str) -> Any:
    torch: Any = sys.modules["torch"]
    order = details.get("order", list(range(view.dim())))
    return torch.empty_permuted(view.shape, order, dtype=view.dtype, device=device).copy_(view)


def put_together(local: Any, details: Any, examples: dict[str, Any]) -> Any:
    """`examples` has a living DTensor for each way of sharding, since a mesh cannot be stored."""
    if "whole" not in details:
        return local
    sharding, shape, stride = details["whole"]
    if (example := examples.get(sharding)) is None:
        raise CannotKeep(f"no parameter is sharded as a kept tensor is, which is {sharding}")
    whole = {"shape": sys.modules["torch"].Size(shape), "stride": tuple(stride)}
    return type(example).from_local(local, example.device_mesh, example.placements, run_check=False, **whole)


def has_nan(tensor: Any) -> bool:
    """The sum is quicker, but infinities of both signs make it NaN too."""
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return bool(is_float and tensor.sum().isnan() and tensor.max().isnan())
