"""In a rank: loading the caller's function, calling it, and saving its value."""

import contextlib
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle

from .call_folder import CALL_FILE, FOLDER_VARIABLE, Report, writing_report

#: True while the modules that the function needs are being imported.
is_loading = False


def run(main: dict[str, Any]) -> None:
    folder, index, pid = os.environ[FOLDER_VARIABLE], int(os.environ["RANKWARDEN_INDEX"]), os.getpid()
    report = Report(
        attempt=int(os.environ["RANKWARDEN_ATTEMPT"]),
        rank=int(os.environ.get("RANK", index)),
        world_size=int(os.environ.get("WORLD_SIZE", 0)),
    )
    # An attempt that is run again keeps its number, so an earlier value has to go.
    with contextlib.suppress(OSError), writing_report(folder, index, report):
        pass
    function, args, classes = load(main)
    value = function(*args)
    if isinstance(value, types.CoroutineType):
        import asyncio

        value = asyncio.run(value)
    if os.getpid() != pid:
        return
    try:
        with writing_report(folder, index, report) as file:
            _ValuePickler(file, classes).dump(value)
    except Exception as error:
        # The work is done. To fail now would stop the other ranks, and a restart would end in the same way.
        why = f"cannot be written to {folder}" if isinstance(error, OSError) else "cannot be pickled"
        problem = f"rank {report.rank} returned a {type(value).__name__} that {why}: {error}"
        try:
            with writing_report(folder, index, report._replace(problem=problem)):
                pass
        except OSError:
            print(f"rankwarden: warning: {problem}", file=sys.stderr)


def load(main: dict[str, Any]) -> tuple[Callable[..., object], Sequence[object], Sequence[type]]:
    """Reads what `Call.write` wrote. `main` is the namespace of `__main__`."""
    global is_loading
    is_loading = True
    try:
        with open(os.path.join(os.environ[FOLDER_VARIABLE], CALL_FILE), "rb") as file:
            unpickler = pickle.Unpickler(file)
            argv = unpickler.load()
            # A spawned worker has been given the rank's.
            if main["__name__"] == "__main__":
                sys.argv[:] = argv
            function, args = unpickler.load()
            classes, names, sources = unpickler.load()
    finally:
        is_loading = False
    # Plain pickle looks for them there, as in torch.save, all_gather_object and a spawned DataLoader worker.
    main.update(names)
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    return function, args, classes


def callers_class(position: int) -> type:
    """Stands in a value's pickle for a class that came from the caller, whose unpickler replaces this function."""
    raise pickle.UnpicklingError("only the process that launched the job can read this value")


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """If such a class went back by value, cloudpickle would overwrite the methods of the caller's with copies."""

    def __init__(self, file: IO[bytes], classes: Sequence[type]) -> None:
        super().__init__(file)
        self._positions = {id(each): position for position, each in enumerate(classes)}

    def reducer_override(self, obj: object) -> object:
        if id(obj) in self._positions:
            return callers_class, (self._positions[id(obj)],)
        return super().reducer_override(obj)
