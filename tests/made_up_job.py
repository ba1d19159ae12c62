"""The journal and health of a job that is too long or too large to run in a test."""

from rankwarden.core.records import journal as j
from rankwarden.core.records.health import NodeHealth, Sample
from rankwarden.core.records.outcome import Cause, Culprit, Verdict
from rankwarden.report.timeline import Timeline

STARTED = 1_800_000_000
MIB = 2**20


class MadeUpJob:
    """Times are seconds from its start."""

    def __init__(self, ranks=2, role="default"):
        self.ranks, self.role = ranks, role
        self.records, self.health, self.starts = [], [], []
        roles = [{"name": role, "kind": "rank", "count": ranks, "command": ("train",)}]
        names = {"id": "made-up", "name": "made-up", "host": "here", "run_dir": "/run"}
        self.add(0, j.JobStarted(**names, supervisor_pid=1, max_restarts=0, roles=roles))

    def add(self, at, record):
        record.time = STARTED + at
        self.records.append(record)
        return self

    def attempt(self, start, end=None, steps=(None, None), culprit=None, traceback=None):
        """It is ready after 1 s and makes its first step after 2 s. A culprit exits 1 s before the end."""
        number = len(self.starts)
        self.starts.append(start)
        names = [{"role": self.role, "rank": rank, "index": rank, "pid": 100 + rank} for rank in range(self.ranks)]
        self.add(start, j.AttemptStarted(number, {}))
        for name in names:
            self.add(start, j.ProcessStarted(name, "rank", number, "cold"))
        self.add(start + 1, j.GroupReady(number))
        if steps is not None:
            self.add(start + 2, j.GroupProgressed())
        first, last = steps or (None, None)
        if first is not None:
            self.add(start + 2, j.StartStepLearnt(number, first, self.role))
        for name in names if end else ():
            is_culprit = name["rank"] == culprit
            self.add(end - is_culprit, j.ProcessExited(name, int(is_culprit), last))
        if culprit is not None:
            who = {"role": self.role, "rank": culprit, "pid": 100 + culprit, "host": "here"}
            blamed = Culprit(**who, cause=Cause.EXIT, message="exited", traceback=traceback)
            self.add(end - 1, j.FailureNoticed(names[culprit], number))
            self.add(end, j.AttemptFailed(number, Verdict(blamed, ()), None))
        return self

    def sample(self, times, node=0, ranks=None, **measures):
        """Each measure is a number, or a function of the rank and the time."""
        measures = {"step": 1, "memory": 500 * MIB, "rate": 2} | measures
        measures.setdefault("allocated", measures["memory"])
        for at in times:
            samples = [
                Sample(rank, **{name: each(rank, at) if callable(each) else each for name, each in measures.items()})
                for rank in ranks or range(self.ranks)
            ]
            attempt = sum(start <= at for start in self.starts) - 1
            line = NodeHealth(time=STARTED + at, seconds=5, attempt=attempt, node=node, samples={self.role: samples})
            self.health.append(line)
        return self

    def finish(self, at):
        return self.add(at, j.JobFinished("completed", 0, None))

    def timeline(self, now=None):
        records = sorted(self.records, key=lambda record: record.time)
        return Timeline([records], now and STARTED + now, [self.health])

    def report(self, now=None):
        return self.timeline(now).overview(running=now is not None)
