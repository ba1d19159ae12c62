"""The owner of every process that the supervisor starts or adopts."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ...system import descendants, procfs, wrappers
from ...system.linux import scratch_file
from ...system.procfs import ProcessInfo
from ...system.reaper import Reaper
from ...system.spawn import Child, KillPipe, Launch, SpawnError, spawn
from .retrying import retrying
from .tree import Tree as Tree

#: Seconds of pause that a quiet time saves up, so that the few sweeps of an ordinary stop wait for nothing.
_SWEEP_CREDIT = 1.0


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
        #: Called before exits are reported. A process may have sent a message and exited since `before_reaping`.
        self.after_reaping: list[Callable[[], None]] = []
        self._loop.add_reader(self._reaper.fileno(), self.reap)

    def start(self, tree: Tree, launch: Launch, stdout: int, stderr: int) -> None:
        """Raises SpawnError if no process can be made. Whether it can run its program, the tree's callbacks tell."""
        tag = self.new_tag()
        self.await_start(tree, spawn(launch, stdout, stderr, tag), tag)

    def await_start(self, tree: Tree, child: Child, tag: int) -> None:
        """Make a child of ours that is about to begin its program the launched process of a tree."""
        tree.starting = child
        self._register(tree, child.pid, tag, child.kill_pipe)
        self._loop.add_reader(child.fileno(), self.check_start, tree)

    def check_start(self, tree: Tree) -> None:
        """Call it before acting on anything that the process has said, so that its start is known first."""
        if child := tree.starting:
            try:
                tree.refusal = child.refusal()
            except BlockingIOError:
                return
            self._stop_awaiting_start(tree)
            if tree.refusal is None:
                tree.has_started = True
                tree.on_start()

    def _stop_awaiting_start(self, tree: Tree) -> None:
        if child := tree.starting:
            tree.starting = None
            self._loop.remove_reader(child.fileno())
            child.close()

    def cancel_start(self, tree: Tree) -> bool:
        """Kills the launched process if it has not begun its program, and returns whether that was so."""
        self.check_start(tree)
        if tree.has_started:
            return False
        self._stop_awaiting_start(tree)
        self.kill(tree)
        return True

    def new_tag(self) -> int:
        return descendants.make_tag(os.getpid(), next(self._serials))

    def adopt(self, tree: Tree, pid: int, tag: int, kill_pipe: KillPipe) -> None:
        """Make a child of ours that is already running the launched process of a tree."""
        tree.has_started = True
        self._register(tree, pid, tag, kill_pipe)

    def _register(self, tree: Tree, pid: int, tag: int, kill_pipe: KillPipe) -> None:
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

        async def start() -> None:
            self.start(tree, launch, stdout, stderr)

        await retrying(start)
        try:
            await gone.wait()
        finally:
            self.kill(tree)
        if tree.refusal:
            raise tree.refusal
        return tree.status or 0

    async def output_of(self, launch: Launch, timeout: float) -> str:
        """What a helper prints within that time; nothing if it cannot be started."""
        with contextlib.suppress(OSError), open(scratch_file(), "rb") as output:
            with contextlib.suppress(SpawnError, asyncio.TimeoutError):
                await asyncio.wait_for(self.run(launch, stdout=output.fileno()), timeout)
            output.seek(0)
            return output.read().decode(errors="replace")
        return ""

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
        for tree, _ in exited:
            self.check_start(tree)
        for catch_up in self.after_reaping if exited else ():
            catch_up()
        for tree, status in exited:
            if tree.has_started:
                tree.on_exit(status)
            else:
                self._release(tree)
                tree.pid = 0
                tree.on_no_start(tree.refusal)
        self._sweep_soon()

    def hold(self, tree: Tree, is_held: bool) -> None:
        """While it is held, a tree is not reported as empty."""
        tree.is_held = is_held
        self._sweep_soon()

    def terminate(
        self, tree: Tree, signum: int, already_ending: bool = False, ranks: Sequence[ProcessInfo] = ()
    ) -> None:
        """`already_ending`: the launched process needs no signal, which could only break its clean-up.

        `ranks`: it is a launcher, and these get the signal instead. It would kill them without a grace.
        """
        tree.stop_signal = signum
        if self._mark_signalled(tree) and not already_ending:
            if procfs.info_of(tree.pid) is None:
                # We cannot read /proc, for want of memory or descriptors. Our own child's pid is safe to use.
                os.kill(tree.pid, signum)
            elif tree.whole:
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
        if self._mark_signalled(tree) and not descendants.kill_trees([tree.pid]):
            os.kill(tree.pid, signal.SIGKILL)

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
            elif signum != signal.SIGTERM and _has_inherited_ignoring(tree, process, signum):
                signum = signal.SIGTERM
            tree.signalled.add(process.identity)
            if self._running.get(process.pid) is tree:
                descendants.send_to_child(process.pid, signum, signal.SIGCONT)
            else:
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
        earliest = max(self._next_sweep_at, time.monotonic() - _SWEEP_CREDIT)
        self._next_sweep_at = earliest + 20 * (time.thread_time() - began)
        emptied = []
        for tree in list(self._ending):
            roots = adopted[tree]
            if tree.status is not None and not roots:
                emptied += [] if tree.is_held else [tree]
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
        self._stop_awaiting_start(tree)
        self._ending.pop(tree, None)
        del self._by_tag[tree.tag]
        if self._by_session.get(tree.pid) is tree:
            del self._by_session[tree.pid]
        if tree.kill_pipe:
            tree.kill_pipe.close()


def _has_inherited_ignoring(tree: Tree, process: ProcessInfo, signum: int) -> bool:
    """From nohup or a shell's `&`. A server's child may ignore the signal on purpose."""
    return procfs.ignores(process.pid, signum) and (not tree.whole or process.parent == os.getpid())
