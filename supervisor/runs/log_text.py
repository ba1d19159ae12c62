"""The bytes that `logs` prints for the lines that were read."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from .folding import Folding, Lines
from .labels import drawn, labelled
from .log_lines import Piece
from .time_index import SECOND

_UNKNOWN = b"unknown".ljust(len("2026-01-31T12:00:00.000+00:00 "))


def as_text(pieces: Iterable[Piece | None], timestamps: bool) -> Iterator[bytes | None]:
    for piece in pieces:
        if piece:
            yield labelled(_stamp(piece.time) + piece.source.label if timestamps else piece.source.label, piece.text)
        else:
            yield None


def for_a_terminal(pieces: Iterable[Piece | None], timestamps: bool) -> Iterator[bytes | None]:
    def draw(shown: list[Lines]) -> bytes:
        return b"".join(drawn(each.stamp + each.label, each.text) for each in shown)

    # Lines are folded by their own times, so that what ranks printed hours apart stays apart.
    folding, now = Folding(), 0.0
    for piece in pieces:
        if piece:
            before, now = now, piece.time / SECOND if piece.time > 0 else now
            yield draw(folding.flush(before) if now < before - 1 else folding.tick(now))
            lines = Lines(piece.source.label, piece.text, _stamp(piece.time) if timestamps else b"")
            # With no label there is only one process.
            may_fold = piece.source.label and piece.text.endswith(b"\n")
            yield draw(folding.add(lines, piece.source if may_fold else None, now))
        else:
            yield draw(folding.tick(now := time.time()))
            yield None
    yield draw(folding.flush(now))


def noting_unknown_times(pieces: Iterable[Piece | None], on_first: Callable[[], None]) -> Iterator[Piece | None]:
    rest = iter(pieces)
    for piece in rest:
        if piece and piece.time < 0:
            on_first()
            yield piece
            break
        yield piece
    yield from rest


def _stamp(moment: int) -> bytes:
    return _UNKNOWN if moment < 0 else _stamp_format(moment // SECOND) % (moment % SECOND // 1000)


@functools.lru_cache(maxsize=16)
def _stamp_format(second: int) -> bytes:
    text = datetime.fromtimestamp(second).astimezone().isoformat()
    return f"{text[:19]}.%03d{text[19:]} ".encode()
