"""A process's `torch.distributed` groups: joining them, counting their collectives, and leaving them.

It reads torch's own counters, so no collective is wrapped or slowed.
"""

from __future__ import annotations

import os

from . import channel, destructors, hidden_errors, listener, progress, stacks, teardown, unfinished
from .compat.cpython.frames import get_frame
from .compat.cpython.threads import get_ident
from .compat.torch import distributed, recorder
from .patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import FrameType
    from typing import Any

#: The methods of ProcessGroup that not all members call equally often.
_TRANSFER_METHODS = ("send", "recv", "recv_anysource", "monitored_barrier")
#: A group whose ranks take more ranges than this to list is left out of the counts.
_MOST_RANGES = 64
_MOST_GROUPS = 200
#: Seconds for destroying the groups after a failure, when the peers that it may wait for will not come.
_DESTROY_LIMIT = 1.0


class ProcessGroups:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._owner = 0
        self._rank: int | None = None
        #: The size of the world that `init_process_group` is forming now, or 0 if that is not known.
        self._joining: int | None = None
        self._counts: dict[str, int] = {}
        self._members: dict[str, Sequence[int]] = {}
        self._ranges: dict[str, list[tuple[int, int, int]]] = {}
        self._with_transfers: set[str] = set()
        #: The group of the main thread's latest transfer, and its peer as a global rank or as one in that group.
        self._latest_transfer: tuple[str, int | None, int | None] | None = None
        self._earlier_count = 0
        self._world_count = 0
        self._left = False
        self._patch_functions()
        for name in _TRANSFER_METHODS:
            if name in vars(c10d.ProcessGroup):
                watched = _WatchedMethod(vars(c10d.ProcessGroup)[name], self._on_transfer)
                try_call(setattr, c10d.ProcessGroup, name, watched)
        progress.sources.append(self._progress)
        stacks.details.append(lambda: {"left_group": self._left})
        stacks.wait_details.append(self._waits)
        hidden_errors.before_exit_at_once.append(self._leave)
        teardown.steps["rpc"].append(self._destroy)

    def _patch_functions(self) -> None:
        c10d = self._c10d
        set_default = getattr(c10d, distributed.SET_DEFAULT_GROUP)
        join, destroy = c10d.init_process_group, c10d.destroy_process_group

        def update_default(group: object) -> None:
            try_call(self._on_new_default, group)
            set_default(group)

        def init_process_group(*arguments: object, **keywords: object) -> object:
            try_call(self._before_joining, dict(zip(distributed.JOIN_PARAMETERS, arguments), **keywords))
            try:
                return join(*arguments, **keywords)
            finally:
                self._joining = None
                # If it is killed before the next tick, the supervisor still knows its place in the group.
                try_call(progress.report)

        def destroy_process_group(*arguments: object, **keywords: object) -> object:
            # On NCCL the call can block, so the supervisor is told before it.
            try_call(self._before_destroying, *arguments, *keywords.values())
            return destroy(*arguments, **keywords)

        replace(c10d, distributed.SET_DEFAULT_GROUP, update_default)
        replace(c10d, "init_process_group", init_process_group)
        replace(c10d, "destroy_process_group", destroy_process_group)

    def _before_joining(self, given: dict[str, Any]) -> None:
        self._joining = 0
        if not self._owner and channel.descriptor() is not None:
            try_call(recorder.start_recorders)
        if "world_size=" not in str(given.get("init_method")):
            size = int(given.get("world_size", -1))
            self._joining = size if size > 0 else int(os.environ["WORLD_SIZE"])

    def _before_destroying(self, group: object = None) -> None:
        world = distributed.default_group(self._c10d)
        if world is not None and (group is None or group is world):
            hidden_errors.report_handled()
            self._leave()
        elif self._owner == os.getpid():
            # A subgroup's count cannot be read afterwards, and a member with a stale one seems to have left early.
            progress.report()

    def _on_transfer(self, group: Any, caller: FrameType) -> None:
        self._with_transfers.add(name := group.group_name)
        if get_ident() == stacks.main_thread:
            self._latest_transfer = name, *distributed.peer_of_transfer(caller)

    def _leave(self) -> None:
        if self._owner == os.getpid() and not self._left:
            progress.report()
            self._left = True
            channel.send("left_group", collectives=self._world_count)

    def _on_new_default(self, group: Any) -> None:
        if group is None:
            self._leave()
            return
        progress.report()
        self._earlier_count += sum(self._counts.values())
        self._counts, self._members, self._ranges, self._world_count = {}, {}, {}, 0
        self._with_transfers, self._latest_transfer = set(), None
        self._owner, self._rank, self._left, self._joining = os.getpid(), group.rank(), False, None
        channel.notice("joined_group")
        progress.send_again()
        listener.start()

    def _progress(self) -> dict[str, object]:
        if self._owner != os.getpid():
            return {} if self._joining is None else {"joining": self._joining}
        world = distributed.default_group(self._c10d)
        for group, name in distributed.named_groups(self._c10d) if world is not None else ():
            try:
                self._read_count(group, name)
                if name not in self._members:
                    self._members[name] = self._c10d.get_process_group_ranks(group)
                    self._ranges[name] = _as_ranges(self._members[name])
            except (RuntimeError, AttributeError, KeyError, ValueError):
                continue  # Not every back end counts, and the script may be making or destroying this group.
            if group is world:
                self._world_count = self._counts[name]
        counts = self._counts.copy()
        return {
            "collectives": self._earlier_count + sum(counts.values()),
            "world_collectives": self._world_count,
            "joining": self._joining,
            "group_rank": self._rank,
            "groups": [
                (name, ranges, counts.get(name, 0), name in self._with_transfers)
                for name, ranges in self._ranges.copy().items()
                if len(ranges) <= _MOST_RANGES
            ][:_MOST_GROUPS],
        }

    def _read_count(self, group: Any, name: str) -> None:
        before, begun = self._counts.get(name), distributed.collectives_begun(group)
        # torch releases the GIL in that call, so the other thread may have read a later count, which may be the last.
        self._counts[name] = begun if self._counts.get(name) == before else max(begun, self._counts.get(name, 0))

    def _waits(self) -> dict[str, object]:
        if self._owner != os.getpid():
            return {}
        progress.report()
        found: dict[str, object] = {}
        if self._latest_transfer:
            name, peer, peer_in_group = self._latest_transfer
            found["latest_peer"] = peer if peer_in_group is None else self._members[name][peer_in_group]
        # The entry of a transfer that a CUDA graph has captured can point to events that no longer exist.
        if not (self._with_transfers and progress.replays):
            found["unfinished"] = unfinished.read(self._members.copy(), bool(self._with_transfers))
        return found

    def _destroy(self) -> None:
        """A gloo group that outlives Python can abort the process. Others can block here, so they are left alone."""
        c10d = self._c10d
        if self._owner != os.getpid() or not c10d.is_initialized() or teardown.is_needed_by(destructors.may_use_groups):
            return
        configs = ",".join(c10d.get_backend_config(group) for group, _ in distributed.named_groups(c10d))
        if all(each.endswith("gloo") for each in configs.split(",")):
            teardown.run_with_timeout(c10d.destroy_process_group, _DESTROY_LIMIT if teardown.has_failed() else None)
        else:
            self._leave()


class _WatchedMethod:
    """Tells on which groups a method is used. It returns torch's own method, so nothing is added to the call."""

    def __init__(self, method: Any, on_use: Callable[[Any, FrameType], None]) -> None:
        self._method = method
        self._on_use = on_use

    def __get__(self, group: Any, kind: type | None = None) -> object:
        if group is not None:
            try_call(self._on_use, group, get_frame().f_back)
        return self._method.__get__(group, kind)


def _as_ranges(ranks: Sequence[int]) -> list[tuple[int, int, int]]:
    """The arguments of each `range`. The groups of a device mesh take one each."""
    ranges: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        start, stop, step = ranges[-1] if ranges else (0, 0, 0)
        if ranges and (stop == start + 1 or rank == stop - 1 + step):
            ranges[-1] = start, rank + 1, rank - stop + 1
        else:
            ranges.append((rank, rank + 1, 1))
    return ranges
