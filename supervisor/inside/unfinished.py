"""The collectives, sends and receives that this process has begun and not finished."""

from __future__ import annotations

import math
import re

from .compat.torch import recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from typing import Any

_MOST = 64
#: As in `nccl:send 0->1`, `nccl:recv 1<-0` and `gloo:all_reduce`. The numbers are ranks within the group.
_NAME = re.compile(r"(?:(\w+):)?(\w*)(?: [0-9]+(?:->|<-)([0-9]+))?")
#: Every member gives these a tensor of the same size.
_SAME_SIZE = ("all_reduce", "broadcast")

#: By recorder: the counts at which its entries were last read, and what they showed.
_last_read: dict[object, tuple[object, list[dict[str, object]]]] = {}


def read(members: Mapping[str, Sequence[int]], may_have_transfers: bool) -> list[dict[str, object]] | None:
    """None if no recorder is on. `members` has each group's global ranks, by its name."""
    found: list[dict[str, object]] = []
    is_on = False
    for dump in recorder.recorders():
        counts = recorder.read_recorder(dump, entries=False).get("pg_status")
        if counts == {}:
            continue
        # NCCL numbers transfers apart from collectives, but keeps one pair of counts for both.
        counts_suffice = counts is not None and not may_have_transfers
        if counts_suffice and all(
            each["last_enqueued_collective"] == each["last_completed_collective"] for each in counts.values()
        ):
            is_on = True
            continue
        if not counts_suffice or _last_read.get(dump, (None,))[0] != counts:
            entries = recorder.read_recorder(dump, entries=True).get("entries")
            if not entries:
                continue
            _last_read[dump] = counts, among(entries, members)
        found, is_on = found + _last_read[dump][1], True
    return found if is_on else None


def among(entries: Sequence[Any], members: Mapping[str, Sequence[int]]) -> list[dict[str, object]]:
    """From a recorder's entries: each group's oldest unfinished collective, and its transfers with each peer."""
    # The recorder keeps the entries of groups that have been destroyed, and later groups take their names again.
    latest = {each["process_group"][0]: each["pg_id"] for each in entries}
    living = {(name, number) for name, number in latest.items() if name in members}
    entries = [each for each in entries if (each["process_group"][0], each["pg_id"]) in living]
    # Only a batch's own entry, which follows those of its operations, is ever marked as finished.
    finished = {_identity(each) for each in entries if each.get("retired") or each.get("state") == "completed"}
    found: dict[object, dict[str, object]] = {}
    seen = set()
    for entry in entries:
        group, is_transfer, identity = entry["process_group"][0], bool(entry.get("is_p2p")), _identity(entry)
        if identity in finished or not (parts := _NAME.match(entry["profiling_name"])):
            continue
        backend, name, peer = parts.groups()
        if name == "coalesced" and identity in seen:
            continue
        seen.add(identity)
        name = "barrier" if "barrier" in name else name.strip("_")
        found.setdefault(
            (group, is_transfer, peer),
            {
                "group": group,
                "number": entry["p2p_seq_id" if is_transfer else "collective_seq_id"],
                "name": name,
                "backend": backend or "",
                "is_transfer": is_transfer,
                "peer": None if peer is None else members[group][int(peer)],
                "elements": _elements(entry["input_sizes"]) if name in _SAME_SIZE else None,
            },
        )
    return list(found.values())[:_MOST]


def _identity(entry: Any) -> tuple[str, int, int]:
    """Equal for the entries of one batch. `is_p2p` is not: it is false in the own entry of a batch of transfers."""
    return entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]


def _elements(sizes: Iterable[Iterable[int]]) -> int:
    return sum(map(math.prod, sizes))
