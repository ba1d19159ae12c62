"""Gathering what is known about each member after a failure, for `core.blame` to weigh."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection

from msgspec.structs import replace

from ..core import blame
from ..core.actions import Judge
from ..core.blame import CannotStart, Evidence, Raised
from ..core.outcome import Culprit, Verdict
from ..frameworks.base import Framework
from ..plan.model import Kind, OnFailure
from ..system.ports import is_taken
from .member import Member
from .run import host_name

_LAST_LINES = 20
_LONGEST_ERROR_FILE = 2**20
_LONGEST_TRACEBACK = 16 * 1024
_TRACEBACK = "Traceback (most recent call last):"
# torch puts this before each line of a rank's traceback.
_RANK_PREFIX = re.compile(r"^\[rank[0-9]+\]: ?", re.MULTILINE)
_ADDRESS_IN_USE = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)


def judge(request: Judge, members: Collection[Member], framework: Framework, free_port: int | None) -> Verdict:
    # A member that came back by itself, or whose failures are ignored, did not bring the group down.
    harmless = (OnFailure.IGNORE, OnFailure.RESTART_SELF)
    members = [m for m in members if m.unit == request.suspect or m.role.on_failure not in harmless]
    evidence = [_evidence(member, framework) for member in members]
    verdict = blame.judge(evidence, request.suspect, request.timed_out, host_name())
    return replace(verdict, lost_port=free_port is not None and _lost_port(members, free_port))


def _evidence(member: Member, framework: Framework) -> Evidence:
    tree, stderr = member.tree, member.tail(2)
    raised = _recorded(member.error_file) or (_printed(stderr) if tree.status == 1 else None)
    last_lines = _last_lines(stderr if stderr and member.ready else f"{member.tail(1)}\n{stderr}")
    return Evidence(
        unit=member.unit,
        rank=member.rank,
        pid=tree.pid or None,
        is_rank=member.role.kind is Kind.RANK,
        status=tree.status,
        exited_at=tree.exited_at,
        signalled_at=tree.signalled_at,
        cannot_start=member.cannot_start or _missing_module(member, stderr),
        raised=raised,
        lost_peer=framework.is_peer_error(raised.message if raised else "\n".join(last_lines[-5:])),
        was_ready=member.ready,
        obstacle=member.readiness.obstacle if member.readiness else None,
        last_lines=last_lines,
    )


def _last_lines(text: str) -> tuple[str, ...]:
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n"))
    return tuple(line[:500] for line in shown if line.strip())[-_LAST_LINES:]


def _recorded(error_file: str) -> Raised | None:
    """What `@record` wrote, in its nested or its flat form. The job wrote it, so it may be anything."""
    try:
        with open(error_file, "rb") as file:
            message = json.loads(file.read(_LONGEST_ERROR_FILE))["message"]
        if isinstance(message, str):
            return Raised(message[:_LONGEST_TRACEBACK], "")
        stack = str(message.get("extraInfo", {}).get("py_callstack", ""))
        return Raised(str(message["message"])[:_LONGEST_TRACEBACK], stack[-_LONGEST_TRACEBACK:])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _printed(stderr: str) -> Raised | None:
    """The traceback that the output ends in, if it does."""
    blocks = _RANK_PREFIX.sub("", stderr).split(_TRACEBACK)
    for before, block in reversed(list(itertools.pairwise(blocks))):
        if "Exception ignored" in before.rstrip().rpartition("\n")[2]:
            continue
        lines = block.strip("\n").split("\n")
        end = next((number for number, line in enumerate(lines) if not line.startswith(" ")), None)
        # With much output after it, it was an error that the script had handled.
        if end is not None and len(lines) - end <= _LAST_LINES:
            return Raised(lines[end], "\n".join([_TRACEBACK, *lines[: end + 1]])[-_LONGEST_TRACEBACK:])
        break
    return None


def _missing_module(member: Member, stderr: str) -> CannotStart | None:
    """`python -m` exits 1 for a module that does not exist, and says so in one line."""
    if "-m" in member.role.command[1:3] and member.tree.status == 1:
        found = re.search(r"\A\S[^\n]*: ((?:No module named|Error while finding module spec)[^\n]*)\n\Z", stderr)
        return CannotStart(f"cannot run the module: {found[1]}", 127) if found else None
    return None


def _lost_port(members: Collection[Member], port: int) -> bool:
    complaints = [line for member in members for line in member.tail(2).split("\n") if _ADDRESS_IN_USE.search(line)]
    return bool(complaints) and (any(re.search(rf"\b{port}\b", line) for line in complaints) or is_taken(port))


def pass_on_error_file(culprit: Culprit, failed_at: float) -> None:
    """Leave the root cause where whatever launched us has asked for it, as torchrun does."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": culprit.traceback or "", "timestamp": str(int(failed_at))}
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump(
                {"message": {"message": culprit.message, "errorCode": culprit.exit_code, "extraInfo": extra}},
                file,
            )
