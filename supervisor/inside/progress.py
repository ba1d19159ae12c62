"""Counting steps and heartbeats. The probe's thread sends the counts."""

from __future__ import annotations

from . import channel, listener

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: Functions that return further counts, such as a framework's collectives.
sources: list[Callable[[], dict[str, object]]] = []
#: How many CUDA graphs have been replayed.
replays = 0
#: How many reports in a row have had nothing new, since the first progress.
still_reports = 0
_steps = 0
_heartbeats = 0
_own_step: int | None = None
#: The steps that were done before this process began.
_start_step: int | None = None
#: Gives the step of the trainer that runs now.
_trainer_step: Callable[[], int] | None = None
#: Once a trainer has ended: by how much its step exceeded `_steps`, which goes on counting.
_uncounted: int | None = None
_sent: dict[str, object] = {"steps": 0, "heartbeats": 0, "step": None}


def count_step() -> None:
    global _steps
    _steps += 1
    if not listener.running:
        listener.start()


def count_replay() -> None:
    global replays
    replays += 1


def steps_made() -> int:
    return _steps + _heartbeats


def note_step(step: int) -> None:
    """Where the script stands. That is no progress, so it starts no clock."""
    global _own_step
    _own_step = step or None
    _note_start(step)


def _note_start(step: int) -> None:
    global _start_step
    if _start_step is None:
        _start_step = step


def follow(trainer_step: Callable[[], int]) -> None:
    global _trainer_step
    note_step(trainer_step())
    _trainer_step = trainer_step


def stop_following() -> None:
    global _trainer_step, _uncounted
    if _trainer_step:
        _uncounted, _trainer_step = _trainer_step() - _steps, None


def _script_step() -> int | None:
    global _own_step
    if trainer_step := _trainer_step:
        try:
            _own_step = trainer_step() or None
        except Exception:
            pass  # The trainer has been freed after an error, and its last step stands.
        return _own_step
    uncounted = _uncounted
    return _own_step if uncounted is None else uncounted + _steps or None


def collectives_begun() -> object:
    return [source().get("collectives") for source in sources]


def heartbeat(step: int | None) -> None:
    global _heartbeats, _own_step, _uncounted
    _heartbeats += 1
    if step is not None:
        _note_start(max(0, step - 1))
        _own_step, _uncounted = step, None
    if not listener.running and channel.descriptor() is not None:
        listener.start()


def report() -> None:
    global _sent, still_reports
    counts: dict[str, object] = {"steps": _steps, "heartbeats": _heartbeats, "step": _script_step()}
    if _start_step is not None:
        counts["start_step"] = _start_step
    if replays:
        counts["replays"] = replays
    for source in sources:
        counts.update(source())
    has_begun = _steps or _heartbeats or counts.get("collectives")
    still_reports = still_reports + 1 if has_begun and counts == _sent else 0
    if counts != _sent:
        _sent = counts
        channel.send("progress", counts=counts)


def send_again() -> None:
    """Have the next report sent even if no count has changed."""
    _sent.clear()


def forget_after_fork() -> None:
    global replays, _steps, _heartbeats, _own_step, _start_step, _trainer_step, _uncounted
    replays = _steps = _heartbeats = 0
    _own_step = _start_step = _trainer_step = _uncounted = None


listener.on_tick.append(report)
