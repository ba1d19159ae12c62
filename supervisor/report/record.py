"""The state of a job, as a fold over its journal. Everything that reports reads this."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

JOURNAL_VERSION = 1
RESULT_VERSION = 1

Entry = Mapping[str, Any]


def read_journal(path: Path) -> Iterator[Entry]:
    """The entries that are whole. A crash or a full disk can leave a torn line anywhere."""
    try:
        with open(path, "rb") as journal:
            for line in journal:
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(entry, dict) and isinstance(entry.get("event"), str) and "time" in entry:
                    yield entry
    except OSError:
        return


class JobRecord:
    def __init__(self) -> None:
        self.id = self.name = self.host = self.run_dir = self.containment = ""
        self.supervisor_pid: int | None = None
        self.roles: list[Entry] = []
        self.max_restarts = 0
        self.started = self.updated = 0.0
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
            record.apply(entry)
        return record

    def apply(self, entry: Entry) -> None:
        self.started = self.started or entry["time"]
        if self.outcome is None:
            self.updated = entry["time"]
        match entry["event"]:
            case "job_started":
                self.id, self.name, self.host = entry["id"], entry["name"], entry["host"]
                self.run_dir, self.containment = entry["run_dir"], entry["containment"]
                self.supervisor_pid, self.roles = entry["supervisor_pid"], entry["roles"]
                self.max_restarts = entry["max_restarts"]
            case "attempt_started":
                self.attempts = entry["attempt"] + 1
                self.leftovers = {}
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
            case "stop_requested":
                self.stop = entry
            case "process_killed":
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

    def _owner(self, entry: Entry) -> Entry:
        return {"role": entry["role"], "rank": entry["rank"], "attempt": self.attempts - 1}

    def _listed(self, entry: Entry) -> list[Entry]:
        return [{**self._owner(entry), **process} for process in entry["processes"]]
