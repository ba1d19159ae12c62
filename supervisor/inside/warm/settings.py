"""State of the process that an import can see, and that no module's variables hold, such as signal handlers."""

from __future__ import annotations

import os
import sys

from ..compat.cpython import logs, memory, processes
from ..compat.cpython.importing import import_unlisted
from ..compat.cpython.process_state import c_io, c_locale, copy_context, raw_variables
from ..compat.cpython.signals import c_signal
from ..compat.torch import state as torch_state
from . import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: Readers of a setting. Any other reader is a name, and stands for the code that uses that name.
ANY_CODE, NATIVE_CODE, TORCH_CODE = "any code", "native code", "torch's users"
CONTEXT_VARIABLE = "the setting "

GRAD_MODE, SIGNAL_HANDLERS = "torch's grad mode", "a signal's handler"
#: What is behind `os.environ`, even if the script puts something else in its place.
VARIABLES: dict[bytes, bytes] = raw_variables(os.environ)

_resource = import_unlisted("resource")
_LIMITS = [getattr(_resource, f"RLIMIT_{name}") for name in ("NOFILE", "NPROC", "STACK", "AS", "MEMLOCK", "CORE")]
_SIGNALS = [getattr(c_signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2", "CHLD", "ALRM", "PIPE")]


def _of_torch(function: str) -> Callable[[], object]:
    def read() -> object:
        namespace = libraries.namespace_of(sys.modules.get(torch_state.NATIVE_MODULE))
        return namespace[function]() if function in namespace else None

    return read


def _set_natively() -> object:
    return memory.native_environment() - {b"%s=%s" % pair for pair in VARIABLES.items()}


def _umask() -> object:
    with c_io.FileIO("/proc/self/status") as status:
        return status.read(128).partition(b"Umask:")[2][:5]


def _start_method() -> object:
    return processes.chosen_start_method(libraries.namespace_of(sys.modules.get("multiprocessing.context")))


def _level_names() -> object:
    names = libraries.namespace_of(sys.modules.get("logging")).get(logs.LEVEL_TO_NAME, {})
    return {level: name for level, name in names.items() if level % 10}


#: A setting's name in messages -> the function that reads it, and its readers.
SETTINGS: dict[str, tuple[Callable[[], object], tuple[str, ...]]] = {
    "the working directory": (os.getcwd, ("getcwd", "getcwdb")),
    "its arguments": (lambda: sys.argv[1:], ("argv",)),
    SIGNAL_HANDLERS: (lambda: [id(c_signal.getsignal(each)) for each in _SIGNALS], ("getsignal",)),
    "the recursion limit": (sys.getrecursionlimit, ("getrecursionlimit", "setrecursionlimit")),
    "where its output goes": (lambda: [os.fstat(each).st_ino for each in (1, 2)], ("isatty", "get_terminal_size")),
    "a resource limit": (lambda: list(map(_resource.getrlimit, _LIMITS)), ("getrlimit", "setrlimit")),
    "the umask": (_umask, ("umask",)),
    "the locale": (lambda: c_locale.setlocale(c_locale.LC_ALL), ("getlocale", "localeconv", "getpreferredencoding")),
    "multiprocessing's start method": (_start_method, (processes.CHOSEN_CONTEXT,)),
    "the names of logging's levels": (_level_names, (logs.LEVEL_TO_NAME, logs.NAME_TO_LEVEL)),
    "the tracer": (lambda: id(sys.gettrace()), (ANY_CODE,)),
    "its CPU affinity": (lambda: os.sched_getaffinity(0), (NATIVE_CODE, "sched_getaffinity")),
    "the flags for dlopen": (sys.getdlopenflags, (NATIVE_CODE,)),
    "the environment, by putenv": (_set_natively, (NATIVE_CODE,)),
    "torch's default dtype": (_of_torch("get_default_dtype"), (TORCH_CODE,)),
    GRAD_MODE: (_of_torch("is_grad_enabled"), ("is_grad_enabled", "requires_grad")),
    "torch's default device": (_of_torch(torch_state.COUNT_FUNCTION_MODES), (TORCH_CODE,)),
    "torch's dispatch mode": (_of_torch(torch_state.COUNT_DISPATCH_MODES), (TORCH_CODE,)),
}


def read() -> dict[str, object]:
    found = {}
    for name, (getter, _) in SETTINGS.items():
        try:
            value = getter()
        except Exception as error:
            value = repr(error)
        if value is not None:
            found[name] = value
    # torch keeps what is assigned to its `config` modules in these.
    for variable, value in copy_context().items():
        if is_simple(value):
            found[CONTEXT_VARIABLE + variable.name] = value
    return found


def readers_of(setting: str) -> tuple[str, ...]:
    return SETTINGS[setting][1] if setting in SETTINGS else (setting.rpartition(" ")[2].rpartition(".")[2],)


def is_simple(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)
