"""The ranks inside a launcher such as mpirun. They are not our children, so only the probe tells of them."""

import math
import signal
import time
from collections.abc import Iterable, Sequence

from ...core.records import probe_messages as m
from ...core.records.identity import UnitId
from ...system import procfs
from .children import Tree
from .member import Member
from .probe_client import Caller


def take(outer: Member, caller: Caller, message: m.Message | None, rank_variables: Sequence[str]) -> Member | None:
    """Pass a message on to the inner rank that it is about, and return that rank."""
    if isinstance(message, m.Hello) and (rank := _rank_of(caller.pid, rank_variables)) is not None:
        # Under a shell, one program may follow another.
        if message.program and (rank not in outer.inner or outer.inner[rank].tree.status == 0):
            outer.inner[rank] = _new_rank(outer, rank, caller.pid)
        caller.inner_rank = rank
    inner = None if caller.inner_rank is None else outer.inner.get(caller.inner_rank)
    if inner and message:
        inner.testimony.take(caller, message)
    elif inner:
        inner.testimony.hang_up(caller)
        if caller.pid == inner.tree.pid:
            _note_end(outer, inner)
    return inner


def programs_of(outer: Member) -> list[procfs.Sighting]:
    callers = (each.testimony.callers.get(each.tree.pid) for each in outer.inner.values())
    return [caller.process for caller in callers if caller]


def note_signal(outer: Member, signum: int) -> None:
    for inner in outer.inner.values():
        inner.tree.signalled_at, inner.tree.stop_signal = min(inner.tree.signalled_at, time.monotonic()), signum


def opened(members: Iterable[Member]) -> list[Member]:
    """With each launcher replaced by the ranks in it."""
    return [each for member in members for each in member.inner.values() or [member]]


def _new_rank(outer: Member, rank: int, pid: int) -> Member:
    tree = Tree(on_exit=lambda _: None, on_empty=lambda: None, whole=False)
    tree.pid = pid
    # Numbered past the launchers, so that no two units are alike.
    inner = Member(UnitId(outer.role.name, outer.role.count + rank), outer.role, outer.attempt, rank, tree)
    inner.owner, inner.streams, inner.ready = outer.unit, outer.streams, True
    return inner


def _note_end(outer: Member, inner: Member) -> None:
    told, tree = inner.testimony, inner.tree
    others_failed = any(each.tree.status or each.has_raised for each in outer.inner.values() if each is not inner)
    tree.exited_at = time.monotonic()
    if told.is_exiting and not told.was_ended:
        unknown = 128 + signal.SIGTERM if told.sigterm_at < math.inf else 1
        tree.status = unknown if told.exit_code is None else told.exit_code
    elif told.crashes.get(tree.pid):
        tree.status = -signal.SIGSEGV if "Segmentation" in told.crashes[tree.pid] else -signal.SIGABRT
    else:
        tree.status = -signal.SIGKILL
        # The launcher kills the rest when one has failed.
        if others_failed or outer.tree.status is not None or tree.signalled_at < math.inf:
            inner.was_killed, tree.signalled_at = True, min(tree.signalled_at, tree.exited_at)


def _rank_of(pid: int, variables: Sequence[str]) -> int | None:
    environ = dict(entry.partition(b"=")[::2] for entry in procfs.read(f"/proc/{pid}/environ").split(b"\0"))
    values = (environ.get(name.encode(), b"") for name in variables)
    return next((int(value) for value in values if value.isdigit()), None)
