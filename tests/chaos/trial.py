"""One chaos run: `python trial.py SEED FOLDER`. Prints what went wrong and exits 1, or exits 0.

It needs a mount namespace of its own, for a disk that it can fill.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))
from harness import RANKWARDEN, Job, alive, descendants, wait_for
from nodes import etcd_server, send
from rankwarden.report.journal_reader import JournalReader
from rankwarden.system import linux
from rankwarden.system.ports import Port
from scenario import FAILURES, FATAL, STOPS, Scenario

BY_SIGNAL = {"raise in a worker": 10, "fork storm": 11, "output flood": 12}


class Trial:
    def __init__(self, scenario, folder):
        self.scenario, self.folder, self.disk = scenario, folder, folder / "disk"
        self.jobs, self.done, self.hit = [], [], set()
        self.etcd = contextlib.ExitStack()
        self.env = os.environ | {"XDG_STATE_HOME": f"{folder}/state", "XDG_CACHE_HOME": f"{folder}/cache"}

    def ledger(self, what):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.folder / "ledger").read_text().splitlines(keepends=True)
            return [
                entry
                for entry in map(json.loads, (line for line in lines if line.endswith("\n")))
                if entry["what"] == what
            ]
        return []

    def workers(self):
        stopping = {entry["pid"] for entry in self.ledger("stopping")}
        return [each for each in self.ledger("start") if alive(each["pid"]) and each["pid"] not in stopping | self.hit]

    def is_over(self):
        return all(job.process.poll() is not None for job in self.jobs)

    def await_rest(self):
        """Waits until the job is over, or the whole group is running in one attempt."""
        wanted = self.scenario.nodes * sum(count for _, kind, count, _ in self.scenario.roles if kind != "sink")

        def at_rest():
            group = [each["attempt"] for each in self.workers() if each["kind"] != "sink"]
            return self.is_over() or (len(group) == wanted and len(set(group)) == 1)

        wait_for(at_rest, "the job to come to rest")

    def launch(self):
        scenario, flags = self.scenario, []
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32M", "tmpfs", self.disk], check=True)
        (self.folder / "job.toml").write_text(scenario.job_file(self.folder))
        if scenario.store:
            self.port = Port()
            port = self.etcd.enter_context(etcd_server(self.folder)) if scenario.store == "etcd" else self.port.number
            flags = [
                f"--nnodes={scenario.nodes}",
                f"--rdzv-backend={scenario.store}",
                f"--rdzv-endpoint=127.0.0.1:{port}",
            ]
        for node in range(scenario.nodes):
            conf = f"--rdzv-conf=join_timeout=25,rejoin_timeout=1{f',is_host={node == 0}' * (scenario.store == 'c10d')}"
            place = [*flags, "--rdzv-id=chaos", f"--node-rank={node}", conf] if flags else []
            command = [RANKWARDEN, "up", f"--run-dir={self.disk}/run", *place, self.folder / "job.toml"]
            with open(stderr := self.folder / f"stderr{node}", "wb") as errors:
                options = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": subprocess.DEVNULL,
                    "stderr": errors,
                    "start_new_session": True,
                }
                process = subprocess.Popen(command, env=self.env | {"CHAOS_NODE": str(node)}, **options)
            self.jobs.append(Job(process, self.disk / "run" / (f"node-{node}" if node else ""), stderr=stderr))

    def events(self, job, *names):
        return [entry for entry in JournalReader(job.run_dir / "events.jsonl").read_json() if entry["event"] in names]

    def strike(self, fault, pick):
        """Injects the fault. Returns False if it had no target."""
        job, workers = self.jobs[pick % len(self.jobs)], self.workers()
        worker = workers[pick % len(workers)] if workers else None
        if job.process.poll() is not None:
            return False
        family = psutil.Process(job.pid).children(recursive=True)
        own = {"guardian": job.pid, "worker": worker and worker["pid"]}
        for event, key, name in (
            ("job_started", "supervisor_pid", "supervisor"),
            ("template_started", "pid", "template"),
        ):
            own[name] = next(
                (entry[key] for entry in self.events(job, event) if entry[key] in [each.pid for each in family]), None
            )
        if fault in BY_SIGNAL or fault.startswith(("kill ", "freeze ")):
            if not (pid := own["worker" if fault in BY_SIGNAL else fault.split()[-1]]):
                return False
            target = [psutil.Process(pid)]
            if fault in FAILURES:
                self.hit.add(pid)
            if fault.startswith("freeze"):
                send(target, signal.SIGSTOP)
                time.sleep(pick / 2000)
            send(
                target,
                signal.SIGRTMIN + BY_SIGNAL[fault]
                if fault in BY_SIGNAL
                else signal.SIGKILL
                if "kill" in fault
                else signal.SIGCONT,
            )
        elif fault == "SIGTERM to all":
            send([*family, psutil.Process(job.pid)], signal.SIGTERM)
        elif fault.startswith("SIG"):
            job.signal(signal.Signals[fault])
        elif fault.endswith("command"):
            return (
                subprocess.run(
                    [RANKWARDEN, fault.split()[0], job.run_dir], capture_output=True, env=self.env
                ).returncode
                == 0
            )
        elif fault == "full disk":
            with contextlib.suppress(OSError), open(self.disk / "filler", "wb") as filler:
                # A job cannot begin on a disk that is full already.
                wait_for(
                    lambda: all(
                        self.events(each, "job_started") or each.process.poll() is not None for each in self.jobs
                    )
                )
                filler.write(bytes(33 * 2**20))
        elif self.scenario.store == "etcd":
            self.etcd.close()
        elif helpers := [
            each["pid"] for each in self.events(self.jobs[0], "store_helper_started") if alive(each["pid"])
        ]:
            send([psutil.Process(helpers[-1])], signal.SIGKILL)
            # A helper that dies before it serves the store is just restarted, so that does not count as a fault.
            return bool(self.events(self.jobs[0], "nodes_agreed")) or self.first_node_gives_up(helpers[-1])
        else:
            return False
        return True

    def first_node_gives_up(self, killed):
        first = self.jobs[0]
        wait_for(
            lambda: first.process.poll() is not None or self.events(first, "store_helper_started")[-1]["pid"] != killed
        )
        return first.process.poll() is not None

    def run(self):
        self.launch()
        if self.scenario.patient:
            self.await_rest()
        else:
            time.sleep(self.scenario.seed % 100 / 100)
        for fault, pause, pick in self.scenario.faults:
            time.sleep(pause)
            with contextlib.suppress(psutil.NoSuchProcess):
                self.done += [fault] * self.strike(fault, pick)
        if not set(self.done) & {*STOPS, *FATAL, "lose the store"}:
            self.await_rest()
            (self.folder / "done").touch()
        wait_for(self.is_over, "the job to end")
        self.etcd.close()
        # After SIGKILL to the guardian, the supervisor may still be killing the job's processes.
        wait_for(lambda: not descendants(), "every process to be gone", 10 if set(self.done) & set(FATAL) else 0)

    def check(self):
        scenario, done = self.scenario, set(self.done)
        for job in self.jobs:
            assert not self.events(job, "internal_error") and "internal error" not in job.stderr, (
                "the supervisor hit a bug"
            )
        if not all(self.events(job, "job_started") for job in self.jobs):
            # A signal killed a node while Python was still starting, so no process of the job may have started.
            assert not self.ledger("start") and any(fault.startswith(("SIG", "kill the")) for fault in done)
            return
        assert not self.ledger("overlap"), "two attempts overlapped"
        broken = bool(done & {*FATAL, "lose the store"})
        for entry in self.ledger("stopping") if not done & set(FATAL) else ():
            # Without a store, a node can keep the order only among its own processes.
            assert not [each for each in entry["before"] if each[1] == entry["node"] or not broken], (
                f"the order was broken: {entry}"
            )

        if done >= set(FATAL):
            return  # With guardian and supervisor both killed, there may be no result.
        results = [job.result for job in self.jobs]
        failures = sum(fault in FAILURES for fault in self.done)
        allowed = {"stopped"} if done & set(STOPS) else set() if broken else {"completed"}
        allowed |= {"failed"} if broken or failures > scenario.max_restarts else set()
        allowed |= {"stopped"} if "kill the guardian" in done else set()
        ran = any(result["attempts"] for result in results)
        if scenario.store and done & set(STOPS) and not ran:
            # A node that is stopped before the job starts leaves alone, and the others time out waiting for it.
            allowed.add("failed")
        for job, result in zip(self.jobs, results, strict=True):
            assert result["outcome"] in allowed, f"{result['outcome']} is not among {allowed}"
            assert job.status in (result["exit_code"], 128 - result["exit_code"]) or done & set(FATAL)
            assert result["attempts"] <= 1 + min(failures + broken, scenario.max_restarts) + self.done.count(
                "restart command"
            )
            for failure in result["history"] if not (broken or "SIGTERM to all" in done) else ():
                assert failure["culprit"]["pid"] in self.hit, f"an innocent was blamed: {failure['culprit']}"
        if ran and not broken:
            assert len({(result["outcome"], result["exit_code"]) for result in results}) == 1, "the nodes disagree"


if __name__ == "__main__":
    linux.become_subreaper()
    # In the background or under nohup these signals are ignored, and the job would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signum in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
    trial = Trial(Scenario.of(int(sys.argv[1])), Path(sys.argv[2]))
    try:
        trial.run()
        trial.check()
    except BaseException:
        print(trial.scenario, f"faults done: {trial.done}", *(job.stderr[-3000:] for job in trial.jobs), sep="\n")
        print("still there:", [each.name() for each in descendants()], flush=True)
        raise
    finally:
        while left := descendants():
            send(left, signal.SIGKILL)
