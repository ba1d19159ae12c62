"""Marking each line of output with the process that wrote it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..core.records.identity import ranges

#: An unfinished line is held back up to this length.
LONGEST_LINE = 4 * 2**20
# Where the label is drawn again: after a carriage return and any erase-line sequences that follow it.
_LINE_START = re.compile(rb"\r(?:\x1b\[2K)*(?!\n)")


class Source(NamedTuple):
    """One stream of one process."""

    role: str
    rank: int
    attempt: int
    stream: str
    label: bytes


def label_of(role: str, ranks: Iterable[int]) -> bytes:
    return f"[{role}:{ranges(sorted(ranks)).replace(' ', '')}] ".encode()


def relabelled(label: bytes, text: bytes) -> bytes:
    """For a terminal, where a progress bar would overwrite its label."""
    return _LINE_START.sub(lambda start: start[0] + label, text) if label else text


def drawn(label: bytes, text: bytes) -> bytes:
    """Lines as they are sent to a terminal."""
    return labelled(label, relabelled(label, text))


def labelled(label: bytes, text: bytes) -> bytes:
    """`text` with the label before each of its lines."""
    if not label or not text:
        return text
    return label + text[:-1].replace(b"\n", b"\n" + label) + text[-1:]
