"""What the Python processes of one member have reported."""

import math

from msgspec.structs import replace

from ...core.diagnosis.exits import ScriptEnd
from ...core.health.history import History
from ...core.records import probe_messages as m
from ...core.records.evidence import DeadThread, Raised, Tally
from ...core.records.probe_messages import Counts, Fact
from .probe_client import ProbeClient

_REMEMBERED_WORKERS = 256


class ProbeReports:
    def __init__(self, of_inner_rank: bool = False) -> None:
        self._of_inner_rank = of_inner_rank
        self.clients: dict[int, ProbeClient] = {}
        #: The pids of its programs. Under a shell, one that has ended is dropped when the next begins.
        self.programs: list[int] = []
        #: The process that last reported progress.
        self.trainer: int | None = None
        self.counts = Counts()
        self.history = History()
        self.lines = 0
        #: Its DataLoader workers by pid, dead ones too.
        self.workers: dict[int, int] = {}
        #: What faulthandler wrote as a process crashed, by pid.
        self.crashes: dict[int, str] = {}
        self.groups_joined = 0
        #: Several of its processes have been in a default group at once, as under `torch.multiprocessing.spawn`.
        self._is_several_ranks = False
        self.dead_thread: DeadThread | None = None
        self.script = ScriptEnd()

    @property
    def step(self) -> int | None:
        return self.counts.script_step

    @property
    def can_be_compared(self) -> bool:
        """Whether its counts say how it stands against other ranks."""
        return not (self._is_several_ranks or self.script.is_exiting or self.script.left_after is not None)

    @property
    def tally(self) -> Tally:
        counts = self.counts
        if self._is_several_ranks:
            return Tally(self.groups_joined)
        position = self.groups_joined, counts.world_collectives, self.script.left_after
        return Tally(*position, counts.group_rank, counts.groups, counts.joining)

    @property
    def is_saving(self) -> bool:
        return any(Fact.CHECKPOINTING in client.facts for client in self.clients.values())

    def take(self, client: ProbeClient, message: m.Message) -> None:
        match message:
            case m.Hello():
                client.is_program, client.answers = message.program, message.answers
                if self._is_own(client) and message.again and client.pid in self.programs:
                    self.script.vanished = False
                elif self._is_own(client):
                    self.programs = [pid for pid in self.programs if pid in self.clients and pid != client.pid]
                    if not self.programs:
                        self.script, self.dead_thread = ScriptEnd(), None
                    self.programs.append(client.pid)
                self.clients[client.pid] = client
            case m.Notice(what=what):
                client.facts.add(what)
                if what == Fact.JOINED_GROUP:
                    self.groups_joined += 1
                    self.script.left_after, self.script.leaving_at, self.script.handled = None, math.inf, None
                    self.counts = replace(self.counts, world_collectives=0, group_rank=None, groups=(), joining=None)
                    self._is_several_ranks |= sum(what in each.facts for each in self.clients.values()) > 1
                elif what == Fact.CHECKPOINT_OVER:
                    client.facts.discard(Fact.CHECKPOINTING)
                elif what in (Fact.SIGTERM_PENDING, Fact.HOLDING_SIGTERM, Fact.UNWINDING) and self._is_own(client):
                    self.script.sigterm_at = min(self.script.sigterm_at, message.at)
            case m.Raised() if self._is_own(client) and not (self.script.raised and self.script.raised.uncaught):
                self.script.raised = Raised(message.message, message.traceback, message.at, message.uncaught)
            case m.Handled() if self._is_own(client):
                self.script.handled = Raised(message.message, message.traceback, message.at, uncaught=False)
            case m.StuckIn(message=text) if self._is_own(client):
                self.script.stuck_in = Raised(text, message.traceback, uncaught=False) if text else None
            case m.ThreadDied():
                self.dead_thread = DeadThread(message.name, message.message, message.traceback)
            case m.Exiting() | m.Finalizing():
                client.facts.add(Fact.EXITING if isinstance(message, m.Exiting) else Fact.FINALIZING)
                if self._is_own(client):
                    self.script.is_exiting, self.script.exit_code = True, message.code
                    self.script.leaving_at = min(self.script.leaving_at, message.at)
            case m.Progress(counts=counts):
                client.counts = counts
                if any(counts.position) or counts.groups or counts.joining is not None or client.pid == self.trainer:
                    self.trainer, self.counts = client.pid, counts
                    self.history.add(message.at, counts)
            case m.LeftGroup():
                self.script.left_after, self.script.leaving_at = (
                    message.collectives,
                    min(self.script.leaving_at, message.at),
                )
            case m.Worker(index=index):
                client.worker = self.workers[client.pid] = index or 0
                _trim(self.workers)

    def _is_own(self, client: ProbeClient) -> bool:
        """How the ranks of a nested torchrun end says nothing of the unit, since torchrun may restart them."""
        return client.is_program and (self._of_inner_rank or client.nested is None)

    def disconnect(self, client: ProbeClient) -> None:
        if self.clients.get(client.pid) is client:
            del self.clients[client.pid]
        self.script.vanished |= self._is_own(client) and Fact.FINALIZING not in client.facts
        if "Fatal Python error" in (dump := client.read_dump()):
            self.crashes[client.pid] = dump
            _trim(self.crashes)


def _trim(by_pid: dict[int, int] | dict[int, str]) -> None:
    if len(by_pid) > _REMEMBERED_WORKERS:
        del by_pid[next(iter(by_pid))]
