"""The owner of every process that the supervisor starts or adopts."""

import asyncio
import contextlib
import itertools
import math
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ...core.records.identity import UnitId
from ...system import descendants, procfs, wrappers
from ...system.linux import scratch_file
from ...system.procfs import ProcessInfo
from ...system.reaper import Reaper
from ...system.spawn import KillPipe, Launch, SpawnError, spawn

Identity = tuple[int, int]


class Tree:
    """A launched process and all its descendants, including those that have been orphaned."""

    def __init__(
        self, on_exit: Callable[[int], None], on_empty: Callable[[], None], whole: bool, unit: UnitId | None = None
    ) -> None:
        self.unit = unit
        self.pid = 0
        self.status: int | None = None
        self.exited_at = math.inf
        self.signalled_at = math.inf
        #: Called with the processes that are signalled only because the launched one left them running.
        self.on_leftovers: Callable[[list[ProcessInfo]], None] = lambda _: None
        self.on_exit = on_exit
        self.on_empty = on_empty
        #: A stop signal goes to all of it at once, and not to the launched process first.
        self.whole = whole
        self.tag = 0
        self.kill_pipe: KillPipe | None = None
        self.stop_signal: int | None = None
        self.is_killed = False
        #: The processes that have had the stop signal, or that must not get it.
        self.signalled: set[Identity] = set()
        #: The programs under a shell. While one of them saves, everything else is left alone.
        self.programs: set[Identity] = set()
        #: DataLoader workers that ignore SIGTERM. Without the probe it would end them at once, so they get SIGKILL.
        self.loader_workers: set[Identity] = set()


class Processes:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reaper = Reaper()
        self._serials = itertools.count(1)
        self._by_tag: dict[int, Tree] = {}
        self._running: dict[int, Tree] = {}
        self._by_session: dict[int, Tree] = {}
        #: Trees that have exited or been signalled, and whose orphans may need a signal.
        self._ending: dict[Tree, None] = {}
        self._awaited: dict[int, Callable[[int], None]] = {}
        self._abandoned: set[int] = set()
        self._sweep_handle: asyncio.Handle | None = None
        self._next_sweep_at = 0.0

        #: Called before each reaping, to handle signals and messages that would change what an exit means.
        self.before_reaping: list[Callable[[], None]] = []
        self._loop.add_reader(self._reaper.fileno(), self.reap)

    def start(self, tree: Tree, launch: Launch, stdout: int, stderr: int) -> None:
        tag = self.new_tag()
        pid, kill_pipe = spawn(launch, stdout, stderr, tag)
        self.adopt(tree, pid, tag, kill_pipe)

    def new_tag(self) -> int:
        return descendants.make_tag(os.getpid(), next(self._serials))

    def adopt(self, tree: Tree, pid: int, tag: int, kill_pipe: KillPipe) -> None:
        """Make a child of ours the launched process of a tree."""
        tree.pid, tree.tag, tree.kill_pipe = pid, tag, kill_pipe
        self._by_tag[tag] = self._running[pid] = self._by_session[pid] = tree
        self._reaper.watch(pid)

    def when_reaped(self, pid: int, callback: Callable[[int], None]) -> None:
        """Call back with the status of a child that is in a tree, but is not its launched process."""
        self._awaited[pid] = callback

    async def run(
        self,
        launch: Launch,
        stdout: int = subprocess.DEVNULL,
        stderr: int = subprocess.DEVNULL,
        wait_for_leftovers: bool = False,
    ) -> int:
        """Run a helper and return its status. What it leaves is killed, or if `wait_for_leftovers` waited for.

        Nothing of it survives a cancellation.
        """
        gone = asyncio.Event()
        tree = Tree(on_exit=lambda _: None if wait_for_leftovers else self.kill(tree), on_empty=gone.set, whole=True)
        self.start(tree, launch, stdout, stderr)
        try:
            await gone.wait()
        finally:
            self.kill(tree)
        return tree.status or 0

    async def output_of(self, launch: Launch, timeout: float) -> str:
        """What a helper prints within that time; nothing if it cannot be started."""
        with open(scratch_file(), "rb") as output:
            with contextlib.suppress(SpawnError, asyncio.TimeoutError):
                await asyncio.wait_for(self.run(launch, stdout=output.fileno()), timeout)
            output.seek(0)
            return output.read().decode(errors="replace")

    def tree_of(self, pid: int) -> Tree | None:
        """The tree that a process is in, or None if it is not the job's."""
        while pid not in self._running and (seen := procfs.info_of(pid)):
            if seen.parent == os.getpid():
                return self._origin(pid)
            pid = seen.parent
        return self._running.get(pid)

    def reap(self) -> None:
        for catch_up in self.before_reaping:
            catch_up()
        exited = []
        for pid, status in self._reaper.reap():
            self._abandoned.discard(pid)
            if callback := self._awaited.pop(pid, None):
                callback(status)
            if tree := self._running.pop(pid, None):
                tree.status, tree.exited_at = status, time.monotonic()
                self._ending[tree] = None
                exited.append((tree, status))
        # All exits are noted first, so that none seems caused by the stop that the first one leads to.
        for tree, status in exited:
            tree.on_exit(status)
        self._sweep_soon()

    def terminate(
        self, tree: Tree, signum: int, already_ending: bool = False, ranks: Sequence[ProcessInfo] = ()
    ) -> None:
        """`already_ending`: the launched process needs no signal, which could only break its clean-up.

        `ranks`: it is a launcher, and these get the signal instead. It would kill them without a grace.
        """
        tree.stop_signal = signum
        if self._mark_signalled(tree) and not already_ending:
            if tree.whole:
                self._ask_to_stop(tree, procfs.trees([tree.pid]))
            elif ranks:
                tree.programs = {process.identity for process in ranks}
                self._ask_to_stop(tree, ranks)
            else:
                parts = wrappers.unwrap(tree.pid)
                tree.programs = {process.identity for process in parts.programs}
                tree.signalled |= {process.identity for process in parts.readers}
                self._ask_to_stop(tree, [*parts.programs, *parts.shells])

    def kill(self, tree: Tree) -> None:
        tree.is_killed = True
        if self._mark_signalled(tree):
            descendants.kill_trees([tree.pid])

    def forward(self, tree: Tree, signum: int, only_if_caught: bool) -> bool:
        """Pass a signal to the tree's program, and return whether it was passed."""
        if tree.status is not None:
            return False
        parts = wrappers.unwrap(tree.pid)
        takers = [each for each in parts.programs if not only_if_caught or procfs.catches(each.pid, signum)]
        takers = takers or [
            each for each in parts.shells[:1] if not only_if_caught or wrappers.has_own_trap(each, signum)
        ]
        for process in takers:
            descendants.send(process, signum)
        return bool(takers)

    def processes_in(self, *trees: Tree) -> list[list[ProcessInfo]]:
        """For each tree, everything in it that is alive now, parents first."""
        adopted = self._adopted()
        roots = ([tree.pid] * (tree.status is None) + adopted[tree] for tree in trees)
        return [[process for process in procfs.trees(each) if process.state != "Z"] for each in roots]

    def abandon(self, tree: Tree) -> None:
        """Stop waiting for a tree that SIGKILL could not end."""
        self._abandoned.update(self._adopted()[tree])
        if self._running.pop(tree.pid, None):
            self._abandoned.add(tree.pid)
        self._release(tree)

    def _mark_signalled(self, tree: Tree) -> bool:
        """Returns whether the launched process is still there to be signalled."""
        tree.signalled_at = min(tree.signalled_at, time.monotonic())
        if tree.tag not in self._by_tag:
            return False
        self._ending[tree] = None
        self._sweep_soon()
        return tree.status is None

    def _ask_to_stop(self, tree: Tree, processes: Iterable[ProcessInfo]) -> None:
        for process in processes:
            signum = tree.stop_signal or signal.SIGTERM
            if process.identity in tree.loader_workers and tree.status is not None:
                signum = signal.SIGKILL
            elif process.identity in tree.loader_workers:
                continue
            elif procfs.ignores(process.pid, signum) and (not tree.whole or process.parent == os.getpid()):
                # It inherited the ignoring, from nohup or a shell's `&`. A server's child may ignore it on purpose.
                signum = signal.SIGTERM
            tree.signalled.add(process.identity)
            descendants.send(process, signum, signal.SIGCONT)

    def _sweep_soon(self) -> None:
        if self._ending and self._sweep_handle is None:
            self._sweep_handle = self._loop.call_later(max(0, self._next_sweep_at - time.monotonic()), self._sweep)

    def _sweep(self) -> None:
        """Signal the orphans of the trees that are ending, and report the trees that are empty."""
        self._sweep_handle = None
        began = time.thread_time()
        adopted = self._adopted()
        # A sweep takes longer with more children. Pausing in proportion keeps it to 5% of our time.
        self._next_sweep_at = time.monotonic() + 20 * (time.thread_time() - began)
        emptied = []
        for tree in list(self._ending):
            roots = adopted[tree]
            if tree.status is not None and not roots:
                emptied.append(tree)
            elif tree.is_killed:
                descendants.kill_trees(roots)
            elif tree.stop_signal and (tree.whole or tree.status is not None):
                self._stop_leftovers(tree, roots)
            if tree.status is None:
                del self._ending[tree]
        for tree in emptied:
            self._release(tree)
        for tree in emptied:
            tree.on_empty()

    def _stop_leftovers(self, tree: Tree, roots: list[int]) -> None:
        present = [
            each for each in procfs.trees(roots, lambda each: each.identity not in tree.signalled) if each.state != "Z"
        ]
        if any(process.identity in tree.programs for process in procfs.trees(roots)):
            return
        if leftovers := [process for process in present if process.identity not in tree.signalled]:
            tree.on_leftovers(leftovers)
            self._ask_to_stop(tree, leftovers)

    def _adopted(self) -> defaultdict[Tree, list[int]]:
        """Our children that we did not start, by the tree that they came from."""
        adopted = defaultdict(list)
        for pid in set(descendants.own_children()) - self._running.keys() - self._abandoned:
            tree = self._origin(pid)
            if tree is None and pid not in self._awaited and not any(each.unit for each in self._running.values()):
                # It is the job's, but its unit is unknown, so it is stopped with the last unit.
                tree = next((each for each in self._by_tag.values() if each.unit), None)
            if tree:
                adopted[tree].append(pid)
        return adopted

    def _origin(self, child: int) -> Tree | None:
        tree = self._by_tag.get(descendants.tag_of(child) or 0)
        if tree is None and (seen := procfs.info_of(child)):
            tree = self._by_session.get(seen.session)
        return tree

    def _release(self, tree: Tree) -> None:
        self._ending.pop(tree, None)
        del self._by_tag[tree.tag]
        if self._by_session.get(tree.pid) is tree:
            del self._by_session[tree.pid]
        if tree.kill_pipe:
            tree.kill_pipe.close()
