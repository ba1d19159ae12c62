"""How the launchers under the command find `exec`: variables that it adds, and that each launch removes again."""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import msgspec
from msgspec import Struct

from ...inside.exec import EXEC_VARIABLE
from ...inside.patching import BOOT_FOLDER, BOOT_FOR_EMPTY

_LAUNCHERS = ("torchrun", "accelerate", "accelerate-launch")
_SHIM = """\
#!{python} -IS
# Made by `rankwarden exec`. It adds a folder to PYTHONPATH, and runs the next program of this name on PATH.
import os, sys

name, here, boot = {name!r}, {here!r}, {boot!r}
os.environ["PATH"] = os.pathsep.join(entry for entry in os.get_exec_path() if os.path.normpath(entry) != here)
path = os.environ.get("PYTHONPATH", "")
if {variable!r} in os.environ and boot not in map(os.path.normpath, path.split(os.pathsep)):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, path]))
try:
    os.execvp(name, [name, *sys.argv[1:]])
except OSError as error:
    print(name + ": " + error.strerror, file=sys.stderr)
    sys.exit(127)
"""


class Handover(Struct, frozen=True, kw_only=True):
    #: Starts `commands/served.py`, from this package and with this `sys.path`.
    command: list[str]
    package: str
    path: list[str]
    #: The options of `exec`, as typed.
    flags: dict[str, object]
    address: str
    shims: str | None = None


def make_shims() -> str | None:
    """A folder for the front of PATH, so that a launcher is served even after the script has replaced PYTHONPATH.

    It has only the launchers that exist, since scripts test for them. Without it, `exec` only warns of such a launch.
    """
    names = [name for name in _LAUNCHERS if shutil.which(name)]
    if not names or not re.fullmatch(r"\S{1,120}", sys.executable):
        return None
    folder = None
    try:
        folder = os.path.abspath(tempfile.mkdtemp(prefix="rankwarden-exec-"))
        for name in names:
            text = _SHIM.format(python=sys.executable, name=name, here=folder, boot=BOOT_FOLDER, variable=EXEC_VARIABLE)
            Path(folder, name).write_bytes(os.fsencode(text))
            Path(folder, name).chmod(0o700)
    except OSError:
        remove_shims(folder)
        return None
    return folder


def remove_shims(folder: str | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def with_handover(environ: Mapping[str, str], handover: Handover) -> dict[str, str]:
    env = dict(environ)
    if EXEC_VARIABLE in env:
        take_handover(env)  # Under another `exec`, the inner one serves.
    env[EXEC_VARIABLE] = json.dumps(msgspec.to_builtins(handover))
    env["PYTHONPATH"] = os.pathsep.join([BOOT_FOLDER, env["PYTHONPATH"]]) if env.get("PYTHONPATH") else BOOT_FOR_EMPTY
    if handover.shims:
        env["PATH"] = os.pathsep.join([handover.shims, *os.get_exec_path(env)])
    return env


def take_handover(environ: MutableMapping[str, str]) -> Handover:
    """Leaves the environment as it would be without `exec`."""
    handover = Handover(**json.loads(environ.pop(EXEC_VARIABLE)))
    entries = ["" if each == BOOT_FOR_EMPTY else each for each in environ.pop("PYTHONPATH", "").split(os.pathsep)]
    with contextlib.suppress(ValueError):
        entries.remove(BOOT_FOLDER)
    if path := os.pathsep.join(entries):
        environ["PYTHONPATH"] = path
    if "PATH" in environ:
        environ["PATH"] = os.pathsep.join(each for each in os.get_exec_path(environ) if each != handover.shims)
    return handover
