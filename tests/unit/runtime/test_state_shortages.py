"""Kept state while this process has no descriptor free."""

import asyncio
import os
from types import SimpleNamespace

import psutil
import pytest

from rankwarden.core.records.placement import Placement, Site
from rankwarden.inside.state.slot_format import Key
from rankwarden.runtime.peers import Peers
from rankwarden.runtime.state.disk import Disk
from rankwarden.runtime.state.holder import StateHolder
from rankwarden.runtime.state.pool import Pool
from rankwarden.system import shortage
from strain import no_descriptors

OLD, NEW = Key(1, 100, 1), Key(2, 200, 1)


@pytest.fixture
def disk(tmp_path):
    disk = Disk(tmp_path, Pool())
    for key in (OLD, NEW):
        disk.folder.path_of(key).mkdir()
        disk.folder.file_of(key, 0, 1).touch()
    return disk


async def after_a_failed_try(work, monkeypatch):
    """Starts the work with no descriptor free. Returns its task once that has ended, or has paused to try again."""
    paused, sleep = asyncio.Event(), asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: paused.set() or sleep(seconds))
    # The first use imports a module.
    await asyncio.to_thread(int)
    with no_descriptors(os.getpid(), limit=0):
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: paused.set())
        await paused.wait()
    return task


def test_a_completed_jobs_steps_are_still_removed(disk, monkeypatch):
    async def main():
        await (await after_a_failed_try(disk.remove_lineage(1), monkeypatch))

    asyncio.run(main())
    assert disk.folder.holdings() == []


def test_a_listing_that_has_failed_is_made_again_for_the_next_attempt(disk, monkeypatch):
    async def main():
        monkeypatch.setattr(shortage, "pauses", lambda: iter(()))
        assert isinstance((await after_a_failed_try(disk.holdings(), monkeypatch)).exception(), OSError)
        return await disk.holdings()

    assert {each.key for each in asyncio.run(main())} == {OLD, NEW}


def test_an_attempt_that_has_ended_opens_no_port_in_the_next(monkeypatch):
    settings = SimpleNamespace(state_dir=None, state_interval=1)
    run = SimpleNamespace(plan=SimpleNamespace(settings=settings), secret=None)
    placement = Placement((Site(host="here", address="127.0.0.1", counts={"train": 1}),) * 2, node=1)

    def ports():
        return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    async def main():
        holder, before = StateHolder(run, None, peers := Peers()), ports()
        holder.begin_attempt(placement, 1, None, is_last=False)
        earlier = await after_a_failed_try(peers.handlers["state_held"]({"round": 1}), monkeypatch)
        holder.begin_attempt(placement, 2, None, is_last=False)
        told = await peers.handlers["state_held"]({"round": 2})
        await asyncio.wait([earlier])
        assert ports() - before == {told.port}
        holder.close_links()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(main())
