"""The warnings that still hold. One record opens each, and a later one closes it."""

from collections.abc import Sequence

from ..core.records import journal as j
from ..core.records import state_journal
from ..core.records.journal_format import ListedRole, OpenWarning, ProcessRecord, Record, event_of
from ..plan.model import Kind
from .wording import commands, plain, plural, who

#: The records that end a group's run, and with it any stall.
_HALTS = (j.FailureNoticed, j.StageStopping, j.StopRequested, j.RestartRequested, j.GroupChanging)
_NODES_MEET = (j.NodesAgreed,)

#: By the record that opens a warning, those that close it. If both are about a process, it must be the same one.
_CLOSED_BY: dict[type[Record], tuple[type[Record], ...]] = {
    j.GroupStill: (j.GroupMoved, *_HALTS),
    j.Straggler: (j.StragglerRecovered, *_HALTS),
    j.ProcessRestarting: (j.ProcessStarted, *_HALTS),
    j.ProcessGivenUp: (j.ProcessStarted,),
    j.ProcessSlowToExit: (j.ProcessExited, j.ProcessStarted),
    j.ProcessSlowFinalizing: (j.ProcessExited, j.ProcessStarted),
    j.ProcessStuck: (),
    j.StartDelayed: (j.ProcessStarted,),
    j.StoreLost: (),
    j.StoreAwaited: (j.NodesAwaited, *_NODES_MEET),
    j.NodesAwaited: (j.StoreAwaited, *_NODES_MEET),
    j.NodeLost: _NODES_MEET,
    j.NodeCutOff: (j.NodeBack, *_NODES_MEET),
    j.LogsUnwritable: (),
    j.ConsoleClosed: (),
    j.OnEventFailed: (j.OnEventWorks,),
    state_journal.StateNotKept: (),
    state_journal.StateNotCopied: (),
}
#: A new attempt closes all others.
_LASTING = (j.ProcessStuck, j.LogsUnwritable, j.ConsoleClosed, j.OnEventFailed, state_journal.StateNotKept)
_BY_NAME = {event_of(kind): closers for kind, closers in _CLOSED_BY.items()}

#: Whoever reads only part of an attempt's records needs these, and each process's latest start and exit.
RELEVANT: set[type[Record]] = {*_CLOSED_BY, *(each for closers in _CLOSED_BY.values() for each in closers)}
RELEVANT -= {j.ProcessStarted, j.ProcessExited}


def listed(kind: str, message: str, since: float | None = None) -> dict[str, object]:
    """An item of `warnings` in the status."""
    return {"kind": kind, "message": message, "since": since}


class OpenWarnings:
    def __init__(self) -> None:
        #: By kind, and then by what each is about.
        self._open: dict[str, dict[str | None, OpenWarning]] = {}

    def for_status(self) -> list[dict[str, object]]:
        return [listed(each["kind"], each["message"], each["since"]) for each in self._all()]

    def since(self, kind: type[Record]) -> float | None:
        warning = self._open.get(event_of(kind), {}).get(None)
        return warning["since"] if warning else None

    def lasting(self) -> list[OpenWarning]:
        """For the next AttemptStarted, so that no reader has to look further back than that."""
        return [each for each in self._all() if each["lasts"]]

    def apply(self, record: Record, roles: Sequence[ListedRole]) -> None:
        if isinstance(record, j.AttemptStarted):
            self._open = {}
            for each in record.warnings or ():
                self._add(each)
        for kind, warnings in self._open.items():
            if isinstance(record, _BY_NAME.get(kind, ())):
                about = _subject(record, roles)
                for subject in (about, None) if about else list(warnings):
                    warnings.pop(subject, None)
        would_never_close = isinstance(record, j.GroupStill) and not record.end_is_recorded
        if type(record) in _CLOSED_BY and not would_never_close:
            self._add(_opened_by(record, roles))

    def _add(self, warning: OpenWarning) -> None:
        warnings = self._open.setdefault(warning["kind"], {})
        earlier = warnings.get(warning["about"], warning)
        warnings[warning["about"]] = {**warning, "since": earlier["since"]}

    def _all(self) -> list[OpenWarning]:
        """Oldest first."""
        return sorted((each for kind in self._open.values() for each in kind.values()), key=lambda each: each["since"])


def _opened_by(record: Record, roles: Sequence[ListedRole]) -> OpenWarning:
    about = _subject(record, roles)
    return OpenWarning(
        kind=event_of(type(record)),
        about=about,
        message=plain(_message(record, about, roles)),
        since=record.time - record.seconds if isinstance(record, j.GroupStill) else record.time,
        lasts=isinstance(record, _LASTING) or _is_a_lost_sink(record, roles),
    )


def _is_a_lost_sink(record: Record, roles: Sequence[ListedRole]) -> bool:
    sinks = [role["name"] for role in roles if role["kind"] == Kind.SINK.value]
    return isinstance(record, j.ProcessGivenUp) and record.process["role"] in sinks


def _subject(record: Record, roles: Sequence[ListedRole]) -> str | None:
    match record:
        case ProcessRecord():
            return who(record.process, roles)
        case j.Straggler() | j.StragglerRecovered():
            return who({"role": record.role, "rank": record.rank}, roles)
        case j.NodeLost():
            return f"node {record.node} ({record.host})"
        case j.ConsoleClosed():
            return record.stream
    return None


def _message(record: Record, about: str | None, roles: Sequence[ListedRole]) -> str:
    match record:
        case j.GroupStill():
            stands_out = f"{who(record.process, roles)} stands out: " if record.process else ""
            return "no progress" + (f"; {stands_out}{record.reason}".partition("\n")[0] if record.reason else "")
        case j.Straggler():
            return record.message
        case j.ProcessRestarting():
            return f"{about} has failed, and is about to be started again"
        case j.ProcessGivenUp():
            return f"{about} has failed, and the job goes on without it"
        case j.ProcessSlowToExit() | j.ProcessSlowFinalizing():
            return f"{about} is slow to exit"
        case j.ProcessStuck():
            return f"{about} is stuck in the kernel: {commands(record.processes)}"
        case j.StartDelayed():
            return f"cannot start a process: {record.reason}"
        case j.StoreLost():
            return "the ranks' store has lost its keys"
        case j.StoreAwaited():
            return f"waiting for the store at {record.endpoint}: {record.reason}"
        case j.NodesAwaited():
            return f"waiting for nodes: {len(record.arrived)} here, and it takes {plural(record.fewest, 'node')}"
        case j.NodeLost():
            return f"{about} is lost"
        case j.NodeCutOff():
            return f"cut off from the other nodes: {record.reason}"
        case j.LogsUnwritable():
            return f"the logs may have gaps: {record.reason}"
        case j.ConsoleClosed():
            return f"cannot write to {about}: {record.reason}"
        case j.OnEventFailed():
            return f"on_event is failing: {record.reason}"
        case state_journal.StateNotKept():
            return f"no training state is kept: {record.reason}"
        case state_journal.StateNotCopied():
            return f"the kept state is on this node only, since {record.reason}"
    return event_of(type(record))
