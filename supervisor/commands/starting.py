"""What the commands that start a job share."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from ..hosts.registry import AllHosts
from ..plan.model import Plan
from ..plan.settings import Settings
from ..runtime.guardian.guard import guard
from ..runtime.startup.prepare import prepare


def count_devices(kind: str) -> int:
    from ..system import devices

    return devices.count_devices(kind, os.environ, os.environ.get("PYTHON_EXEC") or sys.executable)


def start(plan: Plan) -> NoReturn:
    run = prepare(plan)
    if plan.settings.detach:
        from ..runtime.guardian.detach import detach

        detach(run)
    guard(run)


def with_nodes(settings: Settings, environ: Mapping[str, str] = os.environ) -> Settings:
    """Adds to the settings what the hosts' variables say about the nodes."""
    return AllHosts.place(settings, environ)


def own_command() -> list[str]:
    """The command that runs this same installation of rankwarden."""
    if __name__.startswith("rankwarden."):
        script = Path(sys.executable).with_name("rankwarden")
        return [str(script)] if script.exists() else [sys.executable, "-m", "rankwarden"]
    return [sys.executable, str(Path(__file__).parents[2] / "cli.py")]
