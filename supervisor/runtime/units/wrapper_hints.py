"""Warnings about shell scripts around a rank: one that keeps the probe out, and one that was given to Python."""

import asyncio
import os
import re

from ...core.records import journal as j
from ...core.records.probe_messages import Fact
from ...inside.patching import BOOT_FOLDER
from ...report.wording import commands
from ...system import procfs, wrappers
from ...system.procfs import ProcessInfo
from ..journal import Journal
from ..processes.member import Member, named
from ..warm.eligibility import names_python

#: A wrapper may run for long before it starts Python, so the looks come further apart.
_FIRST_LOOK, _GROWTH, _LONGEST_PAUSE = 0.05, 1.3, 5.0
_NO_PROBE = (
    "{process} runs without the probe, because a wrapper has {cause}. That loses hang detection, stacks, kept state, "
    "the wait for a checkpoint on SIGTERM, and exact blame. To have them back, {cure}; --no-probe ends this warning"
)
_REPLACED = {"cause": "replaced PYTHONPATH", "cure": "add to it instead, as in PYTHONPATH=src:$PYTHONPATH"}
_CLEARED = {"cause": "cleared the environment", "cure": "pass on PYTHONPATH and the RANKWARDEN_ variables"}


class WrapperHints:
    def __init__(self, journal: Journal, wants_probe: bool) -> None:
        self._journal = journal
        self._wants_probe = wants_probe
        self._told: set[str] = set()

    def on_start(self, member: Member) -> None:
        """A role's processes run one command, so its first is enough."""
        is_python = member.launch and names_python(member.launch.argv[0])
        if self._wants_probe and member.role.in_group and member.unit.position == 0 and not is_python:
            self._look_later(member, _FIRST_LOOK, None)

    def on_failure(self, member: Member) -> None:
        """Not sooner, because some files are a shell script and a Python program at once."""
        raised = member.reports.script.raised
        if member.shell_script and re.search(
            r"(Syntax|Indentation|Name)Error", raised.message if raised else member.tail(2)
        ):
            script = member.shell_script
            self._tell(
                "shell script",
                f"{script} is a shell script, and Python was asked to run it. If it calls torchrun or accelerate, use "
                f"`rankwarden exec -- bash {script}`. If each rank is to run it, use `--no-python bash {script}`",
            )

    def _look_later(self, member: Member, pause: float, suspect: ProcessInfo | None) -> None:
        asyncio.get_running_loop().call_later(pause, self._look, member, pause, suspect)

    def _look(self, member: Member, pause: float, suspect: ProcessInfo | None) -> None:
        clients = member.reports.clients
        has_framework = any(Fact.FRAMEWORK in client.facts for client in clients.values())
        if member.tree.status is not None or has_framework or "no probe" in self._told:
            return
        tree = procfs.trees([member.tree.pid], lambda each: each.pid not in clients)
        found = next((each for each in tree if each.pid not in clients and _lacks_probe(each)), None)
        # Seen twice, since a process that is beginning or ending shows no variables.
        if found and suspect and found.identity == suspect.identity:
            why = _REPLACED if "RANKWARDEN_JOB" in procfs.environment(found.pid) else _CLEARED
            self._tell("no probe", _NO_PROBE.format(process=commands(named([found])), **why))
        else:
            self._look_later(member, _FIRST_LOOK if found else min(pause * _GROWTH, _LONGEST_PAUSE), found)

    def _tell(self, subject: str, text: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            self._journal.record(j.Note(text))


def _lacks_probe(process: ProcessInfo) -> bool:
    if not wrappers.is_python(process):
        return False
    path = procfs.environment(process.pid).get("PYTHONPATH", "")
    return BOOT_FOLDER not in map(os.path.normpath, path.split(os.pathsep))
