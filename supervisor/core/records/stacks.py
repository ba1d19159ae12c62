"""Python stacks, and what they show about a process."""

import re

from msgspec import Struct

from .collectives import Unfinished
from .identity import UnitId


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str


class Thread(Struct, frozen=True):
    name: str
    #: Outermost first.
    frames: tuple[Frame, ...]


class Handling(Struct, frozen=True):
    """An exception that a main thread is handling."""

    message: str
    traceback: str
    #: The thread is in a `finally` block or an `__exit__`, so the exception has not been caught.
    propagates: bool = False


class Snapshot(Struct, frozen=True, kw_only=True):
    """One Python process at one moment."""

    unit: UnitId
    rank: int
    pid: int
    #: Set for a process on another node.
    host: str | None = None
    #: The unit's own program, and not a helper or a worker of it.
    is_program: bool
    #: Its index, if it is a DataLoader worker.
    worker: int | None = None
    #: The main thread first. Empty if the process did not answer.
    threads: tuple[Thread, ...] = ()
    #: Or `paused` (by a signal), `traced` (by a debugger) or `in the kernel`.
    state: str = "running"
    holds_gil: bool = False
    #: The pids of the DataLoader workers whose batch it waits for.
    owing_workers: tuple[int, ...] = ()
    left_group: bool = False
    handling: Handling | None = None
    # The rest is set only if the process was asked what it waits for. `RankState` describes these.
    line_names: tuple[str, ...] = ()
    unfinished: tuple[Unfinished, ...] | None = None
    latest_peer: int | None = None
    native_for: float = 0.0

    @property
    def main(self) -> tuple[Frame, ...]:
        return self.threads[0].frames if self.threads else ()

    @property
    def is_in_debugger(self) -> bool:
        frames = (frame for thread in self.threads for frame in thread.frames)
        return self.state == "traced" or any(_DEBUGGER.search(f"{each.file}:{each.function}") for each in frames)

    @property
    def awaits_loader(self) -> bool:
        return any(frame.file.endswith("/data/dataloader.py") and "get_data" in frame.function for frame in self.main)


_DEBUGGER = re.compile(r"/[pb]db\.py:|/pudb/|:_?do_wait_suspend$|debugpy/.*:wait_for_client$|/code\.py:interact$")


def format_frames(frames: tuple[Frame, ...]) -> str:
    return "".join(f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in frames)


def parse_faulthandler(text: str) -> list[tuple[bool, tuple[Frame, ...]]]:
    """Each thread of a dump in its order, the main one last, with whether it is the one that took the signal."""
    threads = []
    for heading, body in re.findall(
        r"^(Current thread|Thread|Stack).*most recent call first.*\n((?:  .*\n?)*)", text, re.M
    ):
        found = re.findall(r'File "(.*)", line ([0-9]+|\?+) in (.*)', body)
        frames = (Frame(file, int(line) if line.isdigit() else 0, function) for file, line, function in found[::-1])
        threads.append((heading != "Thread", tuple(frames)))
    return threads
