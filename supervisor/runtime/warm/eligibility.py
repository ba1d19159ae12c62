"""Whether a command can be started from a template."""

import os
import re

from msgspec import Struct

from ...system.shortage import is_shortage
from ...system.spawn import Launch

#: Stands for the command's arguments among the names of variables that differ between processes.
ARGUMENTS = "="
_HARMLESS_FLAG = re.compile(r"-[uOBbsq]+|-[XW].+")
_AFFINITY_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Cold(Exception):
    """Why a process has to start cold. `quiet` if the user need not be told."""

    def __init__(self, reason: str, quiet: bool = False) -> None:
        super().__init__(reason)
        self.quiet = quiet


class PythonCommand(Struct, frozen=True):
    #: Up to and including the script or module.
    head: tuple[str, ...]
    script: str | None = None
    module: str | None = None


def names_python(program: str) -> bool:
    return re.fullmatch(r"python[0-9.]*t?", os.path.basename(program)) is not None


def python_command(launch: Launch) -> PythonCommand:
    program, *words = launch.argv
    if not names_python(program):
        raise Cold("the command is not Python", quiet=True)
    folders = [launch.cwd or ""] if "/" in program else os.get_exec_path(launch.env)
    found = next(filter(_is_program, (os.path.join(folder, program) for folder in folders)), None)
    if found is None:
        raise Cold(f"there is no {program}", quiet=True)
    if not _is_binary(found):
        raise Cold(f"{found} is a wrapper, which may treat each rank differently")
    if launch.cpus and ("OMP_NUM_THREADS" not in launch.env or any(name in launch.env for name in _AFFINITY_VARIABLES)):
        raise Cold("libraries size and place their threads by the CPUs that --numa-binding gives each rank")
    position = 0
    while position < len(words) and (_HARMLESS_FLAG.fullmatch(words[position]) or words[position] in ("-X", "-W")):
        position += 1 + (words[position] in ("-X", "-W"))
    match words[position : position + 2]:
        case ["-m", module]:
            return PythonCommand((program, *words[: position + 2]), module=module)
        case [script, *_] if os.path.isdir(os.path.join(launch.cwd or "", script)) or script.endswith((".zip", ".pyz")):
            raise Cold(f"{script} is no single file", quiet=True)
        case [script, *_] if not script.startswith("-"):
            return PythonCommand((program, *words[: position + 1]), script=script)
        case [flag, *_] if flag != "-c":
            raise Cold(f"Python is run with {flag}")
    raise Cold("the command names no script or module", quiet=True)


def _is_program(path: str) -> bool:
    # shutil.which asks with the real ids, and so ignores capabilities that exec would honour.
    return os.path.isfile(path) and os.access(path, os.X_OK, effective_ids=True)


def _is_binary(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError as error:
        if is_shortage(error):
            raise
        return False
