"""Moving kept state between the pool and `--state-dir`, without blocking the loop."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from pathlib import Path

from ...core.state.choice import Holding
from ...inside.state.slot_format import Key
from ..processes.retrying import retrying
from . import folder
from .folder import StateFolder
from .pool import Pool

#: How long a disk may take or give no byte.
STALL_LIMIT = 300.0


class Disk:
    def __init__(self, root: Path, pool: Pool) -> None:
        self.folder = StateFolder(root)
        #: When some read or write last moved on.
        self.progressed_at = 0.0
        self._pool = pool
        self._listing: asyncio.Future[list[Holding]] | None = None

    async def holdings(self) -> list[Holding]:
        """As the job first found them, since it writes only as it ends."""
        self._listing = self._listing or asyncio.ensure_future(self._list())
        try:
            return await asyncio.shield(self._listing)
        except OSError:
            self._listing = None
            raise

    async def _list(self) -> list[Holding]:
        return await retrying(lambda: asyncio.to_thread(self.folder.holdings))

    async def load(self, rank: int, key: Key, has_room: Callable[[int], bool]) -> None:
        """Raises OSError or Damaged. The rank's slots must hold nothing that is still needed."""
        path, slot = self.folder.file_of(key, rank, self._pool.world), self._pool.slot_beside(rank, None)
        slot.clear()
        arguments = path, key, slot.lend(), has_room, self._note_progress
        try:
            await self.unless_stalled(asyncio.get_running_loop().run_in_executor(None, folder.read, *arguments))
        except BaseException:
            # The thread may still write to it.
            self._pool.drop([rank])
            raise

    async def unless_stalled(self, work: Awaitable[None]) -> None:
        """For work that the ranks are waiting for."""
        self._note_progress()
        running = asyncio.ensure_future(work)
        try:
            while not running.done():
                if (left := self.progressed_at + STALL_LIMIT - time.monotonic()) <= 0:
                    raise OSError("the disk has stalled")
                await asyncio.wait([running], timeout=left)
        finally:
            running.cancel()
        running.result()

    async def write(self, key: Key, ranks: Iterable[int], prefix: str = "") -> None:
        """The parts of `key` that the pool has. Raises OSError or Overwritten, once every write has ended."""
        self._note_progress()
        held = [rank for rank in ranks if self._pool.find(rank, key)]
        writes = [retrying(functools.partial(self._write_part, key, rank, prefix)) for rank in held]
        for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise error

    async def _write_part(self, key: Key, rank: int, prefix: str) -> None:
        if (slot := self._pool.find(rank, key)) is None:
            raise folder.Overwritten
        arguments = slot.lend(), key, self.folder.file_of(key, rank, self._pool.world, prefix), self._note_progress
        await asyncio.get_running_loop().run_in_executor(None, folder.write, *arguments)

    def _note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    async def remove_older(self, written: Collection[Key], resumed: Key | None) -> None:
        """Only what is older than a step that is known to be whole. On disks of their own, nodes cannot see that."""
        listed = await self._list()
        whole = {each.key for each in listed if len(each.ranks) == each.world}
        if newest := max([*whole.intersection(written), *filter(None, [resumed])], default=None):
            # `resumed` may have been whole only in memory, and a node that leaves writes only its own part.
            spared = max((key for key in whole if key.lineage == newest.lineage), default=None)
            await self._remove(lambda key: key.lineage == newest.lineage and key < newest and key != spared)

    async def remove_lineage(self, lineage: int) -> None:
        await self._remove(lambda key: key.lineage == lineage)

    async def _remove(self, is_unwanted: Callable[[Key], bool]) -> None:
        await retrying(lambda: asyncio.to_thread(self.folder.remove, is_unwanted))
