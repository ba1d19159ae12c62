"""The state of a job, as a fold over its journal. Everything that reports reads this."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..plan.model import Kind
from .wording import Entry as Entry
from .wording import culprit_line

JOURNAL_VERSION = 1
RESULT_VERSION = 1
#: `result.json` lists the first failure and the latest ones, this many in all. The journal has the rest.
_HISTORY = 100


class JournalReader:
    """Gives the entries that are whole. A crash or a full disk can leave a torn line anywhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Entry]:
        """What has been added since the last call."""
        with contextlib.suppress(OSError), open(self._path, "rb") as journal:
            journal.seek(self._offset)
            for line in journal:
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = None
                if entry is not None or line.endswith(b"\n"):
                    self._offset += len(line)
                if isinstance(entry, dict) and isinstance(entry.get("event"), str) and "time" in entry:
                    yield entry


def read_journal(path: Path) -> Iterator[Entry]:
    return JournalReader(path).read()


_PROCESS_STATES = {
    "process_started": "starting",
    "process_not_started": "not started",
    "process_ready": "running",
    "process_signalled": "stopping",
    "process_exited": "exited",
    "process_stuck": "stuck",
}
_JOB_STATES = {
    "attempt_started": "starting",
    "group_ready": "running",
    "failure_noticed": "stopping",
    "stage_stopping": "stopping",
    "stop_requested": "stopping",
    "restart_requested": "restarting",
    "restart_planned": "restarting",
    "group_changing": "restarting",
    "nodes_awaited": "waiting",
}


def bare_result(outcome: str, exit_code: int, verdict: Entry | None) -> dict[str, object]:
    """`result.json` with all its keys, for when the fold cannot give it."""
    return {
        "version": RESULT_VERSION,
        "outcome": outcome,
        "exit_code": exit_code,
        "attempts": 0,
        "culprit": verdict["culprit"] if verdict else None,
        "victims": verdict["victims"] if verdict else [],
        **{key: [] for key in ("cut_short", "history", "leftovers", "stuck")},
        **dict.fromkeys(("id", "name", "started", "finished")),
    }


class JobRecord:
    def __init__(self) -> None:
        self.id = self.name = self.host = self.run_dir = ""
        self.supervisor_pid: int | None = None
        self.roles: list[Entry] = []
        self.max_restarts = 0
        #: For a job on several nodes: where they meet, the latest attempt's hosts, and this one's place among them.
        self.cluster: str | None = None
        self.nodes: list[str] = []
        self.node: int | None = None
        self.started = self.updated = 0.0
        self.state = "starting"
        self.ports: Mapping[str, int] = {}
        #: The latest life of each role's each process.
        self.processes: dict[tuple[str, int], dict[str, Any]] = {}
        self.attempts = 0
        self.processes_started = 0
        self.history: list[Entry] = []
        self.stop: Entry | None = None
        self.refusal: str | None = None
        self.cut_short: list[Entry] = []
        #: What the latest attempt left behind, by pid.
        self.leftovers: dict[int, Entry] = {}
        self.stuck: list[Entry] = []
        self.outcome: str | None = None
        self.exit_code: int | None = None
        self.verdict: Entry | None = None

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "JobRecord":
        record = cls()
        for entry in entries:
            # One damaged entry must not hide the rest.
            with contextlib.suppress(Exception):
                record.apply(entry)
        return record

    def apply(self, entry: Entry) -> None:
        self.started = self.started or entry["time"]
        if self.outcome is None:
            self.updated = entry["time"]
            if not (self.state == "restarting" and entry["event"] == "stage_stopping"):
                self.state = _JOB_STATES.get(entry["event"], self.state)
        if entry["event"] in _PROCESS_STATES:
            self._follow_process(entry)
        match entry["event"]:
            case "job_started":
                self.id, self.name, self.host = entry["id"], entry["name"], entry["host"]
                self.run_dir = entry["run_dir"]
                self.supervisor_pid, self.roles = entry["supervisor_pid"], entry["roles"]
                self.max_restarts = entry["max_restarts"]
                self.cluster = entry.get("cluster")
                self.state = "waiting" if self.cluster else self.state
            case "nodes_agreed":
                self.attempts, self.nodes, self.node = entry["attempt"] + 1, entry["hosts"], entry["node"]
                self.state = "spare" if self.node is None else self.state
            case "attempt_started":
                self.attempts = entry["attempt"] + 1
                self.leftovers, self.ports = {}, entry.get("ports", {})
                self.cut_short = [each for each in self.cut_short if each["attempt"] > self.attempts - _HISTORY]
            case "process_started":
                self.processes_started += 1
            case "attempt_failed":
                verdict = entry["verdict"]
                self.history.append(
                    {
                        "attempt": entry["attempt"],
                        "culprit": verdict["culprit"],
                        "victims": verdict["victims"],
                    }
                )
                self.refusal = entry.get("refusal")
                if len(self.history) > _HISTORY:
                    del self.history[1]
            case "stop_requested":
                self.stop = entry
            case "process_killed" | "process_cannot_unwind" | "process_exit_timed_out":
                self.cut_short.append({**self._owner(entry), "pid": entry["pid"]})
            case "leftovers_signalled" | "leftovers_killed":
                left = self._listed(entry)
                self.leftovers |= {process["pid"]: process for process in left}
                if entry["event"] == "leftovers_killed":
                    self.cut_short += left
            case "process_stuck":
                self.stuck += self._listed(entry)
            case "job_finished":
                self.outcome, self.exit_code, self.verdict = (
                    entry["outcome"],
                    entry["exit_code"],
                    entry["verdict"],
                )

    def result(self) -> dict[str, object]:
        """The contents of `result.json`."""
        return {
            "version": RESULT_VERSION,
            "outcome": self.outcome,
            "exit_code": self.exit_code,
            "attempts": self.attempts,
            "culprit": self.verdict["culprit"] if self.verdict else None,
            "victims": self.verdict["victims"] if self.verdict else [],
            "cut_short": self.cut_short,
            "history": self.history,
            "leftovers": list(self.leftovers.values()),
            "stuck": self.stuck,
            "id": self.id,
            "name": self.name,
            "started": self.started,
            "finished": self.updated,
        }

    def status(self, running: bool = True) -> dict[str, Any]:
        """What `status --json` prints, less what only a running supervisor knows."""
        over = self.outcome is not None or not running
        lost = {"state": "gone"} if over else {}
        return {
            "id": self.id,
            "name": self.name,
            "host": self.host,
            "run_dir": self.run_dir,
            "state": self.outcome or ("crashed" if over else self.state),
            "outcome": self.outcome,
            "exit_code": self.exit_code,
            "attempts": self.attempts,
            "started": self.started,
            "finished": self.updated if over else None,
            "supervisor_pid": self.supervisor_pid,
            "ports": self.ports,
            "node": self.node,
            "nodes": self.nodes,
            "last_failure": culprit_line(self.history[-1]["culprit"], self.roles) if self.history else None,
            "processes": [
                each | (lost if each["state"] in ("starting", "running", "stopping") else {})
                for each in sorted(self.processes.values(), key=self._start_order)
            ],
        }

    def _start_order(self, process: Entry) -> tuple[int, int, int]:
        names, kinds = [role["name"] for role in self.roles], [kind.value for kind in Kind]
        position = names.index(process["role"]) if process["role"] in names else 0
        return kinds.index(self.roles[position]["kind"]) if self.roles else 0, position, process["index"]

    def _follow_process(self, entry: Entry) -> None:
        key = entry["role"], entry["index"]
        if entry["event"] in ("process_started", "process_not_started"):
            identity = {name: entry.get(name) for name in ("role", "kind", "rank", "index", "pid", "attempt")}
            self.processes[key] = identity | {"status": None, "step": None, "straggler": False, "children": []}
        # A full disk can have cost the journal the line of its start.
        if process := self.processes.get(key):
            process.update(state=_PROCESS_STATES[entry["event"]], status=entry.get("status"), step=entry.get("step"))

    def _owner(self, entry: Entry) -> Entry:
        return {"role": entry["role"], "rank": entry["rank"], "attempt": self.attempts - 1}

    def _listed(self, entry: Entry) -> list[Entry]:
        return [{**self._owner(entry), **process} for process in entry["processes"]]
