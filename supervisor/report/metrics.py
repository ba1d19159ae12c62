"""A job's Prometheus metrics: counts from its journal, and what its processes use at the moment of a scrape."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..core.records import journal as j
from ..core.records.journal_format import Record
from ..core.records.outcome import Cause, Outcome
from .wording import Entry

_STATES = ["waiting", "spare", "starting", "running", "stalled", "stopping", "restarting"]
_STATES += [each.value for each in Outcome]
_RECOVERY_ENDS: dict[type[Record], str] = {j.GroupReady: "ready", j.GroupProgressed: "first_step"}
#: For each rank: the metric, the key of its figure, what to divide that by, and its meaning.
_OF_A_RANK = (
    ("step", "step", 1, "Its step."),
    ("steps_per_second", "rate", 1, "Its step rate."),
    ("waiting_ratio", "waited", 1, "The share of the time for which other ranks kept it waiting."),
    ("straggler", "straggler", 1, "1 while it is a straggler."),
    ("memory_bytes", "memory", 1, "Its memory with its descendants', counting shared pages once."),
    ("cpu_cores", "cpu", 100, "The cores that it and its descendants keep busy."),
    ("gpu_busy_ratio", "gpu", 100, "The share of the time for which its GPUs are busy."),
    ("gpu_memory_bytes", "gpu_memory", 1, "Its memory on GPUs."),
)
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics(Collector):
    """`on_record` runs on the supervisor's loop, and `collect` on the server's thread."""

    def __init__(self, get_status: Callable[[], Entry], roles: Sequence[str]) -> None:
        self.registry = CollectorRegistry()
        self._get_status = get_status
        self._roles = roles
        self._failures = Counter("rankwarden_failures", "Failed attempts.", ["cause"], registry=self.registry)
        self._recovery = Histogram(
            "rankwarden_recovery_seconds",
            "From noticing a failure until the group is back.",
            ["until"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self._noticed_at: dict[type[Record], float] = {}
        self._lock = threading.Lock()
        self._cpu = dict.fromkeys(roles, 0.0)
        self._cpu_seen: dict[psutil.Process, float] = {}
        for cause in Cause:
            self._failures.labels(cause.value)
        self.registry.register(self)

    def on_record(self, record: Record) -> None:
        match record:
            case j.AttemptFailed(verdict=verdict):
                self._failures.labels(verdict.culprit.cause.value).inc()
            case j.FailureNoticed():
                self._noticed_at = dict.fromkeys(_RECOVERY_ENDS, record.time) | self._noticed_at
            case _ if (kind := type(record)) in self._noticed_at:
                self._recovery.labels(_RECOVERY_ENDS[kind]).observe(record.time - self._noticed_at.pop(kind))

    def collect(self) -> list[Metric]:
        with self._lock:
            return list(self._families())

    def _families(self) -> Iterator[Metric]:
        status = self._get_status()
        info = GaugeMetricFamily("rankwarden_job_info", "The job.", labels=["id", "name"])
        info.add_metric([_label(status["id"]), _label(status["name"])], 1)
        state = GaugeMetricFamily("rankwarden_state", "1 for the state that the job is in.", labels=["state"])
        for each in _STATES:
            state.add_metric([each], each == status["state"])
        yield from (info, state, CounterMetricFamily("rankwarden_attempts", "Attempts begun.", status["attempts"]))
        if kept := status["kept_state"]:
            yield GaugeMetricFamily(
                "rankwarden_kept_step", "The newest step that every rank has kept.", kept["step"] or 0
            )
            yield CounterMetricFamily("rankwarden_steps_lost", "Steps done again after resumes.", kept["steps_lost"])

        families: dict[str, Any] = {
            "steps": GaugeMetricFamily("rankwarden_steps", "The lowest step of the role's processes.", labels=["role"]),
            "count": GaugeMetricFamily("rankwarden_processes", "Live processes, with descendants.", labels=["role"]),
            "memory": GaugeMetricFamily("rankwarden_memory_bytes", "The sum of their resident sets.", labels=["role"]),
            "cpu": CounterMetricFamily("rankwarden_cpu_seconds", "Their CPU time, as of each scrape.", labels=["role"]),
        }
        before, self._cpu_seen = self._cpu_seen, {}
        for role in self._roles:
            for name, value in self._measure(
                role, [each for each in status["processes"] if each["role"] == role], before
            ).items():
                families[name].add_metric([_label(role)], value)
        yield from families.values()
        yield from _of_ranks(status["processes"])

    def _measure(self, role: str, rows: list[Entry], before: dict[psutil.Process, float]) -> dict[str, float]:
        launched = [row for row in rows if row["status"] is None and row["pid"]]
        count = memory = 0
        for row in [*launched, *(child for each in rows for child in each["children"])]:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(row["pid"])
                self._cpu_seen[process] = used = sum(process.cpu_times()[:2])
                self._cpu[role] += max(0, used - before.get(process, 0))
                count, memory = count + 1, memory + process.memory_info().rss
        steps = [row["step"] for row in rows if row["step"] is not None]
        return {"count": count, "memory": memory, "cpu": self._cpu[role]} | ({"steps": min(steps)} if steps else {})


def _of_ranks(processes: Sequence[Entry]) -> Iterator[Metric]:
    """From each rank's latest sample. The ranks inside a launcher are among its children."""
    rows = [(process["role"], each) for process in processes for each in (process, *process["children"])]
    ranks = {(_label(role), str(each["rank"])): {**each["health"], **each} for role, each in rows if each.get("health")}
    for name, key, unit, meaning in _OF_A_RANK:
        family = GaugeMetricFamily(f"rankwarden_rank_{name}", meaning, labels=["role", "rank"])
        for labels, figures in ranks.items():
            if figures[key] is not None:
                family.add_metric(labels, figures[key] / unit)
        yield family


def _label(text: str) -> str:
    return text.encode(errors="replace").decode()
