"""Starting the fork server on another core, while the supervisor imports its runtime."""

import contextlib
import os

from ...plan.model import Plan
from ...system import descendants
from ...system.fork_client import ForkServer
from ...system.spawn import SpawnError

#: For fewer, the server's own start costs more than it saves.
_FEWEST = 4


def start_early(plan: Plan) -> ForkServer | None:
    """Only if the job is about to start several processes cold."""
    has_python = any(os.path.basename(role.command[0]).startswith("python") for role in plan.roles)
    if plan.size >= _FEWEST and not plan.rendezvous and (plan.settings.start == "cold" or not has_python):
        with contextlib.suppress(OSError, SpawnError):
            return ForkServer(descendants.make_tag(os.getpid(), 0))
    return None
