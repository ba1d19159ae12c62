"""Kept training state, as the journal tells of it."""

from ..core.records import state_journal as j
from ..core.records.journal_format import Record, fields_of
from .wording import Entry, plural

NOTHING_YET: Entry = {"step": None, "resumes": 0, "resumed_step": None, "steps_lost": 0, "path": None}
_SOURCES = {"memory": "kept in memory", "disk": "read from --state-dir", "another node": "fetched from another node"}


def folded(before: Entry | None, record: Record) -> Entry | None:
    """`kept_state` in `result.json` and in `status`."""
    state = before or NOTHING_YET
    match record:
        case j.StateResumed(step, lost):
            counts = {"resumes": state["resumes"] + 1, "steps_lost": state["steps_lost"] + lost}
            return {**state, **counts, "step": step, "resumed_step": step}
        case j.StateLeft(step, lost, path):
            return {**state, "step": step, "steps_lost": state["steps_lost"] + lost, "path": path}
        case j.StateTotals():
            return fields_of(record)
    return before


def message(record: Record) -> str | None:
    match record:
        case j.StateResumed(step, lost, source):
            return f"resuming from step {step}, {_SOURCES.get(source, source)}; {_lost(lost)}"
        case j.StateSuperseded(step):
            return f"the script's own checkpoint is no older than the kept step {step}, so that is not used"
        case j.StateRefused(step, reason):
            return f"the kept state of step {step} is not used, and the script goes on without it: {reason}"
        case j.StateNotKept(reason):
            return f"no training state is kept, and the script goes on without: {reason}"
        case j.StateNotCopied(reason):
            return f"the kept state would not outlive this node, since {reason}"
        case j.StateSetAside(step, path):
            return f"step {step} has been set aside in {path}"
        case j.StateNotWritten(reason):
            return f"the kept state could not be written to --state-dir: {reason}"
    return None


def line(state: Entry, is_running: bool = False, has_completed: bool = False) -> str:
    if is_running and state == NOTHING_YET:
        return "kept state: none yet"
    parts = []
    if state["path"]:
        parts.append(f"step {state['step']} is in {state['path']}")
    elif state["step"] is not None and not has_completed:
        parts.append(f"step {state['step']} " + ("is in memory" if is_running else "was in memory only"))
    if state["resumes"]:
        times = f" {state['resumes']} times, last" * (state["resumes"] > 1)
        parts.append(f"resumed{times} from step {state['resumed_step']}")
    return "kept state: " + "; ".join([*parts, _lost(state["steps_lost"])])


def _lost(steps: int) -> str:
    return f"{plural(steps, 'step')} lost" if steps else "no step lost"
