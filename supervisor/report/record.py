"""The state of a job, built up from its journal. Status, messages, the last screen and the result use it."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..core.records import journal as j
from ..core.records.journal_format import ListedProcess, ListedRole, ProcessName, ProcessRecord, Record
from ..plan import placeholders
from ..plan.model import Kind
from . import kept_state
from .open_warnings import OpenWarnings
from .wording import Entry, command_line, culprit_line, main_role

RESULT_VERSION = 1
#: `result.json` lists the first failure and the latest ones, this many in all. The journal has the rest.
_HISTORY = 100

_PROCESS_STATES: dict[type[Record], str] = {
    j.ProcessStarted: "starting",
    j.ProcessNotStarted: "not started",
    j.ProcessReady: "running",
    j.ProcessSignalled: "stopping",
    j.ProcessExited: "exited",
    j.ProcessStuck: "stuck",
}
JOB_STATES: dict[type[Record], str] = {
    j.AttemptStarted: "starting",
    j.GroupReady: "running",
    j.FailureNoticed: "stopping",
    j.StageStopping: "stopping",
    j.StopRequested: "stopping",
    j.RestartRequested: "restarting",
    j.RestartPlanned: "restarting",
    j.GroupChanging: "restarting",
    j.NodesAwaited: "waiting",
    j.StoreAwaited: "waiting",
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
        **{key: [] for key in ("cut_short", "history", "left_early", "leftovers", "stuck")},
        **dict.fromkeys(("fatal_status", "kept_state", "id", "name", "started", "finished")),
    }


def furthest_step(processes: Iterable[Entry]) -> int | None:
    steps = (each["step"] for each in processes if each["kind"] == Kind.RANK.value and each["step"] is not None)
    return max(steps, default=None)


class JobRecord:
    def __init__(self) -> None:
        self.id = self.name = self.host = self.run_dir = ""
        #: What the job runs under, for messages. It is not in the journal, so the supervisor sets it.
        self.runs_under = "the host"
        self.supervisor_pid: int | None = None
        self.roles: list[ListedRole] = []
        self.max_restarts = 0
        #: For a job on several nodes: where they meet, the latest attempt's hosts, and this one's place among them.
        self.cluster: str | None = None
        self.nodes: list[str] = []
        self.node: int | None = None
        self.started = self.updated = 0.0
        self.state = "starting"
        self.ports: Mapping[str, int] = {}
        #: The latest process of each unit, by role and index.
        self.processes: dict[tuple[str, int], dict[str, Any]] = {}
        self.attempts = 0
        self.processes_started = 0
        self.history: list[Entry] = []
        self.failed_at: float | None = None
        self.warnings = OpenWarnings()
        self._last_step: int | None = None
        self.stop: j.StopRequested | None = None
        self.refusal: str | None = None
        self.cut_short: list[Entry] = []
        #: What the latest attempt left behind, by pid.
        self.leftovers: dict[int, Entry] = {}
        self.stuck: list[Entry] = []
        self.left_early: list[Entry] = []
        self.kept_state: Entry | None = None
        self.outcome: str | None = None
        self.exit_code: int | None = None
        self.fatal_status: int | None = None
        self.verdict: Entry | None = None

    @classmethod
    def of(cls, records: Iterable[Record]) -> "JobRecord":
        job = cls()
        for record in records:
            # An error over one record must not hide the rest.
            with contextlib.suppress(Exception):
                job.apply(record)
        return job

    def apply(self, record: Record) -> None:
        self.started = self.started or record.time
        if self.outcome is None:
            self.updated = record.time
            self.state = self._state_after(record)
            self.warnings.apply(record, self.roles)
        if isinstance(record, ProcessRecord) and type(record) in _PROCESS_STATES:
            self._follow_process(record)
        self.kept_state = kept_state.folded(self.kept_state, record)
        match record:
            case j.JobStarted():
                self.id, self.name, self.host, self.run_dir = record.id, record.name, record.host, record.run_dir
                self.supervisor_pid, self.roles = record.supervisor_pid, record.roles
                self.max_restarts, self.cluster = record.max_restarts, record.cluster
                self.state = "waiting" if self.cluster else self.state
            case j.NodesAgreed():
                self.attempts, self.nodes, self.node = record.attempt + 1, record.hosts, record.node
                self.state = "spare" if self.node is None else self.state
            case j.AttemptStarted(attempt, ports):
                self.attempts, self.leftovers, self.ports = attempt + 1, {}, ports
                self.cut_short = [each for each in self.cut_short if each["attempt"] > self.attempts - _HISTORY]
            case j.ProcessStarted():
                self.processes_started += 1
            case j.AttemptFailed(attempt, verdict, refusal):
                failure = {"attempt": attempt, "culprit": verdict.culprit, "victims": verdict.victims}
                self.history.append(msgspec.to_builtins(failure))
                self.refusal, self.failed_at = refusal or None, record.time
                if len(self.history) > _HISTORY:
                    del self.history[1]
            case j.RanksLeftEarly(ranks):
                self.left_early = list(msgspec.to_builtins(ranks))
            case j.StopRequested():
                self.stop = record
            case j.ProcessKilled() | j.ProcessCannotUnwind() | j.ProcessExitTimedOut() | j.ProcessReleased():
                self.cut_short.append({**self._owner(record.process), "pid": record.process["pid"]})
            case j.LeftoversSignalled(process, processes) | j.LeftoversKilled(process, processes):
                left = self._listed(process, processes)
                self.leftovers |= {each["pid"]: each for each in left}
                if isinstance(record, j.LeftoversKilled):
                    self.cut_short += left
            case j.ProcessStuck(process, processes):
                self.stuck += self._listed(process, processes)
            case j.JobFinished(outcome, exit_code, ending_verdict, fatal_status):
                self.outcome, self.exit_code, self.fatal_status = outcome, exit_code, fatal_status
                self.verdict = msgspec.to_builtins(ending_verdict)
                self._last_step = None if record.step is msgspec.UNSET else record.step

    def _state_after(self, record: Record) -> str:
        match record:
            case j.StageStopping() if self.state == "restarting":
                return self.state
            case j.FailureNoticed(will_restart=True):
                return "restarting"
            case j.AttemptFailed() if record.refusal is not None:
                return "stopping"
        return JOB_STATES.get(type(record), self.state)

    @property
    def shown_state(self) -> str:
        return "stalled" if self.warnings.since(j.GroupStill) else self.state

    @property
    def step(self) -> int | None:
        """The journal has a process's step only once that has exited."""
        return furthest_step(self.processes.values()) if self._last_step is None else self._last_step

    def result(self) -> dict[str, object]:
        """The contents of `result.json`."""
        return {
            "version": RESULT_VERSION,
            "outcome": self.outcome,
            "exit_code": self.exit_code,
            "fatal_status": self.fatal_status,
            "attempts": self.attempts,
            "culprit": self.verdict["culprit"] if self.verdict else None,
            "victims": self.verdict["victims"] if self.verdict else [],
            "cut_short": self.cut_short,
            "history": self.history,
            "left_early": self.left_early,
            "leftovers": list(self.leftovers.values()),
            "stuck": self.stuck,
            "kept_state": self.kept_state,
            "id": self.id,
            "name": self.name,
            "started": self.started,
            "finished": self.updated,
        }

    def status(self, running: bool = True) -> dict[str, Any]:
        """What `status --json` prints, less what only a running supervisor knows."""
        lost = {"state": "gone"} if self.outcome is not None or not running else {}
        processes = [
            each | (lost if each["state"] in ("starting", "running", "stopping") else {})
            for each in sorted(self.processes.values(), key=self._start_order)
        ]
        return self.overview(running) | {"processes": processes}

    def overview(self, running: bool = True) -> dict[str, Any]:
        """The status, without its processes."""
        over = self.outcome is not None or not running
        roles = [{**role, "command": list(map(placeholders.shown, role["command"]))} for role in self.roles]
        culprit, failed_at = self.history[-1]["culprit"] if self.history else None, self.failed_at
        if self.has_unlisted_failure and self.verdict:
            culprit, failed_at = self.verdict["culprit"], self.updated
        return {
            "id": self.id,
            "name": self.name,
            "host": self.host,
            "run_dir": self.run_dir,
            "state": self.outcome or ("crashed" if over else self.shown_state),
            "outcome": self.outcome,
            "exit_code": self.exit_code,
            "attempts": self.attempts,
            "started": self.started,
            "finished": self.updated if over else None,
            "supervisor_pid": self.supervisor_pid,
            "ports": self.ports,
            "node": self.node,
            "nodes": self.nodes,
            "kept_state": self.kept_state,
            "last_failure": culprit_line(culprit, self.roles) if culprit else None,
            "last_failure_time": failed_at,
            "stalled_since": None if over else self.warnings.since(j.GroupStill),
            "last_progress": None,
            "warnings": [] if over else self.warnings.for_status(),
            "step": self.step,
            "command": command_line(role["command"]) if (role := main_role(roles)) else None,
            "roles": roles,
        }

    @property
    def has_unlisted_failure(self) -> bool:
        """It has ended by a failure that was no attempt's, such as the loss of its supervisor or of the store."""
        if self.verdict is None:
            return False
        # Between nodes, a long message may have been cut.
        beginning = self.verdict["culprit"]["message"][:80]
        return not (self.history and self.history[-1]["culprit"]["message"].startswith(beginning))

    def _start_order(self, process: Entry) -> tuple[int, int, int]:
        names, kinds = [role["name"] for role in self.roles], [kind.value for kind in Kind]
        position = names.index(process["role"]) if process["role"] in names else 0
        return kinds.index(self.roles[position]["kind"]) if self.roles else 0, position, process["index"]

    def _follow_process(self, record: ProcessRecord) -> None:
        name = record.process
        key = name["role"], name["index"]
        if isinstance(record, j.ProcessStarted | j.ProcessNotStarted):
            kind, attempt = (record.kind, record.attempt) if isinstance(record, j.ProcessStarted) else (None, None)
            identity = {"role": name["role"], "kind": kind, **name, "attempt": attempt}
            self.processes[key] = identity | {
                "status": None,
                "step": None,
                "straggler": False,
                "health": None,
                "children": [],
            }
        # On a full disk, the line about its start may be missing.
        if process := self.processes.get(key):
            status, step = (record.status, record.step) if isinstance(record, j.ProcessExited) else (None, None)
            process.update(state=_PROCESS_STATES[type(record)], status=status, step=step)

    def _owner(self, process: ProcessName) -> Entry:
        return {"role": process["role"], "rank": process["rank"], "attempt": self.attempts - 1}

    def _listed(self, owner: ProcessName, processes: Iterable[ListedProcess]) -> list[Entry]:
        return [{**self._owner(owner), **process} for process in processes]
