"""The slots that this node holds: two for each of its own ranks, and two for each rank that it has a copy of."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable

from ...core.state.choice import Holding
from ...inside.state.slot_format import Key, clear_head, read_head


class Slot:
    """A file in memory, which the kernel frees when the job's last process has gone."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("rankwarden-state")

    @property
    def key(self) -> Key | None:
        head = read_head(self.descriptor)
        return head and head.key

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def clear(self) -> None:
        if self.key:
            clear_head(self.descriptor)

    def lend(self) -> int:
        """A descriptor for a thread, which closes it. The slot may be dropped meanwhile."""
        return os.dup(self.descriptor)


class Pool:
    def __init__(self) -> None:
        #: How many ranks the job had when these slots were written.
        self.world = 0
        self._slots: dict[int, tuple[Slot, Slot]] = {}

    @property
    def ranks(self) -> list[int]:
        return list(self._slots)

    def slots_of(self, rank: int) -> tuple[Slot, Slot]:
        if rank not in self._slots:
            first = Slot()
            try:
                self._slots[rank] = first, Slot()
            except OSError:
                os.close(first.descriptor)
                raise
        return self._slots[rank]

    def find(self, rank: int, key: Key) -> Slot | None:
        return next((each for each in self._slots.get(rank, ()) if each.key == key), None)

    def slot_beside(self, rank: int, key: Key | None) -> Slot:
        """The one to overwrite, which leaves `key` alone."""
        return min(self.slots_of(rank), key=lambda each: (bool(key) and each.key == key, each.key or ()))

    def holdings(self) -> list[Holding]:
        ranks = defaultdict(list)
        for rank, slots in self._slots.items():
            for key in filter(None, (each.key for each in slots)):
                ranks[key].append(rank)
        return [Holding(key=key, world=self.world, ranks=tuple(each)) for key, each in ranks.items()]

    def clear_all_but(self, key: Key | None) -> None:
        for slots in self._slots.values():
            for slot in slots:
                if slot.key != key:
                    slot.clear()

    def drop(self, ranks: Iterable[int]) -> None:
        """On a thread, since freeing gigabytes takes a while."""
        for slot in [each for rank in ranks for each in self._slots.pop(rank, ())]:
            asyncio.get_running_loop().run_in_executor(None, os.close, slot.descriptor)

    @property
    def size(self) -> int:
        return sum(each.size for slots in self._slots.values() for each in slots)
