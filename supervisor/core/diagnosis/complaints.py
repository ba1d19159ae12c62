"""Whether a process's errors are its own, or only show that another process has failed."""

import re
from typing import NamedTuple, Protocol

from ..records.evidence import Complaint, Raised
from . import traces

_BROKEN_CONNECTION = re.compile(r"\b(Connection\w*Error|BrokenPipeError|EOFError)\b")
_LONGEST_LINE = 2000


class ErrorPatterns(Protocol):
    """The part of a `Framework` that reads error messages."""

    def complaint_in(self, text: str) -> Complaint | None: ...

    def device_fault_in(self, text: str) -> re.Match[str] | None: ...

    def shows_a_watchdog(self, text: str) -> bool: ...

    def lost_workers(self, text: str) -> list[tuple[int, str]]: ...


class Reading(NamedTuple):
    complaint: Complaint | None = None
    #: An error of its own device, which makes what it says about its peers afterwards irrelevant.
    device_fault: str | None = None
    #: A watchdog has ended it without saying why. It does that to the culprit as well as to the victims.
    by_watchdog: bool = False
    #: The exception of its own that it was handling when it raised the complaint.
    earlier: Raised | None = None


def read_exception(raised: Raised, output: str, patterns: ErrorPatterns) -> Reading:
    if (complaint := complaint_of(raised, patterns)) is None:
        return Reading()
    if fault := _first_device_fault(f"{_cut(output)}\n{raised.traceback}", patterns):
        return Reading(device_fault=fault)
    first = traces.first_of_chain(raised)
    return Reading(complaint, earlier=first if first and complaint_of(first, patterns) is None else None)


def read_output(stdout: str, stderr: str, patterns: ErrorPatterns) -> Reading:
    """For a process that has failed with no exception. NCCL writes its warnings to stdout."""
    last, text = "\n".join(traces.last_lines(stderr)[-5:]), _cut(f"{stderr}\n{stdout}")
    if patterns.lost_workers(last):
        return Reading()
    if fault := _first_device_fault(text, patterns):
        return Reading(device_fault=fault)
    if complaint := patterns.complaint_in(text):
        return Reading(complaint)
    if patterns.shows_a_watchdog(text):
        return Reading(Complaint.CONNECTION, by_watchdog=True)
    # Scripts log and survive these all the time, so only the last lines count.
    return Reading(Complaint.CONNECTION if _BROKEN_CONNECTION.search(last) else None)


def complaint_of(raised: Raised, patterns: ErrorPatterns) -> Complaint | None:
    text = "\n".join(line for line in raised.traceback.split("\n") if not line.startswith(" ")) or raised.message
    if patterns.lost_workers(text):
        return None
    return patterns.complaint_in(text) or (Complaint.CONNECTION if _BROKEN_CONNECTION.search(text) else None)


def _first_device_fault(text: str, patterns: ErrorPatterns) -> str | None:
    fault = patterns.device_fault_in(text)
    return fault[0].strip() if fault and not patterns.complaint_in(text[: fault.start()]) else None


def _cut(text: str) -> str:
    """The patterns take time with the square of a line's length."""
    return "\n".join(line[:_LONGEST_LINE] for line in text.splitlines())
