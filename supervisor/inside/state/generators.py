"""The states of the process's own random generators."""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def capture(gpus: bool = True) -> dict[str, Any]:
    """Of the libraries that are loaded. It imports none, and initializes no GPU."""
    states = {}
    if random := sys.modules.get("random"):
        states["random"] = random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if gpus and torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state_all()
    return states


def restore(states: dict[str, Any]) -> None:
    if "random" in states:
        importlib.import_module("random").setstate(states["random"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
    if "torch" in states:
        torch = importlib.import_module("torch")
        torch.set_rng_state(states["torch"])
        if "cuda" in states and torch.cuda.is_available():
            # Otherwise torch would apply the script's earlier seed after this state, when it initializes CUDA.
            torch.cuda.init()
            torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
