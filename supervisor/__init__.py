"""A process-lifecycle supervisor for multi-worker ML jobs.

The functions here are for a job's own scripts. All are optional, and harmless with no supervisor.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from .inside.state.kept_state import KeptState

    Hook = TypeVar("Hook", bound=Callable[[], object])

__all__ = ["heartbeat", "keep_state", "on_shutdown", "ready", "should_stop"]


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


if "_rankwarden_probe.probe" in sys.modules:
    # Now, so that torch.compile never has to trace an import.
    _api()
