"""What kind of place a rank's main thread is at, from its stack and the names on its current line."""

import re
from collections.abc import Iterable

from ...inside.saves import is_save
from ..records.evidence import Place
from ..records.stacks import Frame, Snapshot, Thread

_C10D = "/distributed/distributed_c10d.py"
_MAKES_A_GROUP = ("init_process_group", "new_group", "split_group")
_TRANSFERS = ("send", "recv", "isend", "irecv")
#: Python's own ways to wait, none of which waits for a collective.
_OTHER_WAITS = re.compile(
    r"/(threading|queue|selectors|socket|ssl|subprocess|asyncio/\w+|multiprocessing/\w+|concurrent/futures/\w+)\.py$"
)
_DEVICE_CODE = re.compile(r"/torch/|/torchinductor_|/triton/")
#: Calls that wait for a GPU, and so for the collectives that are queued on it.
_DEVICE_NAMES = frozenset(
    ("item", "synchronize", "cpu", "cuda", "to", "tolist", "numpy", "nonzero", "any", "all", "float", "int", "torch")
)
_MAY_BE_A_SAVE = re.compile(r"save(?!_for_|d_)|upload|dump", re.IGNORECASE)
#: A training step has such names too, as in activation checkpointing, but it runs in the main thread or under torch.
_MAY_BE_A_BACKGROUND_SAVE = re.compile(r"checkpoint|ckpt|snapshot|persist|backup|write|copy", re.IGNORECASE)


def place_of(snapshot: Snapshot, in_collective: bool) -> Place:
    """`in_collective` is the framework's own reading of the stack."""
    if not snapshot.main:
        return Place.UNCLEAR
    innermost, names = snapshot.main[-1], snapshot.line_names
    functions = {frame.function for frame in snapshot.main if frame.file.endswith(_C10D)}
    if "destroy_process_group" in functions:
        return Place.LEAVING
    if functions.intersection(_MAKES_A_GROUP):
        return Place.JOINING
    if innermost.file.endswith(_C10D) and innermost.function in _TRANSFERS:
        return Place.TRANSFER
    if in_collective:
        return Place.DEVICE if "backward" in innermost.function else Place.COLLECTIVE
    if snapshot.holds_gil or "sleep" in names or _OTHER_WAITS.search(innermost.file) or snapshot.awaits_loader:
        return Place.ELSEWHERE
    if "wait" in names:
        return Place.WORK
    return Place.DEVICE if _DEVICE_CODE.search(innermost.file) or _DEVICE_NAMES.intersection(names) else Place.UNCLEAR


def may_be_saving(snapshot: Snapshot, place: Place, helpers: Iterable[Snapshot], said_so: bool) -> bool:
    """Whether a rank is in a save that could finish, even if the collective that it has begun cannot."""
    others = [*snapshot.threads[1:], *(thread for each in helpers for thread in each.threads)]
    if any(_is_save(frame) for thread in others for frame in thread.frames) or any(map(_is_writing, others)):
        return True
    waits_in_it = place in (Place.COLLECTIVE, Place.TRANSFER, Place.WORK)
    return (said_so or any(map(_is_save, snapshot.main))) and not waits_in_it


def _is_save(frame: Frame) -> bool:
    return is_save(frame.file, frame.function) or bool(_MAY_BE_A_SAVE.search(frame.function))


def _is_writing(thread: Thread) -> bool:
    waits_for_work = any(frame.file.endswith(("/queue.py", "/queues.py")) for frame in thread.frames)
    own = (frame for frame in thread.frames if not _DEVICE_CODE.search(frame.file))
    return not waits_for_work and any(_MAY_BE_A_BACKGROUND_SAVE.search(frame.function) for frame in own)
