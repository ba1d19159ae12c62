"""torch's flight recorder, which knows the collectives that have not finished."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NATIVE_MODULE = "torch._C._distributed_c10d"
#: NCCL has a recorder in every version, and gloo has its own from 2.8.
_DUMP_FUNCTIONS = ("_dump_nccl_trace", "_dump_fr_trace")
_SIZE_VARIABLES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
#: torch's own default from 2.11. Before that the recorder is off.
_ENTRIES = "2000"


def start_recorders() -> None:
    """Call before the first group is made. A recorder reads its size once, at its first use."""
    if any(name in os.environ for name in _SIZE_VARIABLES):
        return
    # The newer name came with gloo's recorder. Since then, torch warns about the older one.
    name = _SIZE_VARIABLES[hasattr(sys.modules[_NATIVE_MODULE], _DUMP_FUNCTIONS[1])]
    os.putenv(name, _ENTRIES)
    try:
        for dump in recorders():
            read_recorder(dump, entries=False)
    finally:
        os.unsetenv(name)


def recorders() -> list[Callable[..., bytes]]:
    native = sys.modules[_NATIVE_MODULE]
    return [getattr(native, name) for name in _DUMP_FUNCTIONS if hasattr(native, name)]


def read_recorder(dump: Callable[..., bytes], entries: bool) -> Any:
    """A dictionary with `pg_status` (from 2.5) and, if asked for, `entries`. Those take thousands of times longer."""
    import pickle

    try:
        return pickle.loads(dump(includeCollectives=entries, includeStackTraces=False))
    except TypeError:
        return pickle.loads(dump())
