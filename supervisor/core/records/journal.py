"""Every kind of line in `events.jsonl`. Tags and fields are a released format: add to them, and change none.

A new record is a class here, with its `event` name as the tag. It subclasses ProcessRecord if it is about
one process, and its `level` is info unless it says otherwise. To have the user told of it, add a case to
`report/messages.py`. A field that is added to a record needs a default, or older journals cannot be read.
"""

from typing import ClassVar

from msgspec import UNSET, UnsetType

from .journal_format import (
    JOURNAL_VERSION,
    FoldedStack,
    Level,
    ListedProcess,
    ListedRole,
    OpenWarning,
    ProcessName,
    ProcessRecord,
    Record,
)
from .outcome import Leaver, Verdict
from .stacks import Frame

# The job


class JobStarted(Record, kw_only=True, tag="job_started"):
    version: int = JOURNAL_VERSION
    id: str
    name: str
    host: str
    run_dir: str
    guardian_pid: int | None = None
    supervisor_pid: int
    containment: str = ""
    cgroup: str | None = None
    #: On several nodes: the store's address and the run's id.
    cluster: str | None = None
    max_restarts: int
    roles: list[ListedRole]


class JobFinished(Record, tag="job_finished"):
    #: The value of an `Outcome`. It is text here, since a later release may have others.
    outcome: str
    exit_code: int
    verdict: Verdict | None
    #: What rankwarden exits with in place of `exit_code`, if that is a fatal one.
    fatal_status: int | None = None
    #: The furthest that a rank of this node had got in the last attempt.
    step: int | UnsetType = UNSET


class Note(Record, tag="note"):
    level = "warning"
    text: str


class InternalError(Record, tag="internal_error"):
    level = "error"
    error: str
    traceback: str


class GuardianLost(Record, tag="guardian_lost"):
    level = "error"


class StopRequested(Record, tag="stop_requested"):
    signal: int
    by_command: bool
    preempted: bool


class StopHurried(Record, tag="stop_hurried"):
    pass


class HostDeadlineLearnt(Record, tag="host_deadline"):
    seconds: float


class SignalForwarded(Record, tag="signal_forwarded"):
    signal: int
    ranks: int


class SignalUnwanted(Record, tag="signal_unwanted"):
    level = "warning"
    signal: int
    ranks: int = 0


class OnFinishStarted(Record, tag="on_finish_started"):
    pass


class OnFinishDone(Record, tag="on_finish_done"):
    reason: None = None


class OnFinishFailed(Record, tag="on_finish_failed"):
    level = "warning"
    reason: str


class OnEventFailed(Record, tag="on_event_failed"):
    level = "warning"
    #: The event that it was run for.
    about: str
    reason: str
    #: The run before this one failed too.
    again: bool


class OnEventWorks(Record, tag="on_event_works"):
    """Its first success after a failure."""


class MetricsServed(Record, tag="metrics_served"):
    address: str
    port: int


class ConsoleStalled(Record, tag="console_stalled"):
    level = "warning"
    stream: str
    lost_bytes: int


class ConsoleClosed(Record, tag="console_closed"):
    level = "warning"
    stream: str
    reason: str | None


class StartDelayed(Record, tag="start_delayed"):
    level = "warning"
    reason: str
    limit: float


class DiskAwaited(Record, tag="disk_awaited"):
    level = "warning"
    limit: float


class DiskGivenUp(Record, tag="disk_given_up"):
    level = "warning"


class LogsUnwritable(Record, tag="logs_unwritable"):
    level = "warning"
    reason: str


# An attempt


class AttemptStarted(Record, tag="attempt_started"):
    attempt: int
    ports: dict[str, int]
    #: Those from earlier that still hold. Left out if there are none.
    warnings: list[OpenWarning] | UnsetType = UNSET


class GroupReady(Record, tag="group_ready"):
    attempt: int


class GroupProgressed(Record, tag="group_progressed"):
    pass


class GroupStill(Record, tag="group_still"):
    """A warning that the group makes no progress. GroupHung is the same finding as a failure."""

    level: ClassVar[Level] = "warning"
    #: The rank that the others seem to wait for.
    process: ProcessName | None
    seconds: float
    usual_step: float
    reason: str | None
    stacks: list[FoldedStack]
    #: GroupMoved will say when it is over. Earlier releases did not record that.
    end_is_recorded: bool = False


class GroupHung(GroupStill, tag="group_hung"):
    level = "error"


class GroupMoved(Record, tag="group_moved"):
    """Its first progress after GroupStill."""

    #: How long it had been still.
    seconds: float


class Straggler(Record, tag="straggler"):
    """It stands until StragglerRecovered, or the end of the attempt. The rank may be on another node."""

    level = "warning"
    role: str
    rank: int
    node: int
    host: str
    message: str
    #: The share of a usual step for which it is late.
    share: float


class StragglerRecovered(Record, tag="straggler_recovered"):
    role: str
    rank: int
    node: int
    host: str
    message: str


class StartStepLearnt(Record, tag="start_step"):
    """The steps that a role had done before the attempt began. The last that it reached is in ProcessExited."""

    attempt: int
    step: int
    role: str


class RanksLeftEarly(Record, tag="ranks_left_early"):
    """The job has completed, but these ranks exited before a collective that others had begun."""

    ranks: tuple[Leaver, ...]


class FailureNoticed(Record, tag="failure_noticed"):
    #: None if it was on another node.
    process: ProcessName | None
    attempt: int
    #: As far as can be told before the failure is judged.
    will_restart: bool | UnsetType = UNSET


class StageStopping(Record, tag="stage_stopping"):
    roles: list[str]
    grace: float


class AttemptFailed(Record, tag="attempt_failed"):
    level = "error"
    attempt: int
    verdict: Verdict
    #: Why no restart follows. Left out if the attempt was refused before it began.
    refusal: str | UnsetType | None = UNSET


class AttemptRepeated(Record, tag="attempt_repeated"):
    attempt: int


class PortLost(Record, tag="port_lost"):
    attempt: int


class StoreLost(Record, tag="store_lost"):
    level = "warning"


class StoreLeftToRank(Record, tag="store_left_to_rank"):
    level = "warning"
    reason: str


class RestartPlanned(Record, tag="restart_planned"):
    delay: float
    restart: int


class RestartRequested(Record, tag="restart_requested"):
    pass


class ShmReclaimed(Record, tag="shm_reclaimed"):
    count: int
    names: list[str]


# One process


class ProcessStarted(ProcessRecord, tag="process_started"):
    kind: str
    attempt: int
    start: str


class ProcessNotStarted(ProcessRecord, tag="process_not_started"):
    reason: str


class ProcessReady(ProcessRecord, tag="process_ready"):
    pass


class ProcessNotReady(ProcessRecord, tag="process_not_ready"):
    pass


class ProcessRaised(ProcessRecord, tag="process_raised"):
    pass


class ProcessSignalled(ProcessRecord, tag="process_signalled"):
    signal: int


class ProcessExited(ProcessRecord, tag="process_exited"):
    status: int
    step: int | None


class ProcessRestarting(ProcessRecord, tag="process_restarting"):
    level = "warning"
    delay: float


class ProcessGivenUp(ProcessRecord, tag="process_given_up"):
    level = "warning"
    policy: str


class ProcessKilled(ProcessRecord, tag="process_killed"):
    level = "warning"


class ProcessStuck(ProcessRecord, tag="process_stuck"):
    level = "error"
    processes: list[ListedProcess]


class LeftoversLingering(ProcessRecord, tag="leftovers_lingering"):
    processes: list[ListedProcess]
    grace: float


class LeftoversSignalled(ProcessRecord, tag="leftovers_signalled"):
    processes: list[ListedProcess]


class LeftoversKilled(ProcessRecord, tag="leftovers_killed"):
    level = "warning"
    processes: list[ListedProcess]


class ProcessHoldsSigterm(ProcessRecord, tag="process_holds_sigterm"):
    pass


class ProcessCannotUnwind(ProcessRecord, tag="process_cannot_unwind"):
    level = "warning"


class ProcessReleased(ProcessRecord, tag="process_released"):
    """It was killed before the end of its grace, since it waited for a rank that had gone."""


class ServerEnded(ProcessRecord, tag="server_ended"):
    pass


class ProcessSlowToExit(ProcessRecord, tag="process_slow_to_exit"):
    level = "warning"
    frames: tuple[Frame, ...]
    grace: float


class ProcessExitTimedOut(ProcessRecord, tag="process_exit_timed_out"):
    level = "warning"


class ProcessSlowFinalizing(ProcessRecord, tag="process_slow_finalizing"):
    level = "warning"
    seconds: float
    stacks: list[FoldedStack]


class ProcessStuckFinalizing(ProcessRecord, tag="process_stuck_finalizing"):
    level = "warning"


class ForkedWithGrpc(ProcessRecord, tag="forked_with_grpc"):
    level = "warning"


class WorkerReplaced(ProcessRecord, tag="worker_replaced"):
    level = "warning"
    worker: int
    worker_pid: int
    how: str


# Warm starts


class TemplateStarted(Record, tag="template_started"):
    pid: int


class TemplateReady(Record, tag="template_ready"):
    #: How many it has loaded.
    modules: int


class TemplateReplaced(Record, tag="template_replaced"):
    status: int


class NotPreloaded(Record, tag="not_preloaded"):
    library: str
    reason: str


class StartingCold(Record, tag="starting_cold"):
    reason: str
    quiet: bool


class WarmStartDiffers(ProcessRecord, tag="warm_start_differs"):
    """A preloaded library cannot be used, so the attempt starts again cold."""

    level = "warning"
    what: str
    library: str


class WarmStartDoubted(ProcessRecord, tag="warm_start_doubted"):
    """The same, but too late to start again, so the library is used."""

    level = "warning"
    what: str
    library: str


# Several nodes


class StoreHelperStarted(Record, tag="store_helper_started"):
    pid: int


class StoreAwaited(Record, tag="store_awaited"):
    endpoint: str
    reason: str


class NodesAwaited(Record, tag="nodes_awaited"):
    arrived: list[str]
    missing: list[int]
    fewest: int
    most: int
    last_call: float


class NodesAgreed(Record, tag="nodes_agreed"):
    job: str
    attempt: int
    #: None for a spare.
    node: int | None
    hosts: list[str]


class GroupChanging(Record, tag="group_changing"):
    reason: str | None


class NodeLost(Record, tag="node_lost"):
    level = "error"
    node: int
    host: str
    seconds: float


class NodeCutOff(Record, tag="node_cut_off"):
    level = "error"
    reason: str


class NodeBack(Record, tag="node_back"):
    pass


class NodeStranded(Record, tag="node_stranded"):
    level = "error"
    reason: str
