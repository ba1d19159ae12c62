"""Kept state across attempts. Nothing here happens, and no port is opened, until a rank calls `keep_state`."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import TypeVar

from ...core.records import probe_messages as m
from ...core.records import state_journal as j
from ...core.records.journal_format import Record
from ...core.records.orders import RestartDecision
from ...core.records.outcome import Cause
from ...core.records.placement import Placement
from ...core.state.choice import Inventory, Resumption
from ...core.state.repeats import Repeats
from ...inside.state import table as t
from ...plan.model import Kind
from ...report import kept_state
from ..journal import Journal
from ..peers import Details, Peers
from ..processes.member import Member
from ..processes.probe_client import ProbeClient
from ..processes.retrying import retrying_on_loop
from ..startup.run import Run
from .attempt import KeptAttempt, has_room
from .disk import Disk
from .folder import GIVEN_UP, Overwritten
from .network import Network
from .planner import NoAgreement, Planner
from .pool import Pool

T = TypeVar("T")

_AFTER_OOM = "the job has run out of memory, and needs all there is"


class StateHolder:
    def __init__(self, run: Run, journal: Journal, peers: Peers) -> None:
        self._settings = settings = run.plan.settings
        self.pool = Pool()
        self.disk = Disk(Path(settings.state_dir).absolute(), self.pool) if settings.state_dir else None
        #: That of the latest attempt in which a rank called `keep_state`.
        self.kept: KeptAttempt | None = None
        #: The most steps that a rank has done, as of the attempt before that.
        self.earlier_reach = 0
        self.placement = Placement(())
        self._secret = run.secret
        self._journal = journal
        self._peers = peers
        self._repeats = Repeats()
        self._decision: RestartDecision | None = None
        self._give_up: str | None = None
        #: Steps of this origin or an earlier one have been refused, and are not offered again.
        self._refused_up_to = 0
        self._has_run_out_of_memory = False
        self._said: list[Record] = []
        self._network: Network | None = None
        self._closing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        self._begin(self.placement, 0)
        peers.handlers.update(state_wanted=self._on_wanted, state_held=self._on_asked, state_agreed=self._on_agreed)

    # Attempts

    def begin_attempt(self, placement: Placement, round: int, decision: RestartDecision | None, is_last: bool) -> None:
        """`decision` is the latest about a failure, which may be an old one."""
        self.warn_if_unused()
        if kept := self._current:
            if decision and decision is not self._decision and not decision.excused and not kept.is_off:
                # An attempt that has failed while it loaded the state counts as resumed.
                self._repeats.on_failure(decision.verdict.culprit, kept.has_resumed is not False, kept.view.reach)
                self._has_run_out_of_memory |= decision.verdict.culprit.cause is Cause.OOM
            if kept.has_resumed is False and kept.resumption.key:
                self._refused_up_to = kept.resumption.key.origin
            self.earlier_reach = self.earlier_reach if kept.has_resumed is None else kept.view.reach
        self._decision, self._give_up = decision, self._repeats.reason_to_give_up(is_last)
        self._begin(placement, round)

    def _begin(self, placement: Placement, round: int) -> None:
        self.close_links()
        self.placement = placement
        # Spawned, so that it ends with the attempt. A later try would replace the next attempt's network.
        self._planner = Planner(placement, round, self._peers, lambda: self._spawn(self._inventory()))
        self._opening: asyncio.Task[None] | None = None
        self._current: KeptAttempt | None = None
        self._role: str | None = None
        self._callers: set[int] = set()
        self._off: str | None = None
        self._has_progressed = False
        self._mode = t.RUNNING

    def close_links(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._network:
            self._closing, self._network = asyncio.ensure_future(self._network.close()), None

    @property
    def outlives_this_node(self) -> bool:
        """Whether the job may go on from the copies on other nodes, once this one has been stopped."""
        return self._settings.on_node_stop == "wait" and self._settings.state_copies > 1 and bool(self._peers.others)

    def on_stop(self, has_failed: bool, is_restarting: bool) -> None:
        """The group is about to be stopped. Unless a rank has failed, the rest can still copy their latest step."""
        if has_failed or is_restarting or self.disk or self.outlives_this_node:
            self._mode = max(self._mode, t.BROKEN if has_failed else t.FLUSHING)
            if self._current:
                self._current.set_mode(self._mode)

    def on_progress(self) -> None:
        is_expected = self._settings.keep_state and self._settings.state_interval != 0
        if is_expected and not (self._has_progressed or self._callers or self._off is not None):
            self._say(j.StateNotKept("--keep-state has found no Trainer of Transformers or Lightning in this job"))
        self._has_progressed = True

    def warn_if_unused(self) -> None:
        if (kept := self._current) and kept.view.reach > 1 and not kept.is_off:
            for rank in [each for each in kept.ranks if each not in self._callers][:1]:
                self._say(j.StateNotKept(f"rank {rank} has not called keep_state, and every rank has to"))

    def status(self) -> dict[str, object]:
        """What `status` shows beyond the journal."""
        if self.kept is None or self._journal.job.outcome:
            return {}
        step = None if self.kept.is_off else max(self.kept.view.safe, default=None)
        return {"kept_state": {**(self._journal.job.kept_state or kept_state.NOTHING_YET), "step": step}}

    def _say(self, record: Record) -> None:
        """A warning that holds for every attempt is given once."""
        if isinstance(record, j.StateNotKept):
            if any(isinstance(each, j.StateNotKept) and each.reason == record.reason for each in self._said):
                return
            self._said.append(record)
        self._journal.record(record)

    # The ranks' messages

    def on_message(self, member: Member, client: ProbeClient, message: m.StateMessage) -> None:
        rank, kept = self.placement.in_job(member.unit).position, self._current
        match message:
            case m.StateWanted() if client.attached and self._settings.state_interval != 0:
                self._spawn(self._answer(member, rank, socket.socket(fileno=client.attached.pop())))
            case m.StateOff(reason=reason) if member.role.kind is Kind.RANK:
                self._turn_off(reason)
            case m.StateRoomWanted(size=size) if kept and client.attached and kept.grant_room(rank, size):
                with socket.socket(fileno=client.attached.pop()) as asker, contextlib.suppress(OSError):
                    asker.send(b"true")
            case m.StateChanged() if kept:
                kept.on_change()
            case m.StateResumed() if kept:
                kept.on_resumed()
            case m.StateRefused() if kept:
                kept.on_refused(message.reason, message.superseded)
        if kept and self._has_run_out_of_memory and kept.has_resumed is not None:
            self._turn_off(_AFTER_OOM)

    async def _answer(self, member: Member, rank: int, asker: socket.socket) -> None:
        """Closing the socket is the answer if nothing can be kept."""
        with asker, contextlib.suppress(OSError):
            if member.role.kind is not Kind.RANK:
                self._say(j.StateNotKept(f"{member.role.name} calls keep_state, and is not a role of ranks"))
                return
            if self._role not in (None, member.role.name):
                self._turn_off("the ranks of two roles call keep_state")
            elif rank in self._callers:
                self._turn_off(f"rank {member.rank} calls keep_state a second time, and the two could be confused")
            self._callers.add(rank)
            await asyncio.shield(self._open(member.role.name))
            if self._current and not self._current.is_off:
                self._current.offer(rank, asker)

    def _turn_off(self, reason: str) -> None:
        self._off = self._off or reason
        if self._current:
            self._current.turn_off(reason)
            return
        if reason:
            self._say(j.StateNotKept(reason))
        # The other nodes' ranks have to be told too.
        if self._role is None and (role := next(filter(None, self._rank_roles), None)):
            self._open(role)

    @property
    def _rank_roles(self) -> list[str]:
        return [each["name"] for each in self._journal.job.roles if each["kind"] == Kind.RANK.value]

    # Opening

    def _open(self, role: str) -> asyncio.Task[None]:
        self._role = self._role or role
        self._opening = self._opening or self._spawn(self._agree_and_prepare(role))
        return self._opening

    async def _agree_and_prepare(self, role: str) -> None:
        try:
            await self._prepare(role, await self._planner.agree(role, self._give_up))
        except (NoAgreement, OSError) as error:
            self._off = str(error)
            self._say(j.StateNotKept(self._off))

    async def _prepare(self, role: str, resumption: Resumption) -> None:
        await self._refuse(resumption)
        counts = [site.count(role) for site in self.placement.sites]
        ranks = [range(sum(counts[:node]), sum(counts[: node + 1])) for node in range(len(counts))]
        own, distances = self.placement.node, range(1, min(self._settings.state_copies, len(counts)))
        kept = await retrying_on_loop(
            lambda: KeptAttempt(self._settings, resumption, ranks[own], self.pool, self.disk, self._network, self._say)
        )
        if self.kept:
            self.kept.close()
        self.kept, self.pool.world = kept, sum(counts)
        await kept.prepare({rank for distance in distances for rank in ranks[own - distance]})
        self._current = kept
        kept.set_mode(self._mode)
        if self._off is not None or (self._has_run_out_of_memory and not resumption.key):
            kept.turn_off(_AFTER_OOM if self._off is None else self._off)

    async def _refuse(self, resumption: Resumption) -> None:
        if (key := resumption.refused) is None:
            return
        self._refused_up_to, self._repeats = resumption.origin - 1, Repeats()
        self._say(j.StateRefused(key.step, resumption.reason))
        if resumption.is_given_up and self.disk and self.kept:
            try:
                await self.disk.unless_stalled(self.disk.write(key, self.kept.ranks, GIVEN_UP))
                await self.disk.unless_stalled(self.disk.remove_lineage(key.lineage))
                self._say(j.StateSetAside(key.step, str(self.disk.folder.path_of(key, GIVEN_UP))))
            except (OSError, Overwritten) as error:
                self._say(j.StateNotWritten(str(error)))

    async def _inventory(self) -> Inventory:
        if self._closing:
            await asyncio.shield(self._closing)
        if len(self.placement.sites) > 1:
            self._network = await retrying_on_loop(lambda: Network(self.placement, self._secret, self.pool, has_room))
        on_disk = await self.disk.holdings() if self.disk else []
        holdings = [*self.pool.holdings(), *on_disk]
        return Inventory(
            holdings=tuple(each for each in holdings if each.key.origin > self._refused_up_to),
            reach=self.earlier_reach,
            interval=self.kept.view.interval if self.kept else 0,
            port=self._network.port if self._network else 0,
        )

    def _spawn(self, work: Coroutine[object, object, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    # The other nodes' questions

    async def _on_wanted(self, details: Details) -> bool:
        if self._planner.is_about_this_attempt(details) and self.placement.node == 0:
            self._open(details["role"])
        return True

    async def _on_asked(self, details: Details) -> Inventory | None:
        if not self._planner.is_about_this_attempt(details) or self._settings.state_interval == 0:
            return None
        with contextlib.suppress(OSError):
            return await self._planner.inventory()
        return None

    async def _on_agreed(self, details: Details) -> None:
        if self._planner.is_about_this_attempt(details):
            self._planner.on_told(details)
            # At once, since another node may be waiting to fetch from this one.
            self._open(details["role"])
