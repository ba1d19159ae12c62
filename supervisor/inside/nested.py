"""A torchrun inside a unit. Its ranks report as programs, so that a failure can be traced to one of them."""

from __future__ import annotations

import os
from time import monotonic_ns

from . import patching
from .channel import LAUNCH_VARIABLE, PROBE_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def mark_launches(module: Any) -> None:
    original = module.launch_agent

    def launch_agent(config: object, entrypoint: object, *arguments: object, **keywords: object) -> object:
        earlier = {name: os.environ.get(name) for name in (PROBE_VARIABLE, LAUNCH_VARIABLE)}
        # A function is run in forks or by multiprocessing, whose own helpers would pass for programs.
        if not isinstance(entrypoint, str) or not (probe := earlier[PROBE_VARIABLE]):
            return original(config, entrypoint, *arguments, **keywords)
        os.environ[PROBE_VARIABLE] = probe.partition(":")[0]
        os.environ[LAUNCH_VARIABLE] = f"{os.getpid()}-{monotonic_ns()}"
        try:
            return original(config, entrypoint, *arguments, **keywords)
        finally:
            for name, value in earlier.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    patching.replace(module, "launch_agent", launch_agent)
