"""A rank's figures as text, for `status` and `report`."""

from collections.abc import Callable, Iterable, Sequence

from .wording import Entry

#: A column's heading, the key of its figure, and how to write that.
Column = tuple[str, str, Callable[[float], str]]


def size(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def percent(value: float) -> str:
    return f"{value:.0f}%"


def _rate(steps: float) -> str:
    if 0 < steps < 1:
        return f"{1 / steps:,.1f} s/step"
    return f"{steps:,.{0 if steps >= 100 or not steps else 1}f}/s"


PACE: Sequence[Column] = (("RATE", "rate", _rate), ("WAITED", "waited", lambda share: percent(100 * share)))
GPU: Sequence[Column] = (("GPU", "gpu", percent), ("GPU MEMORY", "gpu_memory", size))


def known(columns: Iterable[Column], rows: Sequence[Entry]) -> list[Column]:
    """Those for which some row has a figure."""
    return [column for column in columns if any(row.get(column[1]) is not None for row in rows)]


def figures(columns: Iterable[Column], row: Entry) -> list[str]:
    return ["" if row.get(key) is None else write(row[key]) for _, key, write in columns]
