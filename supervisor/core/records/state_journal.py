"""The lines of `events.jsonl` about kept training state. The rules in `journal.py` hold here too."""

from .journal_format import Record


class StateResumed(Record, tag="state_resumed"):
    step: int
    #: Steps that had been done, and are done again.
    lost: int
    #: `memory`, `disk` or `another node`.
    source: str


class StateSuperseded(Record, tag="state_superseded"):
    """The script's own checkpoint is as new."""

    step: int


class StateRefused(Record, tag="state_refused"):
    level = "warning"
    step: int
    reason: str


class StateNotKept(Record, tag="state_not_kept"):
    level = "warning"
    reason: str


class StateNotCopied(Record, tag="state_not_copied"):
    """To a partner node."""

    level = "warning"
    reason: str


class StateLeft(Record, tag="state_left"):
    """The job has ended before its training has. `path` is None if this step is gone with it."""

    step: int
    lost: int
    path: str | None


class StateTotals(Record, tag="state_totals"):
    """The job's `kept_state`, at its end, since `status` does not read a long journal whole."""

    step: int | None
    resumes: int
    resumed_step: int | None
    steps_lost: int
    path: str | None


class StateSetAside(Record, tag="state_set_aside"):
    step: int
    path: str


class StateNotWritten(Record, tag="state_not_written"):
    level = "warning"
    reason: str
