"""What a failed process has left in its output."""

import itertools
import re

from ...inside.patching import OUR_FOLDER
from ..records.evidence import Raised
from ..records.stacks import format_frames, parse_faulthandler

_LAST_LINES = 20
LONGEST_TRACEBACK = 16 * 1024
_TRACEBACK = "Traceback (most recent call last):"
# torch puts this before each line of a rank's traceback.
_RANK_PREFIX = re.compile(r"^\[rank[0-9]+\]: ?", re.MULTILINE)
# torch follows each C++ error with dozens of these.
_NATIVE_FRAME = re.compile(r"(\[rank[0-9]+\]: ?)?frame #[0-9]+: ")
_WHILE_HANDLING = "\n\nDuring handling of the above exception, another exception occurred:"


def last_lines(text: str) -> tuple[str, ...]:
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n"))
    return tuple(line[:500] for line in shown if line.strip() and not _NATIVE_FRAME.match(line))[-_LAST_LINES:]


def printed_exception(stderr: str, most_lines_after: int = _LAST_LINES) -> Raised | None:
    """The traceback that the output ends in, with whatever follows it. For a process without the probe."""
    blocks = _RANK_PREFIX.sub("", stderr).split(_TRACEBACK)
    for before, block in reversed(list(itertools.pairwise(blocks))):
        if "Exception ignored" in before.rstrip().rpartition("\n")[2]:
            continue
        lines = block.strip("\n").split("\n")
        end = next((number for number, line in enumerate(lines) if not line.startswith(" ")), None)
        # With much output after it, it was an error that the script had handled.
        if end is not None and len(lines) - end <= most_lines_after:
            return Raised(lines[end], "\n".join([_TRACEBACK, *lines])[-LONGEST_TRACEBACK:])
        break
    return None


def first_of_chain(raised: Raised) -> Raised | None:
    """The exception that was being handled when this one was raised."""
    before, found, _ = raised.traceback.partition(_WHILE_HANDLING)
    first = printed_exception(before) if found else None
    return first and Raised(first.message, before, raised.at, uncaught=False)


def crash_stack(dump: str) -> str | None:
    """From faulthandler's report of a crash: the thread that crashed, or the main one if that was a native thread."""
    _, found, report = dump.rpartition("Fatal Python error")
    threads = parse_faulthandler(report) if found else []
    frames = next((frames for crashed, frames in threads if crashed), threads[-1][1] if threads else ())
    frames = tuple(frame for frame in frames if not frame.file.startswith(OUR_FOLDER))
    return f"Python stack (most recent call last):\n{format_frames(frames)}" if frames else None


def missing_module(stderr: str) -> str | None:
    """`python -m` exits 1 for a module that does not exist, and says so in one line."""
    found = re.search(r"\A\S[^\n]*: ((?:No module named|Error while finding module spec)[^\n]*)\n\Z", stderr)
    return found[1] if found else None
