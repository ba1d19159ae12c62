"""Real ways to put a job under strain: a frozen or full disk, Ctrl-Z, few descriptors, and forks that fail."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from harness import PATIENCE, alive, require, require_root, wait_for

FIFREEZE, FITHAW, MNT_DETACH = 0xC0045877, 0xC0045878, 2
#: Thaws if the test is killed, or if it blocks on the frozen disk itself. No signal ends such a block.
THAW_LATER = f'trap "" INT TERM HUP; read -t {2 * PATIENCE} _ || fsfreeze --unfreeze "/proc/self/fd/$0"'


class Disk:
    """A file system that `small_disk` or `freezable_disk` has mounted at `path`."""

    def __init__(self, path):
        self.path = path
        self._filler = path / ".filler"

    def __truediv__(self, name):
        return self.path / name

    def fill(self):
        """Takes every free block. Empty files, and on tmpfs folders, can still be made."""
        with open(self._filler, "ab", buffering=0) as filler:
            for size in (2**20, 1024):
                with until_full():
                    while True:
                        filler.write(bytes(size))

    def use_up_inodes(self):
        """Takes every free inode. The files that exist can still grow."""
        with until_full():
            for number in itertools.count():
                (self / f".filler{number}").touch()

    def free(self):
        for path in self.path.glob(".filler*"):
            path.unlink()

    def make_read_only(self):
        subprocess.run(["mount", "-o", "remount,bind,ro", self.path], check=True)

    @contextlib.contextmanager
    def full(self):
        try:
            self.fill()
            yield
        finally:
            self.free()


class FreezableDisk(Disk):
    @contextlib.contextmanager
    def frozen(self):
        """Every change to the file system blocks, and no signal ends the wait. Reads go on."""
        with contextlib.ExitStack() as stack:
            root = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, root)
            # If the mount were gone, this would freeze the file system that the tests run on.
            assert os.fstat(root).st_dev != self.path.parent.stat().st_dev, f"{self.path} is not mounted"
            options = {"stdin": subprocess.PIPE, "pass_fds": [root], "start_new_session": True}
            thawer = subprocess.Popen(["bash", "-c", THAW_LATER, str(root)], **options)
            stack.callback(thawer.communicate, b"\n")
            stack.callback(thaw, root)
            fcntl.ioctl(root, FIFREEZE)
            yield


def thaw(root):
    try:
        fcntl.ioctl(root, FITHAW)
    except OSError as error:
        if error.errno != errno.EINVAL:  # It is not frozen.
            raise


@contextlib.contextmanager
def until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@contextlib.contextmanager
def mounted(path, *arguments):
    path.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *arguments, path], check=True)
    try:
        path.chmod(0o777)
        yield path
    finally:
        # Lazily, since a test that has failed may have left processes with files open.
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def small_disk(path, megabytes=8, inodes=1000):
    """Mounts a tmpfs, and yields its Disk. Root in a user namespace is enough."""
    require_root()
    with mounted(path, "-t", "tmpfs", "-o", f"size={megabytes}M,nr_inodes={inodes}", "tmpfs"):
        yield Disk(path)


def can_freeze():
    return os.access("/dev/loop-control", os.W_OK) and bool(shutil.which("mkfs.ext4") and shutil.which("fsfreeze"))


@contextlib.contextmanager
def freezable_disk(path, megabytes=32, inodes=1000):
    """Mounts ext4 on a loop device, and yields its FreezableDisk. The device is released with the mount."""
    require(can_freeze(), "root, loop devices and mkfs.ext4")
    # In memory, so that a freeze does not wait for the machine's own disk.
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="strain-") as image, contextlib.ExitStack() as stack:
        image.truncate(megabytes * 2**20)
        # No blocks are kept for root, and without delayed allocation a disk that is full stays full.
        layout = ["-b", "4096", "-m", "0", "-N", str(inodes), "-O", "^has_journal"]
        subprocess.run(["mkfs.ext4", "-q", *layout, image.name], check=True)
        stack.enter_context(mounted(path, "-t", "ext4", "-o", "loop,nodelalloc", image.name))
        image.close()
        yield FreezableDisk(path)


@contextlib.contextmanager
def silent(path):
    """Every use of that path blocks, reads too, as when a file server is down. Files that are open still work.

    It is covered by a FUSE mount that nobody serves. What is still waiting at the end gets an error.
    """
    require_root()
    require(os.access("/dev/fuse", os.W_OK), "/dev/fuse")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0".encode()
        assert libc.mount(b"silent", bytes(path), b"fuse", 0, options) == 0, os.strerror(ctypes.get_errno())
        try:
            yield
        finally:
            libc.umount2(bytes(path), MNT_DETACH)


@contextlib.contextmanager
def suspended(pid):
    """Ctrl-Z for the process group that `pid` leads, and `fg` afterwards."""
    process = psutil.Process(pid)
    # The kernel discards SIGTSTP for a session's leader, since no shell could resume it.
    os.killpg(pid, signal.SIGSTOP if os.getsid(pid) == pid else signal.SIGTSTP)
    try:
        wait_for(lambda: not alive(pid) or process.status() == psutil.STATUS_STOPPED, "Ctrl-Z to take effect")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGCONT)


def with_descriptors(limit):
    """A command prefix that sets both limits on open files."""
    return ["prlimit", f"--nofile={limit}:{limit}"]


def limit_descriptors(pid, spare):
    """Lowers both limits for good, so that the process can open `spare` more files. Returns the limit."""
    limit = min(limit_that_leaves(pid, spare), resource.prlimit(pid, resource.RLIMIT_NOFILE)[1])
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
    return limit


@contextlib.contextmanager
def few_descriptors(pid, spare=0):
    """Lowers the soft limit for a time. Raising a hard limit again would need a capability that containers lack."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(limit_that_leaves(pid, spare), soft), hard))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def no_descriptors(pid, limit=20):
    """Not even those that the process closes meanwhile."""
    with few_descriptors(pid):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]))
        yield


def give_back_descriptors(pid, until):
    """Raises the soft limit by one each time the process has woken to try again, so that every step runs short."""
    process = psutil.Process(pid)

    def wake_ups():
        return process.num_ctx_switches().voluntary

    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        while not until():
            enough = wake_ups() + 2
            wait_for(lambda enough=enough: until() or wake_ups() >= enough, "another try")
            soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft + 1, hard))


def limit_that_leaves(pid, spare):
    """The limit bounds a descriptor's number, so the gaps between those in use count as spare."""
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    return next(itertools.islice((number for number in itertools.count() if number not in used), spare, None))


def is_real_root():
    """The kernel exempts root from RLIMIT_NPROC, but not root in a user namespace."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def pids_hierarchy():
    """Where a pids cgroup can be made, and how /proc/PID/cgroup names that hierarchy."""
    root = Path("/sys/fs/cgroup")
    if os.access(root / "pids/cgroup.procs", os.W_OK):
        return root / "pids", "pids"
    if os.access(control := root / "cgroup.subtree_control", os.W_OK) and "pids" in control.read_text().split():
        return root, ""
    return None


def can_fail_forks():
    return not is_real_root() or pids_hierarchy() is not None


@contextlib.contextmanager
def failing_forks(*pids):
    """These processes get EAGAIN for each new process or thread. Their children are not affected."""
    require(can_fail_forks(), "a pids cgroup")
    with contextlib.ExitStack() as stack:
        if is_real_root():
            group = Path(tempfile.mkdtemp(prefix="strain-", dir=pids_hierarchy()[0]))
            stack.callback(wait_for, lambda: is_removed(group), "the cgroup to empty")
            (group / "pids.max").write_text("0")
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                stack.enter_context(in_cgroup(pid, group) if is_real_root() else without_processes(pid))
        yield


def is_removed(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()


@contextlib.contextmanager
def in_cgroup(pid, group):
    root, controller = pids_hierarchy()
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    home = root / next(path for _, name, path in lines if name == controller).lstrip("/")
    (group / "cgroup.procs").write_text(str(pid))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            (home / "cgroup.procs").write_text(str(pid))


@contextlib.contextmanager
def without_processes(pid):
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NPROC)
    resource.prlimit(pid, resource.RLIMIT_NPROC, (0, hard))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NPROC, (soft, hard))
