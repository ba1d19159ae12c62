"""The job under test, on all its nodes, and what its processes have written down."""

import contextlib
import json
import os
import subprocess

import psutil

from harness import RANKWARDEN, Job, alive, wait_for
from rankwarden.report.journal_reader import JournalReader


class Subject:
    def __init__(self, scenario, folder, run_dir, meeting, join_timeout):
        self.join_timeout = join_timeout
        self.scenario, self.folder, self.run_dir, self.meeting = scenario, folder, run_dir, meeting
        self.jobs = {}
        #: The pids of the workers that were made to fail.
        self.hit = set()
        #: For each attempt that was made to fail, how many commits the ledger had by then.
        self.commits_before_failure = {}
        self.env = os.environ | {"XDG_STATE_HOME": f"{folder}/state", "XDG_CACHE_HOME": f"{folder}/cache"}
        folder.mkdir()
        (folder / "job.toml").write_text(scenario.job_file(folder))

    def launch(self, node):
        is_host = f",is_host={node == 0}" * (self.scenario.store == "c10d")
        conf = f"--rdzv-conf=join_timeout={self.join_timeout},rejoin_timeout=1{is_host}"
        place = [*self.meeting, f"--node-rank={node}", conf] if self.meeting else []
        command = [RANKWARDEN, "up", f"--run-dir={self.run_dir}", *place, self.folder / "job.toml"]
        with open(stderr := self.folder / f"stderr{node}", "wb") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
            process = subprocess.Popen(
                command, env=self.env | {"CHAOS_NODE": str(node)}, start_new_session=True, **streams
            )
        self.jobs[node] = Job(process, self.run_dir / (f"node-{node}" if node else ""), stderr=stderr)

    def command(self, *words):
        return subprocess.Popen([RANKWARDEN, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=self.env)

    def ledger(self, what):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.folder / "ledger").read_text().splitlines(keepends=True)
            entries = map(json.loads, (line for line in lines if line.endswith("\n")))
            return [entry for entry in entries if entry["what"] == what]
        return []

    def events(self, node, *names):
        entries = JournalReader(self.jobs[node].run_dir / "events.jsonl").read_json()
        return [entry for entry in entries if entry["event"] in names]

    def alive_on(self, node):
        started = (each for each in self.ledger("start") if each["node"] == str(node))
        return [each for each in started if each["manner"] != "lingering" and alive(each["pid"])]

    def workers(self):
        """Those that are running, and have no reason to end."""
        ending = {entry["pid"] for entry in self.ledger("stopping")} | self.hit
        return [each for each in self.ledger("start") if each["pid"] not in ending and alive(each["pid"])]

    def pid_of(self, node, part):
        """Of the guardian, the supervisor or the template. None if there is none."""
        guardian = psutil.Process(self.jobs[node].pid)
        if part == "guardian":
            return guardian.pid
        if part == "supervisor":
            # Not from the journal, which may be waiting for the disk. No other fork of the guardian leads a session.
            forks = (each.pid for each in guardian.children() if each.cmdline() == guardian.cmdline())
            return next((pid for pid in forks if os.getsid(pid) == pid), None)
        family = [each.pid for each in guardian.children(recursive=True)]
        return next((each["pid"] for each in self.events(node, "template_started") if each["pid"] in family), None)

    def has_exited(self, node):
        return self.jobs[node].process.poll() is not None

    def is_over(self):
        return all(map(self.has_exited, self.jobs))

    def is_running(self):
        """Whether the whole group is, in one attempt."""
        wanted = self.scenario.nodes * sum(count for _, kind, count, _ in self.scenario.roles if kind != "sink")
        group = [each["attempt"] for each in self.workers() if each["kind"] != "sink"]
        return len(group) == wanted and len(set(group)) == 1

    def awaits_kept_state(self):
        """A rank gets its memory in its first commit, and waits for that while its supervisor has no descriptor."""
        keepers = {each["pid"] for each in self.workers() if each["keeps_state"]}
        return bool(keepers - {each["pid"] for each in self.ledger("committed")})

    def await_rest(self):
        wait_for(lambda: self.is_running() or any(map(self.has_exited, self.jobs)), "the job to come to rest")
