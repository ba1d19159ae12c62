"""The tools in strain.py cause the faults that they claim to. Otherwise the tests that use them could not fail."""

import errno
import signal
import subprocess
import sys

import psutil
import pytest

import strain
from harness import ROOT, wait_for

TRY_EACH_LINE = """
import os, sys
for line in sys.stdin:
    try:
        print(eval(line) and 0 or 0, flush=True)
    except OSError as error:
        print(error.errno, flush=True)
"""


@pytest.fixture
def child():
    """A process that evaluates what it is given. `errno_of` returns the error's number, or 0."""
    with subprocess.Popen([sys.executable, "-c", TRY_EACH_LINE], stdin=-1, stdout=-1, text=True) as process:

        def errno_of(expression):
            print(expression, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        process.errno_of = errno_of
        assert errno_of("0") == 0
        yield process


def blocked_writer(path):
    writer = psutil.Popen(["touch", path])
    wait_for(lambda: writer.status() == psutil.STATUS_DISK_SLEEP or writer.poll() is not None)
    assert writer.poll() is None
    return writer


def test_a_write_to_a_frozen_disk_waits_for_the_thaw(tmp_path):
    with strain.freezable_disk(tmp_path / "disk") as disk:
        with disk.frozen():
            writer = blocked_writer(disk / "file")
            assert not (disk / "file").exists()
        assert writer.wait() == 0
    assert not (tmp_path / "disk").is_mount()


def test_a_disk_is_thawed_when_the_process_that_froze_it_is_killed(lab):
    freezer = "import strain, sys\nwith strain.FreezableDisk(strain.Path(sys.argv[1])).frozen(): input('frozen\\n')"
    with strain.freezable_disk(lab / "disk") as disk:
        command = [sys.executable, "-c", freezer, disk.path]
        with subprocess.Popen(command, stdin=-1, stdout=-1, cwd=ROOT / "tests") as process:
            assert process.stdout.readline() == b"frozen\n"
            writer, (thawer,) = blocked_writer(disk / "file"), psutil.Process(process.pid).children()
            process.send_signal(signal.SIGKILL)
        assert (writer.wait(30), thawer.wait(30)) == (0, 0)


@pytest.mark.parametrize("mount", [strain.small_disk, strain.freezable_disk])
def test_a_disk_runs_out_of_blocks_or_of_inodes(tmp_path, mount):
    with mount(tmp_path / "disk") as disk:
        with disk.full(), pytest.raises(OSError, match="No space"):
            (disk / "file").write_text("x")
        disk.use_up_inodes()
        (disk / "file").write_text("x")
        with pytest.raises(OSError, match="No space"):
            (disk / "other").touch()


def test_forks_fail_for_a_time(child):
    fork = "os.fork() or os._exit(0), os.wait()"
    with strain.failing_forks(child.pid):
        assert child.errno_of(fork) == errno.EAGAIN
    assert child.errno_of(fork) == 0


def test_descriptors_run_out_for_a_time_or_for_good(child):
    with strain.few_descriptors(child.pid):
        assert child.errno_of("os.dup(0)") == errno.EMFILE
    strain.limit_descriptors(child.pid, spare=2)
    assert [child.errno_of("os.dup(0)") for _ in range(3)] == [0, 0, errno.EMFILE]
