"""The ranks inside a launcher such as mpirun. They are not our children, so only their probes report on them."""

import math
import signal
import time
from collections.abc import Iterable, Sequence

from ...core.diagnosis.exits import status_of_inner_rank
from ...core.records import probe_messages as m
from ...core.records.identity import UnitId
from ...system import procfs
from .children import Tree
from .member import Member
from .probe_client import ProbeClient


def take(outer: Member, client: ProbeClient, message: m.Message | None, rank_variables: Sequence[str]) -> Member | None:
    """Pass a message on to the inner rank that it is about, and return that rank."""
    if isinstance(message, m.Hello) and (rank := _rank_of(client.pid, rank_variables)) is not None:
        # Under a shell, one program may follow another.
        if message.program and (rank not in outer.inner or outer.inner[rank].tree.status == 0):
            outer.inner[rank] = _new_rank(outer, rank, client.pid)
        client.inner_rank = rank
    inner = None if client.inner_rank is None else outer.inner.get(client.inner_rank)
    if inner and message:
        inner.reports.take(client, message)
    elif inner:
        inner.reports.disconnect(client)
        if client.pid == inner.tree.pid:
            _note_end(outer, inner)
    return inner


def programs_of(outer: Member) -> list[procfs.ProcessInfo]:
    clients = (each.reports.clients.get(each.tree.pid) for each in outer.inner.values())
    return [client.process for client in clients if client]


def note_signal(outer: Member, signum: int) -> None:
    for inner in outer.inner.values():
        inner.tree.signalled_at, inner.tree.stop_signal = min(inner.tree.signalled_at, time.monotonic()), signum


def with_inner_ranks(members: Iterable[Member]) -> list[Member]:
    """With each launcher replaced by the ranks in it."""
    return [each for member in members for each in member.inner.values() or [member]]


def _new_rank(outer: Member, rank: int, pid: int) -> Member:
    tree = Tree(on_exit=lambda _: None, on_empty=lambda: None, whole=False)
    tree.pid = pid
    # Its position is past those of the launchers, so that unit ids stay unique.
    inner = Member(UnitId(outer.role.name, outer.role.count + rank), outer.role, outer.attempt, rank, tree)
    inner.owner, inner.streams, inner.ready = outer.unit, outer.streams, True
    return inner


def _note_end(outer: Member, inner: Member) -> None:
    reports, tree = inner.reports, inner.tree
    others_failed = any(each.tree.status or each.has_raised for each in outer.inner.values() if each is not inner)
    tree.exited_at = time.monotonic()
    tree.status = status_of_inner_rank(reports.script, reports.crashes.get(tree.pid))
    if tree.status is None:
        tree.status = -signal.SIGKILL
        # The launcher kills the rest when one has failed.
        if others_failed or outer.tree.status is not None or tree.signalled_at < math.inf:
            inner.was_killed, tree.signalled_at = True, min(tree.signalled_at, tree.exited_at)


def _rank_of(pid: int, variables: Sequence[str]) -> int | None:
    environ = dict(entry.partition(b"=")[::2] for entry in procfs.read(f"/proc/{pid}/environ").split(b"\0"))
    values = (environ.get(name.encode(), b"") for name in variables)
    return next((int(value) for value in values if value.isdigit()), None)
