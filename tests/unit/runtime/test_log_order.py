"""A process that replaces another in one attempt writes to the same log."""

import asyncio

import uvloop

from rankwarden.runtime.output.logfile import Disk, LogFile
from rankwarden.system.threads import Threads


def test_what_waited_for_a_full_disk_comes_before_the_next_processs_output(tmp_path):
    async def write():
        asyncio.get_running_loop().set_default_executor(Threads())
        disk, path = Disk(on_error=print), tmp_path / "stdout.log"
        path.symlink_to("/dev/full")
        (first := LogFile(disk, path)).put(b"first\n")
        first.close()
        await disk.writer.flush()
        path.unlink()
        LogFile(disk, path).put(b"second\n")
        disk.retry()
        await disk.writer.flush()
        return path.read_bytes()

    assert uvloop.new_event_loop().run_until_complete(write()) == b"first\nsecond\n"
