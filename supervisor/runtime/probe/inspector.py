"""Taking the stacks of the job's Python processes, by the gentlest way that works."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from ...core.diagnosis.holdout import Standing
from ...core.records import probe_messages as m
from ...core.records.stacks import Snapshot, Thread, parse_faulthandler
from ...frameworks.base import Framework
from ...inside.native import ASK_SIGNAL, DUMP_SIGNAL
from ...inside.patching import OUR_FOLDER
from ...system import procfs
from ..processes.inner_ranks import opened
from ..processes.member import Member
from ..processes.probe_client import Caller

_ANSWER_LIMIT = 1.0
_DUMP_PAUSE, _DUMP_LOOKS = 0.05, 20
_STATES = {"T": "paused", "t": "traced", "D": "in the kernel"}


class Inspector:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._answers: dict[Caller, m.Stacks] = {}
        self._awaited: set[Caller] = set()
        self._all_in = asyncio.Event()

    def take(self, caller: Caller, answer: m.Stacks | None) -> None:
        """None: it has gone."""
        if caller in self._awaited:
            self._awaited.remove(caller)
            if answer:
                self._answers[caller] = answer
            if not self._awaited:
                self._all_in.set()

    async def snapshots(self, members: Iterable[Member]) -> list[Snapshot]:
        async with self._turn:
            owners = {
                caller: each for each in opened(members) for caller in each.testimony.callers.values() if caller.answers
            }
            states = {caller: _state(caller) for caller in owners}
            silent = await self._ask([each for each in owners if states[each] not in ("paused", "traced")])
            dumps = await _dumps_of(silent)
            found = []
            for caller, member in owners.items():
                snapshot = Snapshot(
                    unit=member.unit,
                    rank=member.rank,
                    pid=caller.pid,
                    is_program=caller.is_program,
                    worker=caller.worker,
                    state=states[caller],
                )
                if answer := self._answers.get(caller):
                    details = {"owing_workers": answer.owing_workers, "left_group": answer.left_group}
                    found.append(replace(snapshot, threads=answer.threads, **details))
                elif caller.connected:
                    threads = dumps.get(caller, ())
                    found.append(replace(snapshot, threads=threads, holds_gil=bool(threads) and _has_thread(caller)))
            return found

    async def _ask(self, callers: Collection[Caller]) -> set[Caller]:
        """Returns those that have not answered."""
        self._answers, self._awaited = {}, {each for each in callers if "finalizing" not in each.said}
        self._all_in.clear()
        for caller in self._awaited:
            if "listening" in caller.said:
                caller.order("stacks")
            else:
                _signal_if_caught(caller, ASK_SIGNAL)
        if self._awaited:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_in.wait(), _ANSWER_LIMIT)
        silent, self._awaited = self._awaited, set()
        return silent | {each for each in callers if "finalizing" in each.said}


def standing_of(member: Member, snapshots: Iterable[Snapshot], framework: Framework) -> Standing:
    trainer = member.testimony.trainer
    own = sorted(
        (each for each in snapshots if each.unit == member.unit),
        key=lambda each: (each.pid != trainer, not each.is_program),
    )
    return Standing(
        unit=member.unit,
        snapshots=tuple(own),
        in_collective=bool(own) and framework.is_in_collective(own[0].main),
        collectives=member.testimony.counts.collectives,
    )


def _has_thread(caller: Caller) -> bool:
    return "listening" in caller.said and "finalizing" not in caller.said


def _state(caller: Caller) -> str:
    seen = procfs.sight(caller.pid)
    return _STATES.get(seen.state, "running") if seen else "running"


def _signal_if_caught(caller: Caller, signum: int) -> None:
    if "owns_stack_signal" not in caller.said and procfs.catches(caller.pid, signum):
        caller.signal(signum)


async def _dumps_of(callers: Collection[Caller]) -> dict[Caller, tuple[Thread, ...]]:
    """For those that are held in native code."""
    texts = dict.fromkeys(callers, "")
    for caller in callers:
        caller.read_dump()
        _signal_if_caught(caller, DUMP_SIGNAL)
    for _ in range(_DUMP_LOOKS if callers else 0):
        await asyncio.sleep(_DUMP_PAUSE)
        more = {caller: caller.read_dump() for caller in callers}
        texts = {caller: texts[caller] + more[caller] for caller in callers}
        if all(texts[caller] or not caller.connected for caller in callers) and not any(more.values()):
            break
    return {caller: _threads(text) for caller, text in texts.items()}


def _threads(dump: str) -> tuple[Thread, ...]:
    stacks = (frames for _, frames in reversed(parse_faulthandler(dump)))
    theirs = (tuple(frame for frame in frames if not frame.file.startswith(OUR_FOLDER)) for frames in stacks)
    return tuple(
        Thread("thread" if age else "MainThread", frames) for age, frames in enumerate(theirs) if frames or not age
    )
