"""One run of the user's command: its input and its environment."""

import contextlib
import json
from collections.abc import Iterator

from msgspec.structs import replace

from ...plan.commands import Hook
from ...report.notices import Notice
from ...system.linux import scratch_file
from ...system.spawn import Launch
from ..units.launching import Launcher

#: Some schedulers set these for the launcher itself. With them, a library may take the command for a rank.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK")


@contextlib.contextmanager
def launch_for(notice: Notice, hook: Hook, launcher: Launcher) -> Iterator[Launch]:
    launch = launcher.launch_of_command(hook.command, notice["attempt"], event=notice["event"])
    env = {name: value for name, value in launch.env.items() if name not in _OF_A_RANK}
    env |= {"RANKWARDEN_EVENT": notice["event"], "RANKWARDEN_MESSAGE": notice["message"]}
    # A file in memory and not a pipe, so that we never wait for the command to read.
    with open(scratch_file(), "wb") as line:
        line.write(json.dumps(notice).encode() + b"\n")
        line.seek(0)
        yield replace(launch, env=env, cwd=hook.folder or launch.cwd, stdin=line.fileno())
