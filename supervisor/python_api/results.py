"""`result.json` and `status --json` as objects. Each key is an attribute and an index."""

from collections.abc import Iterator, KeysView, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

Outcome = Literal["completed", "failed", "stopped", "preempted"]


class Fields(dict[str, Any]):
    """A JSON object. Keys that a later release adds are attributes too."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__({key: _wrapped(key, value) for key, value in data.items()})

    # Hidden, so that a type checker knows only the declared fields.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in self:
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Culprit(Fields):
    role: str | None
    rank: int | None
    node: int
    host: str | None
    pid: int | None
    cause: str
    message: str
    traceback: str | None
    exit_code: int
    last_lines: list[str]
    advice: str | None


class Process(Fields):
    """The fields that it has beside these depend on the list that it is in."""

    role: str
    rank: int


class Failure(Fields):
    attempt: int
    culprit: Culprit
    victims: list[Process]


class KeptStateTotals(Fields):
    step: int | None
    resumes: int
    resumed_step: int | None
    steps_lost: int
    path: str | None


class Health(Fields):
    """A rank's latest sample. None is unknown."""

    time: float
    seconds: float
    attempt: int
    step: int | None
    memory: int | None
    allocated: int | None
    cpu: float | None
    rate: float | None
    waited: float | None
    gpu: float | None
    gpu_memory: int | None


class ProcessStatus(Process):
    pid: int | None
    attempt: int | None
    state: str
    status: str | None
    step: int | None
    straggler: bool
    health: Health | None


class OpenWarning(Fields):
    kind: str
    message: str
    since: float | None


class Role(Fields):
    name: str
    kind: str
    count: int
    command: list[str]


class Status(Fields):
    """What `rankwarden status --json` prints."""

    id: str
    name: str
    host: str
    run_dir: str
    state: str
    outcome: Outcome | None
    exit_code: int | None
    attempts: int
    started: float
    finished: float | None
    supervisor_pid: int | None
    node: int | None
    nodes: list[str]
    kept_state: KeptStateTotals | None
    last_failure: str | None
    last_failure_time: float | None
    stalled_since: float | None
    last_progress: float | None
    warnings: list[OpenWarning]
    step: int | None
    command: str | None
    roles: list[Role]
    processes: list[ProcessStatus]


class Result:
    """How a job ended. `dict(result)` is its `result.json`."""

    version: int
    outcome: Outcome
    exit_code: int
    fatal_status: int | None
    attempts: int
    culprit: Culprit | None
    victims: list[Process]
    cut_short: list[Process]
    history: list[Failure]
    left_early: list[Process]
    leftovers: list[Process]
    stuck: list[Process]
    kept_state: KeptStateTotals | None
    id: str
    name: str
    started: float
    finished: float

    def __init__(self, data: Mapping[str, Any], values: list[Any], run_dir: Path) -> None:
        self._fields = Fields(data)
        vars(self).update(self._fields)
        #: By rank: what the function returned in the last attempt, or None if it did not return on this node.
        self.values = values
        self.run_dir = run_dir

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key in ("values", "run_dir") else self._fields[key]

    def __contains__(self, key: object) -> bool:
        return key in ("values", "run_dir") or key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __repr__(self) -> str:
        """Without the values, which may be large."""
        shown = {key: self[key] for key in ("id", "outcome", "exit_code", "attempts")}
        if self.culprit:
            shown["culprit"] = {key: self.culprit[key] for key in ("rank", "cause", "message")}
        return f"Result({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


_CLASS_BY_KEY: dict[str, type[Fields]] = {
    "culprit": Culprit,
    "health": Health,
    "history": Failure,
    "kept_state": KeptStateTotals,
    "processes": ProcessStatus,
    "roles": Role,
    "warnings": OpenWarning,
    **dict.fromkeys(("victims", "cut_short", "left_early", "leftovers", "stuck"), Process),
}


def _wrapped(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_wrapped(key, item) for item in value]
    return _CLASS_BY_KEY.get(key, Fields)(value) if isinstance(value, dict) else value
