"""One chaos run: `python trial.py SEED FOLDER`. Prints what went wrong and exits 1, or exits 0.

It needs a mount namespace of its own, for a disk that it can fill and freeze.
"""

import contextlib
import json
import signal
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))
import promises
from strains import Strains
from subject import Subject

import strain
from harness import alive, descendants, wait_for
from nodes import etcd_server, send
from rankwarden.system import linux
from rankwarden.system.ports import Port
from scenario import FAILURES, FATAL, STOPS, STRAINS, Scenario

BY_SIGNAL = {"raise in a worker": 10, "fork storm": 11, "output flood": 12}
#: What a target that has just exited gives.
GONE = (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError)


class Trial:
    def __init__(self, scenario, folder, stack):
        self.scenario, self.folder = scenario, folder
        self.done, self.flooded = [], []
        freezes = strain.can_freeze() and any(name == "frozen disk" for name, _, _ in scenario.faults)
        self.disk = stack.enter_context((strain.freezable_disk if freezes else strain.small_disk)(folder / "disk", 32))
        self.etcd, meeting = stack.enter_context(contextlib.ExitStack()), []
        if scenario.store:
            self.port = Port()
            port = self.etcd.enter_context(etcd_server(folder)) if scenario.store == "etcd" else self.port.number
            meeting = [f"--nnodes={scenario.nodes}", f"--rdzv-backend={scenario.store}", "--rdzv-id=chaos"]
            meeting += [f"--rdzv-endpoint=127.0.0.1:{port}"]
        self.subject = Subject(scenario, folder / "first", self.disk / "run", meeting, join_timeout=25)
        # Its first node waits for the first job to end, and then for the other nodes to import torch.
        self.sequel = Subject(scenario, folder / "second", folder / "second/run", meeting, join_timeout=80)
        self.strains = Strains(self.subject, self.disk)
        stack.callback(self.strains.end)

    def run(self):
        self.start()
        for fault, pause, pick in self.scenario.faults:
            time.sleep(pause)
            node = pick % self.scenario.nodes
            with contextlib.suppress(*GONE):
                if not self.subject.has_exited(node) and self.strike(fault, node, pick):
                    self.done.append(fault)
                    self.await_effect(fault, node)
            if fault not in STRAINS and pick % 3 == 0:
                self.strains.end()
        self.finish()
        if self.scenario.lingering_node is not None:
            self.run_sequel()
        wait_for(lambda: self.subject.is_over() and self.sequel.is_over(), "the job to end")
        self.etcd.close()
        # After SIGKILL to the guardian, the supervisor may still be killing the job's processes. A process that was
        # waiting for a frozen disk needs a moment to exit.
        is_late = set(self.done) & {*FATAL, "frozen disk"}
        wait_for(lambda: not descendants(), "every process to be gone", 10 if is_late else 0)

    def start(self):
        scenario, subject = self.scenario, self.subject
        (subject.folder / f"linger.{scenario.lingering_node}").touch()
        with self.disk.full() if scenario.starts_on_full_disk else contextlib.nullcontext():
            for node in range(scenario.nodes):
                subject.launch(node)
            if scenario.patient or scenario.starts_on_full_disk:
                subject.await_rest()
            else:
                time.sleep(scenario.seed % 100 / 100)
            if scenario.starts_on_full_disk:
                listed = json.loads(subject.command("ls", "--json").communicate()[0])
                assert [each["finished"] for each in listed] == [None] * scenario.nodes, f"ls shows {listed}"

    def strike(self, fault, node, pick):
        """Injects the fault. Returns False if it had no target."""
        job = self.subject.jobs[node]
        if fault in STRAINS:
            return self.strains.begin(fault, node, pick)
        if fault in BY_SIGNAL or fault.startswith(("kill ", "freeze ")):
            return self.strike_process(fault, node, pick)
        if fault.endswith("command"):
            return self.give_command(fault.split()[0], node)
        if fault == "lose the store":
            return self.lose_store()
        if fault == "SIGTERM to all":
            guardian = psutil.Process(job.pid)
            send([*guardian.children(recursive=True), guardian], signal.SIGTERM)
        else:
            job.signal(signal.Signals[fault])
        return True

    def strike_process(self, fault, node, pick):
        if fault in BY_SIGNAL or fault.endswith("worker"):
            workers = self.subject.workers()
            if fault == "fork storm":
                # The children of a lingering worker would rightly get its long grace, and outlast the next job's wait.
                workers = [each for each in workers if each["manner"] != "lingering"]
            if not workers:
                return False
            worker = workers[pick % len(workers)]
            pid = worker["pid"]
            self.flooded += [worker] * (fault == "output flood")
        elif not (pid := self.subject.pid_of(node, fault.split()[-1])):
            return False
        target = [psutil.Process(pid)]
        if fault in FAILURES:
            self.subject.hit.add(pid)
            if worker["kind"] != "sink":
                self.subject.commits_before_failure.setdefault(worker["attempt"], len(self.subject.ledger("committed")))
        if fault.startswith("freeze"):
            send(target, signal.SIGSTOP)
            time.sleep(pick / 2000)
            send(target, signal.SIGCONT)
        else:
            send(target, signal.SIGRTMIN + BY_SIGNAL[fault] if fault in BY_SIGNAL else signal.SIGKILL)
        return True

    def give_command(self, word, node):
        subject = self.subject
        command = subject.command(word, subject.jobs[node].run_dir)
        was_running = subject.is_running() and not self.is_doomed()
        if word == "stop":
            # It returns only when the job is gone, and that may have to wait for the strain to end.
            wait_for(lambda: command.poll() is not None or not subject.alive_on(node), "the stop to reach the ranks")
            self.strains.end()
            if self.scenario.lingering_node == node:
                (subject.folder / f"linger.{node}").unlink(missing_ok=True)
        complaint = command.communicate()[1]
        assert command.returncode == 0 or word != "stop" or not was_running, f"stop failed: {complaint}"
        return command.returncode == 0

    def lose_store(self):
        subject = self.subject
        if self.scenario.store == "etcd":
            self.etcd.close()
            return True
        # The rest goes by the journal, which needs the disk.
        self.strains.end()

        def helpers():
            return [each["pid"] for each in subject.events(0, "store_helper_started")]

        if not (killed := next(filter(alive, reversed(helpers())), None)):
            return False
        send([psutil.Process(killed)], signal.SIGKILL)
        # A helper that dies before it serves the store is just restarted, so that does not count as a fault.
        if subject.events(0, "nodes_agreed"):
            return True
        wait_for(lambda: subject.has_exited(0) or helpers()[-1] != killed)
        return subject.has_exited(0)

    def is_doomed(self):
        failures = sum(fault in FAILURES for fault in self.done)
        return bool(set(self.done) & {*STOPS, *FATAL, "lose the store"}) or failures > self.scenario.max_restarts

    def await_effect(self, fault, node):
        """What must happen while the strain lasts. It has no time limit of its own, so a blocked loop is seen."""
        subject, held = self.subject, self.strains.held
        if not held or "Ctrl-Z" in held:
            return
        if fault in (*STOPS, *FATAL):
            wait_for(lambda: not subject.alive_on(node), f"{fault} to end the ranks, under {held}")
        elif fault in FAILURES and held <= {"frozen disk", "full disk"} and subject.ledger("start"):
            if not self.is_doomed():
                wait_for(subject.is_running, f"a restart, under {held}")
        elif fault in FAILURES:
            time.sleep(0.5)

    def finish(self):
        """Lets a job that is still healthy complete. In half of the trials it ends under its strain."""
        subject = self.subject
        if not set(self.done) & {*STOPS, *FATAL, "lose the store"}:
            is_starting = not subject.is_running() or subject.awaits_kept_state()
            if self.scenario.seed % 2 or is_starting or "restart command" in self.done:
                self.strains.end()
                subject.await_rest()
            (subject.folder / "done").touch()
            if self.strains.held:
                wait_for(lambda: not any(map(subject.alive_on, subject.jobs)), f"the end, under {self.strains.held}")
                time.sleep(self.scenario.seed % 10 / 20)
        self.strains.end()

    def run_sequel(self):
        """Each node begins the second job as soon as the first has left it, as a batch script would."""
        first, second = self.subject, self.sequel
        (second.folder / "done").touch()
        wait_for(lambda: not any(map(first.alive_on, first.jobs)), "the first job's ranks to end")
        # The node that leads stays until the slow one has left, so there may be none that ends early.
        not_before = time.monotonic() + 1
        signs = ("note", "store_awaited", "nodes_awaited", "nodes_agreed", "job_finished")

        def follow_on():
            for node in filter(first.has_exited, first.jobs.keys() - second.jobs.keys()):
                second.launch(node)
            if time.monotonic() > not_before and all(second.events(node, *signs) for node in second.jobs):
                (first.folder / f"linger.{self.scenario.lingering_node}").unlink(missing_ok=True)
            return len(second.jobs) == len(first.jobs)

        wait_for(follow_on, "the first job to end")

    def describe(self):
        jobs = [*self.subject.jobs.values(), *self.sequel.jobs.values()]
        print(self.scenario, f"faults done: {self.done}", *(job.stderr[-3000:] for job in jobs), sep="\n")
        print("still there:", [(each.pid, each.name()) for each in descendants()], flush=True)


def main(seed, folder):
    linux.become_subreaper()
    # In the background or under nohup these signals are ignored, and the job would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
    try:
        with contextlib.ExitStack() as stack:
            trial = Trial(Scenario.of(seed), folder, stack)
            try:
                trial.run()
                promises.check(trial)
            except BaseException:
                trial.describe()
                raise
    finally:
        while left := descendants():
            send(left, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
