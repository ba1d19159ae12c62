"""A process-lifecycle supervisor for multi-worker ML jobs.

`launch` and `start` run a job. The other functions are for a job's own scripts: all are optional, and harmless with
no supervisor.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from os import PathLike
    from typing import Any, TypeVar, Union

    from typing_extensions import Unpack

    from .inside.state.kept_state import KeptState
    from .python_api.errors import LaunchError as LaunchError
    from .python_api.errors import LostValue as LostValue
    from .python_api.job import Job as Job
    from .python_api.options import Options as Options
    from .python_api.results import Result as Result
    from .python_api.results import Status as Status

    Hook = TypeVar("Hook", bound=Callable[[], object])
    Target = Union[Callable[..., object], str, PathLike[str], Sequence[Union[str, PathLike[str], float]]]

__all__ = ["heartbeat", "keep_state", "launch", "on_shutdown", "ready", "should_stop", "start"]


def launch(target: Target, args: Sequence[object] = (), **options: Unpack[Options]) -> Result:
    """Run a function or a script once for each rank, and return the result when the job is gone.

    The options are the flags of `rankwarden run`, in snake_case. A job that fails is returned too, with its `culprit`.
    `values` has each rank's return value. An interrupt stops the job.
    """
    from .python_api import starting

    return starting.launch(target, args, options)


def start(target: Target, args: Sequence[object] = (), **options: Unpack[Options]) -> Job:
    """As `launch`, but return at once. The job is stopped when this process ends, or at the end of a `with`."""
    from .python_api import starting

    return starting.start(target, args, options)


def should_stop() -> bool:
    """Call once a step on every rank. After a stop it turns true at the same step on all of them.

    The first call takes over SIGTERM.
    """
    return bool(_api().should_stop())


def heartbeat(step: int | None = None) -> None:
    """Report progress that rankwarden cannot see by itself. `status` shows the step."""
    _api().heartbeat(step)


def keep_state(step: int = 0, **objects: object) -> KeptState:
    """Keep these objects and the random generators in memory that outlives this process.

    Each is a tensor, a dict, or has `state_dict` and `load_state_dict`. `step` is where the script stands. If a
    later step was kept, they are restored to it in place. Every rank calls this once, and `commit` after each step.
    """
    state: KeptState = _api().keep_state(step, objects)
    return state


def ready() -> None:
    """Say that this process is ready, for a role with `ready = { notify = true }`."""
    _api().ready()


def on_shutdown(fn: Hook, stage: str = "rank") -> Hook:
    """Run `fn` as the process ends, at stage `rank`, `pool`, `rpc` or `sink`. Returns `fn`."""
    _api().on_shutdown(fn, stage)
    return fn


def _api() -> Any:
    # The probe is the supervisor's own copy of `inside`, and holds this process's state.
    name = "_rankwarden_probe.api" if "_rankwarden_probe.probe" in sys.modules else f"{__name__}.inside.api"
    if name not in sys.modules:
        __import__(name)
    return sys.modules[name]


#: Class -> its module in `python_api`. A job's own Python may be too old for those, so none is in `__all__`.
_CLASSES = {
    "Job": "job",
    "LaunchError": "errors",
    "LostValue": "errors",
    "Options": "options",
    "Result": "results",
    "Status": "results",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _CLASSES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"{__name__}.python_api.{_CLASSES[name]}", fromlist=[name]), name)


if "_rankwarden_probe.probe" in sys.modules:
    # Now, so that torch.compile never has to trace an import.
    _api()
