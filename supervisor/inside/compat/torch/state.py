"""What torch keeps about its process, and what it does when it is imported."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NATIVE_MODULE = "torch._C"
#: Functions of `NATIVE_MODULE` that count the active modes. `torch.set_default_device` adds a function mode.
COUNT_FUNCTION_MODES, COUNT_DISPATCH_MODES = "_len_torch_function_stack", "_len_torch_dispatch_stack"
#: The modules whose globals a DataLoader worker sets as it starts.
WORKER_MODULES = "torch.utils.data._utils."
#: A `weakref.finalize` callback that takes a library's operators out of torch's tables.
UNREGISTER_OPERATORS = "_del_library"
#: When imported it draws two random attribute names, which need only differ from all other names.
DRAWS_UNIQUE_NAMES = "torch.distributed._composable.contract"
#: Before 2.9, torch generates a module in a temporary folder when it is imported, and needs neither afterwards.
#: Part of the name of the module that does it, and part of the path of the generated file.
MODULE_GENERATOR, GENERATED_MODULE = "instantiator", "/_remote_module_"


def has_been_instantiated(optimizer_class: Any) -> bool:
    """torch marks `step` when the first optimizer of a class is made."""
    return bool(getattr(optimizer_class.step, "hooked", False))


def parent_used_cuda(cuda: Any) -> bool:
    """In a fork: whether the parent had touched CUDA, so that this process cannot use it."""
    return bool(cuda._is_in_bad_fork())


def changes_of(tensor: Any) -> int:
    """How often a tensor, or one that was detached from it, has been changed in place."""
    return int(tensor._version)
