"""The ranks inside a launcher such as mpirun or torchrun. Only their probes report on them."""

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
from .probe_reports import ProbeReports

#: What a launcher, or a program that ran one, raises when a rank has failed.
_LAUNCH_ERRORS = ("ChildFailedError", "CalledProcessError")


def take(outer: Member, client: ProbeClient, message: m.Message | None, rank_variables: Sequence[str]) -> Member | None:
    """Pass a message on to the inner rank that it is about, and return that rank."""
    if isinstance(message, m.Hello):
        client.nested = message.nested
        rank = _rank_of(client.pid, rank_variables) if rank_variables else _nested_rank(outer, message)
        # Under a shell, one program may follow another.
        if rank is not None and message.program and (rank not in outer.inner or outer.inner[rank].tree.status == 0):
            # In the order of their ranks, whichever starts first.
            outer.inner = dict(sorted({**outer.inner, rank: _new_rank(outer, rank, client.pid)}.items()))
        client.inner_rank = rank
    inner = None if client.inner_rank is None else outer.inner.get(client.inner_rank)
    if client.nested and not rank_variables and outer.inner_launch != (client.nested.launch, client.nested.attempt):
        return None
    if inner and message:
        inner.reports.take(client, message)
    elif inner:
        inner.reports.disconnect(client)
        if client.pid == inner.tree.pid:
            _note_end(outer, inner)
    return inner


def programs_of(outer: Member) -> list[procfs.ProcessInfo]:
    """The ranks that get a stop signal in their launcher's place. torchrun would restart its own, so it has none."""
    if outer.inner_launch:
        return []
    clients = (each.reports.clients.get(each.tree.pid) for each in outer.inner.values())
    return [client.process for client in clients if client]


def note_signal(outer: Member, signum: int) -> None:
    for inner in outer.inner.values():
        inner.tree.signalled_at, inner.tree.stop_signal = min(inner.tree.signalled_at, time.monotonic()), signum


def with_inner_ranks(members: Iterable[Member]) -> list[Member]:
    """With each launcher replaced by the ranks in it."""
    return [each for member in members for each in (member.inner.values() if _is_launching(member) else [member])]


def may_explain(outer: Member) -> bool:
    """Whether the unit's end may be due to a rank in it. A program can outlive a launch, and fail in its own way."""
    raised, tree = outer.reports.script.raised, outer.tree
    if not outer.inner_launch:
        return True
    if raised and raised.uncaught and raised.at < tree.signalled_at:
        return tree.status != 0 and any(name in raised.traceback for name in _LAUNCH_ERRORS)
    if tree.signalled_at < tree.exited_at:
        return any(each.tree.exited_at > tree.signalled_at for each in outer.inner.values())
    return tree.status != 0


def _is_launching(member: Member) -> bool:
    return any(each.tree.status is None or not member.inner_launch for each in member.inner.values())


def _nested_rank(outer: Member, hello: m.Hello) -> int | None:
    """Follows one launch at a time, and only where the unit is there to launch: not where it is a rank itself."""
    nested, is_running = hello.nested, _is_launching(outer)
    if nested is None:
        if hello.program and not hello.again and not is_running:
            outer.inner, outer.inner_launch = {}, None
        return None
    own_clients = (each for each in outer.reports.clients.values() if each.nested is None)
    if outer.role.count > 1 or any(m.Fact.JOINED_GROUP in each.facts for each in own_clients):
        return None
    launch, followed = (nested.launch, nested.attempt), outer.inner_launch
    is_restart = followed is not None and followed[0] == nested.launch and followed[1] < nested.attempt
    if hello.program and launch != followed and (is_restart or not is_running):
        outer.inner, outer.inner_launch = {}, launch
    return nested.rank if launch == outer.inner_launch else None


def _new_rank(outer: Member, rank: int, pid: int) -> Member:
    tree = Tree(on_exit=lambda _: None, on_empty=lambda: None, whole=False)
    tree.pid = pid
    # Its position is past those of the launchers, so that unit ids stay unique.
    inner = Member(UnitId(outer.role.name, outer.role.count + rank), outer.role, outer.attempt, rank, tree)
    inner.owner, inner.streams, inner.ready = outer.unit, outer.streams, True
    inner.reports = ProbeReports(of_inner_rank=True)
    return inner


def _note_end(outer: Member, inner: Member) -> None:
    reports, tree = inner.reports, inner.tree
    others_failed = any(each.tree.status or each.has_raised for each in outer.inner.values() if each is not inner)
    tree.exited_at = time.monotonic()
    tree.status = status_of_inner_rank(reports.script, reports.crashes.get(tree.pid))
    sigterm_at = reports.script.sigterm_at
    if outer.inner_launch and any(_failed_at(each) < sigterm_at < math.inf for each in outer.inner.values()):
        # torchrun stops the rest when one has failed.
        tree.signalled_at, tree.stop_signal = min(tree.signalled_at, sigterm_at), signal.SIGTERM
    if tree.status is None:
        tree.status = -signal.SIGKILL
        # The launcher kills the rest when one has failed.
        if others_failed or outer.tree.status is not None or tree.signalled_at < math.inf:
            inner.was_killed, tree.signalled_at = True, min(tree.signalled_at, tree.exited_at)


def _failed_at(inner: Member) -> float:
    script = inner.reports.script
    raised_at = script.raised.at if script.raised else math.inf
    return min(raised_at, script.leaving_at, inner.tree.exited_at) if inner.tree.status or script.raised else math.inf


def _rank_of(pid: int, variables: Sequence[str]) -> int | None:
    environ = procfs.environment(pid)
    return next((int(environ[name]) for name in variables if environ.get(name, "").isdecimal()), None)
