"""Noticing that this process is a launcher, or becomes one. Any other Python only gets two import hooks."""

from __future__ import annotations

import os
import sys

from .. import imports
from . import EXEC_VARIABLE, LEFT_ALONE, UNREAD_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_TORCHRUN = "torch.distributed.run"


def start() -> None:
    if os.environ.pop(UNREAD_VARIABLE, None) is None and _is_torchrun():
        _become_rankwarden()
    imports.install()
    imports.after_import(_TORCHRUN, _on_torchrun)
    imports.after_import("accelerate.commands.launch", _on_accelerate)


def _is_torchrun() -> bool:
    first = sys.argv[0] if getattr(sys, "argv", None) else ""
    if first == "-m":
        return _command_line()[-len(sys.argv)] in (_TORCHRUN, f"-m{_TORCHRUN}")
    if os.path.basename(first) != "torchrun" or not os.path.isfile(first):
        return False
    # A longer file of that name is someone's wrapper, whose own code has to run.
    with open(first, "rb") as script:
        text = script.read(4096)
    return f"from {_TORCHRUN} import main\n".encode() in text and text.count(b"\n") <= 12 and b"environ" not in text


def _command_line() -> list[str]:
    with open("/proc/self/cmdline", "rb") as words:
        return [os.fsdecode(word) for word in words.read().split(b"\0")[:-1]]


def _become_rankwarden() -> None:
    """At once, which saves the launcher's import of torch."""
    import json

    command = json.loads(os.environ[EXEC_VARIABLE])["command"]
    try:
        os.execv(command[0], [*command, sys.executable, f"last={len(sys.argv) - 1}", *_command_line()[1:]])
    except OSError as error:
        # As in a container that shares our files but not our Python.
        print(f"{LEFT_ALONE}cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        del os.environ[EXEC_VARIABLE]


def _on_torchrun(module: ModuleType) -> None:
    from .calls import serve_torchrun

    serve_torchrun(module)


def _on_accelerate(module: ModuleType) -> None:
    from .calls import serve_single_process

    serve_single_process(module)
