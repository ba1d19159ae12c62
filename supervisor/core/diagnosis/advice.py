"""A line of advice: by the first pattern that matches the error's text, or else by its cause."""

import re

from ..records.outcome import Cause, Culprit

GRPC_CURE = "use --loader-start pool, whose workers inherit nothing from the rank"
_LESS_MEMORY = "use fewer ranks or DataLoader workers, a smaller batch or prefetch_factor, or ask for more memory"
_BY_TEXT = (
    (
        r"(shared memory|/dev/shm|</torch_|shm).*No space left|out of shared memory|insufficient shared memory",
        "/dev/shm is full. Enlarge it (in Docker, --shm-size), or use fewer DataLoader workers or smaller batches",
    ),
    (
        r"CUDA out of memory|OutOfMemoryError",
        "the GPU is out of memory. Use a smaller batch, or gradient checkpointing",
    ),
    (r"MemoryError|can't allocate memory|Cannot allocate memory|for want of memory", f"memory ran out; {_LESS_MEMORY}"),
    (r"Too many open files", "raise the limit on open files, with `ulimit -n`"),
)


def advise(culprit: Culprit, forked_with_grpc: bool) -> str | None:
    text = "\n".join([culprit.message, *(culprit.last_lines[-5:] if culprit.traceback is None else ())])
    if known := next((advice for pattern, advice in _BY_TEXT if re.search(pattern, text)), None):
        return known
    if forked_with_grpc and culprit.cause in (Cause.LOADER, Cause.HANG, Cause.SIGNAL):
        return f"the job forked while gRPC threads were live, which can hang or crash the child; {GRPC_CURE}"
    if culprit.cause is Cause.EARLY_EXIT:
        return "every rank must take part in each collective. Uneven amounts of data are the usual cause"
    return None
