"""Reading code: its syntax tree, its instructions, and which of it has run."""

from __future__ import annotations

import _ast
import _lsprof
import dis

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

c_ast = _ast
#: The profiler behind `cProfile`.
Profiler = _lsprof.Profiler

#: The names of the types of a function, and of the standard wrappers that hold one in `__wrapped__` or `__func__`.
FUNCTION_TYPES = ("classmethod", "staticmethod", "_lru_cache_wrapper", "function")
#: How many instructions lie between `modules` and the name, in `"name" in sys.modules` or `sys.modules.get("name")`.
_NEAR = 3
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME")


def makes_calls(code: CodeType) -> bool:
    return _has_instruction(code, ("CALL", "BEFORE_WITH"))


def may_run_on_close(code: CodeType) -> bool:
    """For a generator or coroutine: whether it has a `try` or `with`, or delegates to another that may."""
    return _has_instruction(code, ("PUSH_EXC_INFO", "SETUP_", "SEND", "YIELD_FROM"))


def stores_global(code: CodeType, name: str) -> bool:
    return any(step.opname == "STORE_GLOBAL" and step.argval == name for step in dis.get_instructions(code))


def keys_looked_up_in_modules(code: CodeType) -> set[str]:
    """The string constants that stand next to a use of `sys.modules`, also after `from sys import modules`."""
    steps = list(dis.get_instructions(code))
    places = [index for index, step in enumerate(steps) if step.argval == "modules" and step.opname in _LOADS]
    near = (step for place in places for step in steps[max(0, place - _NEAR) : place + _NEAR])
    return {step.argval for step in near if step.opname == "LOAD_CONST" and isinstance(step.argval, str)}


def _has_instruction(code: CodeType, prefixes: tuple[str, ...]) -> bool:
    return any(dis.opname[opcode].startswith(prefixes) for opcode in code.co_code[::2])
