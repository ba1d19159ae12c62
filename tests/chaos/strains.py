"""The faults that last: each is held while other faults strike."""

import contextlib
import time

import strain
from harness import wait_for
from scenario import NODE_TIMEOUT


class Strains:
    def __init__(self, subject, disk):
        self.subject, self.disk = subject, disk
        self.held = set()
        #: Whether the disk was still full when a node ended, so that its logs and journal may be short.
        self.ended_on_full_disk = False
        self._stack = contextlib.ExitStack()

    def begin(self, name, node, pick):
        """Returns False if it had no target."""
        subject = self.subject
        if name == "frozen disk" and strain.can_freeze():
            self._stack.enter_context(self.disk.frozen())
        elif name == "full disk" and "frozen disk" not in self.held:
            # Only a job that has begun has reserved the space for its result.
            self._await_start()
            self._stack.enter_context(self._full_disk())
        elif name == "Ctrl-Z":
            self._stack.enter_context(strain.suspended(subject.jobs[node].pid))
        elif name in ("few descriptors", "failing forks") and subject.alive_on(node):
            own = [pid for part in ("guardian", "supervisor", "template") if (pid := subject.pid_of(node, part))]
            if name == "few descriptors":
                for pid in own[:2]:
                    self._stack.enter_context(strain.few_descriptors(pid, spare=pick % 4))
            elif strain.can_fail_forks():
                self._stack.enter_context(strain.failing_forks(*own))
        else:
            return False
        self.held.add(name)
        # Now and then, for long enough that a node whose heartbeats depended on it would be lost.
        is_long = subject.scenario.store and name in ("frozen disk", "Ctrl-Z") and pick % 5 == 0
        time.sleep(NODE_TIMEOUT + 2 if is_long and subject.is_running() else pick / 4000)
        return True

    def end(self):
        self._stack.close()
        self.held.clear()

    @contextlib.contextmanager
    def _full_disk(self):
        with self.disk.full():
            yield
        self.ended_on_full_disk |= not all(map(self.subject.alive_on, self.subject.jobs))

    def _await_start(self):
        subject = self.subject
        if "Ctrl-Z" in self.held:
            self.end()
        wait_for(lambda: all(subject.events(node, "job_started") or subject.has_exited(node) for node in subject.jobs))
