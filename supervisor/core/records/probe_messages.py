"""What a probe can say. `inside/` sends these; `at` is the node's monotonic clock."""

import functools
import operator
import re

import msgspec
from msgspec import Struct

from ..health.progress import Counts
from .stacks import Thread


def _tag(class_name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", class_name).lower()


class Message(Struct, kw_only=True, tag=_tag):
    at: float
    #: The size of the sender's spool. What is in it was said before this.
    spooled: int = 0


class Hello(Message):
    program: bool
    #: False without the probe, where the script has only called one of our functions.
    answers: bool = True
    #: On a new connection, after the script has closed the last one.
    again: bool = False


class Notice(Message):
    """A bare fact, such as `ready` or `unwinding`."""

    what: str


class Raised(Message):
    message: str
    traceback: str
    uncaught: bool


class Exiting(Message):
    code: int | None


class Finalizing(Message):
    code: int | None


class Progress(Message):
    counts: Counts


class LeftGroup(Message):
    collectives: int


class Worker(Message):
    index: int | None


class Segment(Message):
    name: str
    #: None when the process has taken back its promise to remove it.
    inode: int | None


class WorkerWanted(Message):
    """It comes with two sockets; see `inside/pool/process.py`."""

    python: str


class Healed(Message):
    index: int
    pid: int
    how: str


class Watched(Message):
    """It comes with a file for the template: a report of the process's imports."""


class Mismatch(Message):
    """A preloaded library might have loaded differently in a cold process."""

    what: str
    library: str
    #: False if the sender is ending, for the attempt to start again.
    goes_on: bool


class Holding(Message):
    calls: int


class Stacks(Message):
    threads: tuple[Thread, ...]
    owing_workers: tuple[int, ...] = ()
    left_group: bool = False


decode = msgspec.json.Decoder(functools.reduce(operator.or_, Message.__subclasses__())).decode
