"""How the launchers under the command find `exec`: variables that it adds, and that each launch removes again."""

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
from ...system import shell_scripts

_LAUNCHERS = ("torchrun", "accelerate", "accelerate-launch")
_SHIM = """\
#!{python} -IS
# Made by `rankwarden exec`. It adds a folder to PYTHONPATH, and runs the program that it stands in for.
import os, sys

name, here, boot, program = {name!r}, {here!r}, {boot!r}, {program!r}
folders = os.get_exec_path()
first = next((each for each in folders if os.access(os.path.join(each, name), os.X_OK)), "")
if os.path.normpath(first) == here:
    program = name  # Otherwise this file's path was looked up before PATH changed.
if "PATH" in os.environ:
    os.environ["PATH"] = os.pathsep.join(each for each in folders if os.path.normpath(each) != here)
path = os.environ.get("PYTHONPATH", "")
if {variable!r} in os.environ and os.path.normpath(path.split(os.pathsep)[0]) != boot:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, path]))
try:
    os.execvp(program, [name, *sys.argv[1:]])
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
    #: Where `exec` was started, if it was given `--on-event`.
    event_folder: str | None = None


def make_shims(scripts: str) -> str | None:
    """A folder for the front of PATH, so that a launcher is served even after the script has replaced PYTHONPATH.

    It has only the launchers that exist, since scripts test for them. Without it, `exec` only warns of such a launch.
    A script that uses a launcher's path, to find its folder or to run it on another machine, needs the real one.
    """
    wanted = (name for name in _LAUNCHERS if not shell_scripts.uses_path_of(name, scripts))
    programs = {name: os.path.abspath(path) for name in wanted if (path := shutil.which(name))}
    if not programs or not re.fullmatch(r"\S{1,120}", sys.executable):
        return None
    folder = None
    try:
        folder = os.path.abspath(tempfile.mkdtemp(prefix="rankwarden-exec-"))
        common = {"python": sys.executable, "here": folder, "boot": BOOT_FOLDER, "variable": EXEC_VARIABLE}
        for name, program in programs.items():
            text = _SHIM.format(name=name, program=program, **common)
            Path(folder, name).write_bytes(os.fsencode(text))
            Path(folder, name).chmod(0o700)
    except OSError:
        remove_shims(folder)
        return None
    return folder


def remove_shims(folder: str | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def with_handover(environ: Mapping[str, str], handover: Handover, scripts: str) -> dict[str, str]:
    env = dict(environ)
    if EXEC_VARIABLE in env:
        take_handover(env)  # Under another `exec`, the inner one serves.
    env[EXEC_VARIABLE] = json.dumps(msgspec.to_builtins(handover))
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join([BOOT_FOLDER, env["PYTHONPATH"]])
    elif path := shell_scripts.in_place_of_empty_pythonpath(scripts):
        env["PYTHONPATH"] = path
    if handover.shims:
        env["PATH"] = os.pathsep.join([handover.shims, *os.get_exec_path(env)])
    return env


def take_handover(environ: MutableMapping[str, str]) -> Handover:
    """Leaves the environment as it would be without `exec`."""
    handover = Handover(**json.loads(environ.pop(EXEC_VARIABLE)))
    entries = ["" if each == BOOT_FOR_EMPTY else each for each in environ.pop("PYTHONPATH", "").split(os.pathsep)]
    if path := os.pathsep.join(each for each in entries if each != BOOT_FOLDER):
        environ["PYTHONPATH"] = path
    if "PATH" in environ:
        environ["PATH"] = os.pathsep.join(each for each in os.get_exec_path(environ) if each != handover.shims)
    return handover
