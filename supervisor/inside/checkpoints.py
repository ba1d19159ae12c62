"""Whether a checkpoint is being written, here or in a peer, so that SIGTERM has to wait.

A checkpoint begins with a save and may have more files to come. It is over when the next step
begins, or when its thread has ended or has written nothing for a while.
"""

from __future__ import annotations

import os
from time import monotonic

from . import channel, listener, progress, saves, stacks
from .compat.cpython.frames import current_frames
from .compat.cpython.threads import EXECUTOR_LOOP, allocate_lock, get_ident
from .patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

#: The longest pause between two files of one checkpoint.
_PAUSE = 3.0
#: The same once SIGTERM has been seen inside a save, where no next step will show the end.
_PAUSE_AFTER_SIGTERM = 6.0
#: Writing more than this many bytes in this many seconds counts as saving a file, and not as logging.
_FILE_BYTES, _FILE_INTERVAL = 256 * 1024, 0.2

#: Only a unit's program tells the supervisor of its checkpoints.
is_program = False
#: Set by `keep_state`: whether the steps that are done have yet to be copied.
last_commit_is_due: Callable[[], bool] = bool
#: By thread: when it was last seen saving, and how many steps had been made by then.
_last_save: dict[int, tuple[float, int]] = {}
#: The threads that are inside a patched save function.
_writing: set[int] = set()
#: The threads that were found inside a save while SIGTERM waited.
_found_saving: set[int] = set()
_written: int | None = None
_measured_at = 0.0
_peer_is_saving = False
_grace_is_ending = False
_sigterm_is_waiting = False
_reported_open = False
_reporting = allocate_lock()


def patcher_for(name: str) -> Callable[[Any], None]:
    """The stack cannot show that a save has just ended, so a function that the save calls is patched."""
    return lambda module: _watch(module, name)


def _watch(module: Any, name: str) -> None:
    original = getattr(module, name)

    def write(*arguments: object, **keywords: object) -> object:
        thread = get_ident()
        _writing.add(thread)
        try:
            _note_save(thread)
            try_call(_report, True)
            return original(*arguments, **keywords)
        finally:
            _note_save(thread)
            _writing.discard(thread)

    replace(module, name, write)


def hold_sigterm(main: FrameType | None) -> bool:
    """Returns whether SIGTERM has to wait. `main` is the main thread's current frame."""
    global _sigterm_is_waiting
    _sigterm_is_waiting = True
    frames = {**current_frames(), stacks.main_thread: main}
    for thread, frame in frames.items():
        if saves.in_save(frame):
            _found_saving.add(thread)
            _note_save(thread)
        elif _grace_is_ending or _is_past_saving(thread, frame):
            _last_save.pop(thread, None)
    for thread in _last_save.copy().keys() - frames.keys():
        _last_save.pop(thread, None)
    is_open = _is_open()
    _report(is_open)
    # A peer's save may need us in a collective, unless we have been through the same one.
    is_past_it = stacks.main_thread in _found_saving and saves.in_step(main)
    return is_open or (not _grace_is_ending and ((_peer_is_saving and not is_past_it) or last_commit_is_due()))


def is_open_elsewhere() -> bool:
    """For when the script has ended, and a daemon thread may still be saving."""
    _last_save.pop(stacks.main_thread, None)
    hold_sigterm(None)
    return bool(_last_save)


def close() -> None:
    """The script has ended, so no peer needs to wait for it."""
    _last_save.pop(stacks.main_thread, None)
    _report(_is_open())


def forget_after_fork() -> None:
    global is_program, last_commit_is_due, _peer_is_saving, _sigterm_is_waiting
    last_commit_is_due = bool
    is_program = _peer_is_saving = _sigterm_is_waiting = False
    for each in (_last_save, _writing, _found_saving):
        each.clear()


def _note_save(thread: int) -> None:
    _last_save[thread] = monotonic(), progress.steps_made()


def _is_past_saving(thread: int, frame: FrameType | None) -> bool:
    if thread == stacks.main_thread or frame is None:
        return saves.in_step(frame)
    # An executor's thread, or the reader of a queue, that is waiting for more work.
    places = ((each.f_code.co_filename, each.f_code.co_name) for each in saves.walk_stack(frame))
    return frame.f_code.co_name == EXECUTOR_LOOP or any(
        file.endswith("/queue.py") and name == "get" for file, name in places
    )


def _is_open() -> bool:
    now, steps, busy = monotonic(), progress.steps_made(), _is_writing_files()
    for thread, (at, steps_then) in _last_save.copy().items():
        is_main = thread == stacks.main_thread
        if thread in _writing:
            continue
        if is_main and steps != steps_then:
            _last_save.pop(thread, None)
        elif busy:
            _note_save(thread)
        elif thread not in _found_saving:
            if now - at > _PAUSE:
                _last_save.pop(thread, None)
        elif now - at > _PAUSE_AFTER_SIGTERM and not (is_main and steps):
            _last_save.pop(thread, None)
    return bool(_last_save)


def _is_writing_files() -> bool:
    """Files that no known save writes, such as a copy of the checkpoint, are part of it."""
    global _written, _measured_at
    if _last_save and monotonic() < _measured_at + _FILE_INTERVAL:
        return False
    before, _written, _measured_at = _written, None, monotonic()
    try:
        if _last_save:
            with open(f"/proc/{os.getpid()}/io", "rb", buffering=0) as counts:
                _written = int(counts.read().split()[3])
    except (OSError, IndexError):
        pass
    return before is not None and _written is not None and _written - before > _FILE_BYTES


def _report(is_open: bool) -> None:
    global _reported_open
    # If the lock is taken, the next tick reports the change.
    if is_open != _reported_open and is_program and listener.running and _reporting.acquire(blocking=False):
        try:
            _reported_open = is_open
            channel.notice("checkpointing" if is_open else "checkpoint_over")
        finally:
            _reporting.release()


def _on_tick() -> None:
    if (_last_save or _reported_open) and not _sigterm_is_waiting:
        _report(_is_open())


def _on_peers(saving: str) -> None:
    global _peer_is_saving
    _peer_is_saving = saving == "1"


def _on_grace_ending() -> None:
    global _grace_is_ending
    _grace_is_ending = True


listener.on_tick.append(_on_tick)
listener.orders.update(peer_saving=_on_peers, grace_ending=_on_grace_ending)
