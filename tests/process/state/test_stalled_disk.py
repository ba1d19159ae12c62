"""A `--state-dir` that stops answering. A pipe with no writer stands in for its file."""

import asyncio
import os

import pytest

from rankwarden.inside.state.slot_format import Key
from rankwarden.runtime.state import disk
from rankwarden.runtime.state.pool import Pool


def test_a_read_that_stalls_is_given_up_and_can_spoil_no_slot_later(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "STALL_LIMIT", 0.05)
    pool, key = Pool(), Key(1, 5, 1)
    stalled = disk.Disk(tmp_path, pool)
    (file := stalled.folder.file_of(key, 0, pool.world)).parent.mkdir()
    os.mkfifo(file)

    async def load():
        try:
            with pytest.raises(OSError, match="has stalled"):
                await asyncio.wait_for(stalled.load(0, key, lambda size: True), 10)
            assert pool.ranks == []
            assert await asyncio.wait_for(stalled.holdings(), 10)
        finally:
            await asyncio.to_thread(file.write_bytes, b"")

    asyncio.run(load())
