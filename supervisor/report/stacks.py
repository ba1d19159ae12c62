"""Stacks for people, with equal ones folded together."""

import re
from collections.abc import Iterable, Sequence

from ..core.records.journal_format import FoldedStack, StackOwner
from ..core.records.stacks import Snapshot, format_frames
from .source_code import with_source
from .wording import Entry, several


def fold(snapshots: Iterable[Snapshot], main_only: bool = False) -> list[FoldedStack]:
    """One entry for each distinct stack, the rarest first."""
    holders: dict[tuple[str, str], list[StackOwner]] = {}
    for each in snapshots:
        process = StackOwner(role=each.unit.role, rank=each.rank, pid=each.pid)
        what = "" if each.is_program else "helper" if each.worker is None else "DataLoader worker"
        notes = [what, each.state * (each.state != "running"), "holding the GIL" * each.holds_gil]
        for thread in each.threads[: 1 if main_only else None] or [None]:
            name = re.sub(r"-[0-9]+", "", thread.name) if thread and thread.name != "MainThread" else ""
            stack = format_frames(thread.frames) if thread else "  (no answer)\n"
            holders.setdefault((", ".join(filter(None, [*notes, name])), stack), []).append(process)
    ordered = sorted(holders.items(), key=lambda item: (bool(item[0][0]), len(item[1])))
    return [{"processes": processes, "note": note, "stack": stack} for (note, stack), processes in ordered]


def show(folded: Sequence[FoldedStack], roles: Sequence[Entry], innermost: int | None = None) -> str:
    """Most recent call last, as in a traceback."""
    blocks = []
    for entry in folded:
        pids = sorted({process["pid"] for process in entry["processes"]})
        about = filter(None, [entry["note"], f"pid {pids[0]}" if len(pids) == 1 else f"{len(pids)} processes"])
        frames = entry["stack"].splitlines(keepends=True)
        if innermost and len(frames) > innermost + 2:
            frames = [frames[0], "  ...\n", *frames[-innermost:]]
        blocks.append(f"{several(entry['processes'], roles)} ({', '.join(about)}):\n{with_source(''.join(frames))}")
    return "".join(blocks).rstrip("\n")
