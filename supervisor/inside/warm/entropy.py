"""Random seeds and ids that a library takes when it is imported, and that have to differ between ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ..compat.cpython.logs import reset_start_time
from ..compat.cpython.threads import set_native_id
from ..compat.other_libraries import redraw_sympy_dummy_index
from ..compat.torch.state import DRAWS_UNIQUE_NAMES
from . import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _new_authkey(process: Any) -> None:
    process.current_process().authkey = os.urandom(32)


def _new_thread_id(threading: Any) -> None:
    # Before 3.13, a fork keeps its parent's number here.
    set_native_id(threading.main_thread(), os.getpid())


#: By module: how a rank repeats what the module does once in each process. A `random.Random` needs no entry.
#: Any other module that draws random bytes or numbers when it is imported is not preloaded.
REDO_IN_RANK: dict[str, Callable[[Any], object]] = {
    "logging": reset_start_time,
    "multiprocess.process": _new_authkey,
    "multiprocessing.process": _new_authkey,
    "numpy.random.mtrand": lambda mtrand: mtrand.seed(),
    "random": lambda random: random.seed(),
    "sympy.core.symbol": redraw_sympy_dummy_index,
    "threading": _new_thread_id,
    "torch": lambda torch: torch.default_generator.seed(),
    DRAWS_UNIQUE_NAMES: lambda module: None,
    "transformers.utils.hub": lambda hub: setattr(hub, "SESSION_ID", hub.uuid4().hex),
}
#: These ask for the process's id as they load in order to notice a fork, or keep nothing of the answer.
FORK_AWARE_PACKAGES = frozenset(
    ("filelock", "fsspec", "logging", "multiprocess", "multiprocessing", "psutil", "tempfile")
)

_SHARED_GENERATORS: dict[str, Callable[[Any], object]] = {
    "random": lambda random: random["getstate"](),
    "numpy.random.mtrand": lambda mtrand: [mtrand["get_state"]()[1].tobytes(), *mtrand["get_state"]()[2:]],
    "torch": lambda torch: torch["default_generator"].get_state().tolist(),
}


class SharedGenerators:
    """Detects an import that seeds a global generator or draws from it, and so changes the script's numbers."""

    def __init__(self) -> None:
        self._states: dict[str, object] = {}
        for module in _SHARED_GENERATORS.keys() & sys.modules.keys():
            self.note(module)

    def note(self, module: str) -> None:
        if module in _SHARED_GENERATORS:
            self._states[module] = _SHARED_GENERATORS[module](libraries.namespace_of(sys.modules[module]))

    def allow_draw(self, bits: int) -> None:
        """Of `random`. Each rank makes that draw again."""
        expected = sys.modules["random"].Random(0)
        expected.setstate(self._states["random"])
        expected.getrandbits(bits)
        self._states["random"] = expected.getstate()

    def used(self) -> list[str]:
        before = dict(self._states)
        for module in before:
            self.note(module)
        return [libraries.top_package(module) for module, state in before.items() if self._states[module] != state]
