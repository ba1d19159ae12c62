"""Moving kept state between the pool and `--state-dir`, without blocking the loop."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ...core.state.choice import Holding
from ...inside.state.slot_format import Key
from . import folder
from .folder import StateFolder
from .pool import Pool


class Disk:
    def __init__(self, root: Path, pool: Pool) -> None:
        self.folder = StateFolder(root)
        #: When some write last moved on.
        self.progressed_at = 0.0
        self._pool = pool
        self._loads: list[asyncio.Future[None]] = []
        self._listing: asyncio.Future[list[Holding]] | None = None

    async def holdings(self) -> list[Holding]:
        """As the job first found them, since it writes only as it ends. Afterwards no thread writes to the pool."""
        self._listing = self._listing or asyncio.get_running_loop().run_in_executor(None, self.folder.holdings)
        while self._loads:
            await asyncio.wait([self._loads[-1]])
            self._loads.pop().exception()
        return await asyncio.shield(self._listing)

    async def load(self, rank: int, key: Key, has_room: Callable[[int], bool]) -> None:
        """Raises OSError or Damaged."""
        path, slot = self.folder.file_of(key, rank, self._pool.world), self._pool.slot_beside(rank, None)
        slot.clear()
        loading = asyncio.get_running_loop().run_in_executor(None, folder.read, path, key, slot.lend(), has_room)
        self._loads.append(loading)
        await asyncio.shield(loading)

    async def write(self, key: Key, ranks: Iterable[int], prefix: str = "") -> None:
        """The parts of `key` that the pool has. Raises OSError or Overwritten, once every write has ended."""
        loop, world = asyncio.get_running_loop(), self._pool.world
        self._note_progress()
        writes = [
            loop.run_in_executor(
                None, folder.write, slot.lend(), key, self.folder.file_of(key, rank, world, prefix), self._note_progress
            )
            for rank in ranks
            if (slot := self._pool.find(rank, key))
        ]
        for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise error

    def _note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    async def remove_older(self, written: Collection[Key], resumed: Key | None) -> None:
        """Only what is older than a step that is known to be whole. On disks of their own, nodes cannot see that."""
        listed = await asyncio.to_thread(self.folder.holdings)
        whole = [each.key for each in listed if each.key in written and len(each.ranks) == each.world]
        if newest := max([*whole, *filter(None, [resumed])], default=None):
            await asyncio.to_thread(self.folder.remove, lambda key: key.lineage == newest.lineage and key < newest)

    async def remove_lineage(self, lineage: int) -> None:
        await asyncio.to_thread(self.folder.remove, lambda key: key.lineage == lineage)
