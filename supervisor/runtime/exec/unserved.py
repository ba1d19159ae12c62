"""Finds the launchers that `exec` did not get to serve, by the variables of their ranks."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ...inside.exec import EXEC_VARIABLE
from ...inside.patching import BOOT_FOLDER
from ...report.wording import commands
from ...system import descendants, procfs
from ...system.procfs import ProcessInfo
from ..processes.member import named

_RANK_VARIABLE, _JOB_VARIABLE = "TORCHELASTIC_ERROR_FILE", "RANKWARDEN_JOB"


class Unserved:
    NONE_SEEN = (
        "no torchrun, torch.distributed.launch or `accelerate launch` was served on this machine, "
        "so the command ran as it would without rankwarden"
    )

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.count = 0
        #: The launchers, and the processes that they have run under.
        self.ancestors: set[tuple[int, int]] = set()
        self._environ = environ
        #: The launchers that were reported, and all under them.
        self._known: set[int] = set()

    def find(self, processes: Sequence[ProcessInfo]) -> Iterator[str]:
        """A warning for each new one. `processes` has parents first."""
        by_pid = {each.pid: each for each in processes}
        self._known &= by_pid.keys()
        for process in processes:
            if process.parent in self._known:
                self._known.add(process.pid)
            elif (launcher := by_pid.get(process.parent)) and self._is_rank(environ := procfs.environment(process.pid)):
                self._known |= {launcher.pid, process.pid}
                if self._is_rank(procfs.environment(launcher.pid)):
                    continue  # A rank has left these behind.
                self.ancestors |= {each.identity for each in descendants.lineage(launcher.pid)}
                self.count += 1
                # A `rankwarden run` in the script needs no serving.
                if environ.get(_JOB_VARIABLE) == self._environ.get(_JOB_VARIABLE):
                    yield f"{commands(named([launcher]))} runs without rankwarden: {_reason(environ)}"

    def _is_rank(self, environ: Mapping[str, str]) -> bool:
        return environ.get(_RANK_VARIABLE) not in (None, self._environ.get(_RANK_VARIABLE))


def _reason(environ: Mapping[str, str]) -> str:
    if EXEC_VARIABLE not in environ:
        return f"the command cleared its environment. Pass on {EXEC_VARIABLE} and PYTHONPATH"
    if BOOT_FOLDER not in map(os.path.normpath, environ.get("PYTHONPATH", "").split(os.pathsep)):
        return "the command replaced PYTHONPATH. Add to it instead, as in PYTHONPATH=src:$PYTHONPATH"
    return (
        "it is not served in a Python before 3.9, under -I, -E or -S, behind another sitecustomize, "
        "by `elastic_launch`, or with a refused line"
    )
