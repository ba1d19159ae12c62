"""From the arguments of `launch` or `start` to a running job."""

import marshal
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from ..inside.channel import FUNCTION_VARIABLE
from ..plan import values
from ..system.linux import scratch_file
from . import in_rank
from .attendant import Request
from .call import Call
from .errors import LaunchError
from .job import Job
from .options import environment_with, flags_of, word_of
from .results import Result

_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry", "call_function.py")


def launch(target: object, args: object, options: Mapping[str, object]) -> Result:
    # In the foreground, an interrupt also reaches a job that a thread is waiting for.
    with start(target, args, options, in_foreground=signal.getsignal(signal.SIGINT) is not signal.SIG_IGN) as job:
        return job.wait()


def start(target: object, args: object, options: Mapping[str, object], in_foreground: bool = False) -> Job:
    if in_rank.is_loading:
        raise LaunchError(
            "a module starts a job as it is imported, and each rank imports it to get the function. "
            'Move the call into a function, or under `if __name__ == "__main__":`.'
        )
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; for one argument, write (x,)")
    environ = environment_with(options.get("env"))
    flags = flags_of({name: value for name, value in options.items() if name != "env"}, environ)
    path = [entry for entry in sys.path if type(entry) is str]
    with open(scratch_file(), "w+b") as described, open(scratch_file(), "w+b") as pickled:
        if callable(target):
            _refuse_script_options(flags)
            call = Call(target, args)
            call.write(pickled)
            environ[FUNCTION_VARIABLE] = f"{call.module}.{call.name}"
            if (added := environ.get("PYTHONPATH")) and added != os.environ.get("PYTHONPATH"):
                # A rank takes this path in place of the one that its Python has made.
                path[:0] = map(os.path.abspath, added.split(os.pathsep))
            # `run` reads `$$` in a script's name as `$`.
            request = Request(_ENTRY.replace("$", "$$"), [], _flags_for(call, flags), True, in_foreground)
        else:
            script, *arguments = _command_of(target, args)
            call, request = None, Request(script, arguments, flags, False, in_foreground)
        marshal.dump(path, described)
        marshal.dump(tuple(request), described)
        described.seek(0)
        pickled.seek(0)
        return Job(described, pickled, environ, call)


def _command_of(target: object, args: Sequence[object]) -> list[str]:
    words = list(target) if isinstance(target, list | tuple) else [target]
    if not words or not isinstance(words[0], str | os.PathLike):
        raise TypeError(f"target must be a function, a script, or a script and its arguments, not {target!r:.80}")
    return [word_of(word, "a script's argument") for word in (*words, *args)]


def _refuse_script_options(flags: Mapping[str, object]) -> None:
    for name in ("module", "no_python", "run_path"):
        if values.switch(flags.get(name, False)):
            raise LaunchError(f"{name} is for a script, and the target is a function")


def _flags_for(call: Call, flags: Mapping[str, object]) -> dict[str, object]:
    # A pickle of code needs the Python that made it, so PYTHON_EXEC does not count.
    found = {"name": call.name, **flags, "run_path": True, "module": False, "no_python": False}
    if call.leading_imports and values.word(flags.get("start", "auto")) != "cold":
        found["preload"] = [*values.items(flags.get("preload", ()), values.text), *call.leading_imports]
    return found
