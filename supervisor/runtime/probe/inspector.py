"""Taking the stacks of the job's Python processes: from the probe's thread, or else by a signal."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from ...core.records import probe_messages as m
from ...core.records.probe_messages import Fact
from ...core.records.stacks import Snapshot, Thread, parse_faulthandler
from ...inside.compat.cpython.signals import ASK_SIGNAL, DUMP_SIGNAL
from ...inside.patching import OUR_FOLDER
from ...report import source_code
from ...system import procfs
from ...system.threads import BoundedWait
from ..processes.inner_ranks import with_inner_ranks
from ..processes.member import Member
from ..processes.probe_client import ProbeClient

_ANSWER_LIMIT, _QUICK_ANSWER_LIMIT, _SOURCE_WAIT = 1.0, 0.4, 0.5
_DUMP_POLL_INTERVAL, _DUMP_POLLS = 0.05, 20
_ANSWERED = [name for name in m.Stacks.__struct_fields__ if name in Snapshot.__struct_fields__]
_STATES = {"T": "paused", "t": "traced", "D": "in the kernel"}


class Inspector:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._answers: dict[ProbeClient, m.Stacks] = {}
        self._awaited: set[ProbeClient] = set()
        self._all_in = asyncio.Event()
        self._source_reads = BoundedWait(_SOURCE_WAIT)

    def take(self, client: ProbeClient, answer: m.Stacks | None) -> None:
        """`answer` is None if the process has disconnected."""
        if client in self._awaited:
            self._awaited.remove(client)
            if answer:
                self._answers[client] = answer
            if not self._awaited:
                self._all_in.set()

    async def snapshots(
        self, members: Iterable[Member], waits: bool = False, no_signals: bool = False
    ) -> list[Snapshot]:
        """`waits` adds what each waits for. With `no_signals`, one whose probe's thread is silent has no stack."""
        found = await self._take(members, waits, no_signals, _ANSWER_LIMIT)
        await self.read_source(found)
        return found

    async def quick_snapshots(self, members: Iterable[Member]) -> list[Snapshot]:
        """For sampling again and again. An answer that comes too late counts for the next sample."""
        return await self._take(members, waits=True, no_signals=True, limit=_QUICK_ANSWER_LIMIT)

    async def _take(self, members: Iterable[Member], waits: bool, no_signals: bool, limit: float) -> list[Snapshot]:
        async with self._lock:
            owners = {
                client: each
                for each in with_inner_ranks(members)
                for client in each.reports.clients.values()
                if client.answers
            }
            states = {client: _state(client) for client in owners}
            able = [each for each in owners if states[each] not in ("paused", "traced")]
            silent = await self._ask([each for each in able if _has_thread(each) or not no_signals], waits, limit)
            dumps = await _dumps_of(() if no_signals else silent)
            found = []
            for client, member in owners.items():
                snapshot = Snapshot(
                    unit=member.unit,
                    rank=member.rank,
                    pid=client.pid,
                    is_program=client.is_program,
                    worker=client.worker,
                    state=states[client],
                )
                if answer := self._answers.get(client):
                    found.append(replace(snapshot, **{name: getattr(answer, name) for name in _ANSWERED}))
                elif client.connected:
                    threads = dumps.get(client, ())
                    found.append(replace(snapshot, threads=threads, holds_gil=bool(threads) and _has_thread(client)))
        return found

    async def read_source(self, snapshots: Collection[Snapshot]) -> None:
        """So that these stacks are shown with their lines of code."""
        await self._source_reads.run(lambda: source_code.read_for_snapshots(snapshots))

    async def _ask(self, clients: Collection[ProbeClient], waits: bool, limit: float) -> set[ProbeClient]:
        """Returns those that have not answered."""
        self._answers, self._awaited = {}, {each for each in clients if Fact.FINALIZING not in each.facts}
        self._all_in.clear()
        for client in self._awaited:
            if Fact.LISTENING in client.facts:
                client.order("stacks", *["waits"] * waits)
            else:
                _signal_if_caught(client, ASK_SIGNAL)
        if self._awaited:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_in.wait(), limit)
        silent, self._awaited = self._awaited, set()
        return silent | {each for each in clients if Fact.FINALIZING in each.facts}


def _has_thread(client: ProbeClient) -> bool:
    return Fact.LISTENING in client.facts and Fact.FINALIZING not in client.facts


def _state(client: ProbeClient) -> str:
    seen = procfs.info_of(client.pid)
    return _STATES.get(seen.state, "running") if seen else "running"


def _signal_if_caught(client: ProbeClient, signum: int) -> None:
    if Fact.OWNS_STACK_SIGNAL not in client.facts and procfs.catches(client.pid, signum):
        client.signal(signum)


async def _dumps_of(clients: Collection[ProbeClient]) -> dict[ProbeClient, tuple[Thread, ...]]:
    """Stacks from faulthandler, for processes that are blocked in native code."""
    texts = dict.fromkeys(clients, "")
    for client in clients:
        client.read_dump()
        _signal_if_caught(client, DUMP_SIGNAL)
    for _ in range(_DUMP_POLLS if clients else 0):
        await asyncio.sleep(_DUMP_POLL_INTERVAL)
        more = {client: client.read_dump() for client in clients}
        texts = {client: texts[client] + more[client] for client in clients}
        if all(texts[client] or not client.connected for client in clients) and not any(more.values()):
            break
    return {client: _threads(text) for client, text in texts.items()}


def _threads(dump: str) -> tuple[Thread, ...]:
    stacks = (frames for _, frames in reversed(parse_faulthandler(dump)))
    theirs = (tuple(frame for frame in frames if not frame.file.startswith(OUR_FOLDER)) for frames in stacks)
    return tuple(
        Thread("thread" if age else "MainThread", frames) for age, frames in enumerate(theirs) if frames or not age
    )
