"""Shorter and shorter forms of a message, for one that is too long for the store. Each cut is marked."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ..core.records.evidence import Evidence
from ..core.records.outcome import Verdict
from ..core.records.stacks import Frame, Snapshot, Thread
from .messages import Board, Message, Report

MARK = "cut to fit a message between nodes"
_ALL = sys.maxsize


class _Limits(NamedTuple):
    characters: int
    #: Of a process, beside the main one.
    threads: int
    #: Of those threads, and of a helper's or a worker's main thread.
    frames: int
    #: Of a program's main thread. These are cut last, since blame compares them.
    main_frames: int
    items: int = _ALL


_STEPS = (
    _Limits(2**16, 64, 16, _ALL),
    _Limits(2**13, 4, 8, _ALL),
    _Limits(2**12, 0, 8, 64),
    _Limits(2**10, 0, 3, 16),
    _Limits(2**9, 0, 0, 3),
    _Limits(2**8, 0, 0, 0, 1000),
    _Limits(2**8, 0, 0, 0, 50),
)


def forms_of(message: Message) -> Iterator[Message]:
    """Longest first. Each is made only when the one before has not fitted."""
    yield message
    if isinstance(message, Report) and message.final_counts:
        yield (message := replace(message, final_counts=()))
    if isinstance(message, Report) and (node_evidence := message.node_evidence):
        # Only the first ranks to fail keep their tracebacks and output.
        evidence = sorted(node_evidence.evidence, key=lambda each: (each.complaint is not None, each.failed_at))
        for kept, listed in ((8, len(evidence)), (1, 1000)):
            shorter = (*evidence[:kept], *map(_bare, evidence[kept:listed]))
            yield (message := replace(message, node_evidence=replace(node_evidence, evidence=shorter)))
    for limits in _STEPS:
        yield _cut(message, limits)


def _bare(evidence: Evidence) -> Evidence:
    raised = evidence.raised and replace(evidence.raised, message=evidence.raised.message[:200], traceback="")
    rank_state = evidence.rank_state and replace(evidence.rank_state, snapshots=())
    return replace(evidence, raised=raised, rank_state=rank_state, crash_stack=None, last_lines=())


def _cut(value: Any, limits: _Limits) -> Any:
    match value:
        case str() if len(value) > limits.characters:
            half = limits.characters // 2
            return f"{value[:half]}\n  <{len(value) - 2 * half} characters {MARK}>\n{value[-half:]}"
        case Snapshot():
            return _cut_snapshot(value, limits)
        case Report():
            position, evidence = _cut(value.position, limits), _cut(value.node_evidence, limits)
            return replace(value, position=position, node_evidence=evidence)
        case Board():
            # The rest is what the nodes act on, and has to stay whole.
            about = ("decision", "ending", "refused", "change")
            questions = tuple(_cut(each, limits) for each in value.questions)
            return replace(value, questions=questions, **{name: _cut(getattr(value, name), limits) for name in about})
        case Verdict() if (left_out := len(value.victims) - limits.items) > 0:
            culprit = _cut(value.culprit, limits)
            culprit = replace(culprit, message=f"{culprit.message}\n<{left_out} victims {MARK}>")
            return replace(value, culprit=culprit, victims=value.victims[: limits.items])
        case Struct():
            return replace(value, **{name: _cut(getattr(value, name), limits) for name in value.__struct_fields__})
        case dict():
            return {key: _cut(item, limits) for key, item in value.items()}
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(_cut(item, limits) for item in value[: limits.items])
    return value


def _cut_snapshot(snapshot: Snapshot, limits: _Limits) -> Snapshot:
    if not snapshot.threads:
        return snapshot
    if limits.items < _ALL:
        mark = Frame(f"<stacks, and any processes after the first {limits.items}, {MARK}>", 0, "...")
        return replace(snapshot, threads=(Thread(snapshot.threads[0].name, (mark,)),))
    main, *others = snapshot.threads
    threads = [_cut_thread(main, limits.main_frames if snapshot.is_program else limits.frames, limits)]
    threads += [_cut_thread(each, limits.frames, limits) for each in others[: limits.threads]]
    if left_out := len(others[limits.threads :]):
        threads.append(Thread("other threads", (Frame(f"<{left_out} threads {MARK}>", 0, "..."),)))
    return replace(snapshot, threads=tuple(threads))


def _cut_thread(thread: Thread, kept: int, limits: _Limits) -> Thread:
    """Keeps the innermost frames, which say what it is doing."""
    frames = thread.frames
    if (left_out := len(frames) - kept) > 0:
        frames = (Frame(f"<{left_out} frames {MARK}>", 0, "..."), *frames[left_out:])
    longest = limits.characters
    short = (Frame(each.file[-longest:], each.line, each.function[:longest]) for each in frames)
    return Thread(thread.name[:longest], tuple(short))
