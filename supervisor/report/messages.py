"""What the user is told as the job runs. A record with no case here goes only to the journal."""

import signal

from ..core.diagnosis.advice import GRPC_CURE
from ..core.records import journal as j
from ..core.records.journal_format import ProcessRecord, Record
from ..plan.values import signal_name
from . import kept_state
from .record import JobRecord
from .stacks import show
from .wording import commands, culprit_line, plain, plural, ranges, span, who

#: A large job has thousands of these, so they skip the search for a case.
_ROUTINE = {j.ProcessReady, j.ProcessSignalled, j.ProcessExited}


def describe(record: Record, job: JobRecord) -> str | None:
    if type(record) in _ROUTINE:
        return None
    text = _text(record, job) or kept_state.message(record)
    return text and plain(f"rankwarden: {'warning: ' * (record.level == 'warning')}{text}")


def _text(record: Record, job: JobRecord) -> str | None:
    name = who(record.process, job.roles) if isinstance(record, ProcessRecord) else ""
    match record:
        case j.Note():
            return record.text
        case j.ProcessStarted() if job.processes_started == 1:
            size = plural(sum(role["count"] for role in job.roles), "process")
            where = f" as node {job.node} of {len(job.nodes)}" if job.nodes else f" with {size}"
            return f"starting {job.id}{where}; logs in {job.run_dir}"
        case j.StoreAwaited():
            return f"waiting for the store at {record.endpoint} ({record.reason})"
        case j.NodesAwaited():
            return _waiting(record)
        case j.NodesAgreed() if record.node is None:
            return f"the job has its {plural(len(record.hosts), 'node')}; this one stands by as a spare"
        case j.NodesAgreed() if job.processes_started:
            return f"attempt {record.attempt} begins; this is node {record.node} of {len(record.hosts)}"
        case j.GroupChanging():
            return f"stopping the group, at no cost in restarts: {record.reason}"
        case j.NodeLost():
            return f"node {record.node} ({record.host}) is lost"
        case j.NodeCutOff():
            return f"this node is cut off, so its ranks are being stopped: {record.reason}"
        case j.NodeBack():
            return "this node has reached the store again"
        case j.NodeStranded():
            return f"stopping: {record.reason}"
        case j.HostDeadlineLearnt():
            wait = span(record.seconds)
            return f"{job.runs_under} will kill the job {wait} after its SIGTERM; the stages share that time"
        case j.RestartPlanned():
            last = job.history[-1]
            when = f"in {span(record.delay)}" if record.delay else "now"
            return (
                f"attempt {last['attempt']} failed: {culprit_line(last['culprit'], job.roles)}\n"
                f"rankwarden: restart {record.restart} of {job.max_restarts} {when}"
            )
        case j.PortLost():
            return "another program took the ranks' port; starting again on a new one, at no cost in restarts"
        case j.StoreLost():
            return "the process that served the ranks' store has died, and the store's keys are lost"
        case j.StoreLeftToRank():
            return f"{record.reason}, so MASTER_PORT is left to rank 0; `--ranks-store rank0` does that from the start"
        case j.RestartRequested():
            return "restarting the group on request"
        case j.StopRequested():
            cause = "on request" if record.by_command else f"on {signal_name(record.signal)}"
            again = "; Ctrl-C again kills the ranks" if record.signal == signal.SIGINT else ""
            return f"stopping {cause}{again}"
        case j.StopHurried():
            return "second Ctrl-C: killing the ranks"
        case j.GuardianLost():
            return "the launching process was killed, so the job is being killed"
        case j.SignalUnwanted():
            return f"no rank catches {signal_name(record.signal)}, so it was not passed on"
        case j.ProcessNotStarted() if len(job.roles) > 1:
            return f"{name}: {record.reason}"
        case j.ProcessRestarting():
            return f"{name} failed, and is being started again"
        case j.ProcessGivenUp():
            why = "its role ignores failures" if record.policy == "ignore" else "it is not restarted any more"
            return f"{name} failed and {why}; the job goes on without it"
        case j.LeftoversLingering():
            return (
                f"{name} has finished but left {commands(record.processes)} running; "
                f"waiting up to {span(record.grace)} before stopping that"
            )
        case j.ProcessStuck():
            return f"SIGKILL has not ended {commands(record.processes)} of {name}: stuck in the kernel"
        case j.ConsoleStalled():
            return f"{record.stream} was not being read and lost {record.lost_bytes} bytes; the logs have them"
        case j.ConsoleClosed():
            return f"cannot write to {record.stream} ({record.reason}); the job and its log files go on"
        case j.StartDelayed():
            return f"cannot start a process just now ({record.reason}); trying for up to {span(record.limit)}"
        case j.DiskAwaited():
            return (
                f"the job is over, but a disk is not answering; waiting up to {span(record.limit)} "
                f"to write the logs and the result in {job.run_dir}. Ctrl-C ends the wait"
            )
        case j.DiskGivenUp():
            return f"the disk has not come back; the result and the last logs may be missing from {job.run_dir}"
        case j.LogsUnwritable():
            return f"cannot write the logs ({record.reason}); the job goes on"
        case j.GroupStill() | j.GroupHung():
            usual = f", where it usually moves every {span(record.usual_step)}" if record.usual_step else ""
            lines = [f"the group has made no progress for {span(record.seconds)}{usual}"]
            if record.process:
                lines.append(f"{who(record.process, job.roles)} stands out: {record.reason}")
            elif record.reason:
                lines.append(record.reason)
            return "\n".join(filter(None, [*lines, show(record.stacks[:8], job.roles, innermost=4)]))
        case j.GroupMoved():
            return f"the group is making progress again, after {span(record.seconds)}"
        case j.Straggler() | j.StragglerRecovered():
            return record.message
        case j.ProcessCannotUnwind():
            return f"{name} has no SIGTERM handler and is blocked in native code, so it was killed"
        case j.ProcessReleased():
            return f"{name} was waiting for a rank that has gone and could never return, so it was killed"
        case j.ProcessSlowToExit():
            frame = record.frames[-1]
            return (
                f"{name} has raised and is stuck while exiting, in {frame.function} "
                f"({frame.file}:{frame.line}); it has {span(record.grace)} in all"
            )
        case j.ProcessHoldsSigterm():
            return f"{name} will stop when the checkpoint is whole"
        case j.ProcessSlowFinalizing():
            headline = f"{name} has been in its destructors for {span(record.seconds)}; waiting"
            return "\n".join(filter(None, [headline, show(record.stacks, job.roles, innermost=4)]))
        case j.ProcessStuckFinalizing():
            return f"{name} had run all its exit hooks but was stuck in a destructor, so it was ended"
        case j.ProcessExitTimedOut():
            return f"{name} was still exiting after --exit-timeout, so it was killed"
        case j.ForkedWithGrpc():
            return f"{name} forked with gRPC threads live, which can hang the child; {GRPC_CURE}"
        case j.StartingCold() if not record.quiet:
            return f"starting cold: {record.reason}"
        case j.NotPreloaded():
            return f"not preloading {record.library}: {record.reason}"
        case j.WarmStartDiffers():
            return (
                f"{name} cannot use the preloaded {record.library}: {record.what}. The attempt "
                "starts again cold, at no cost in restarts, so the top of the script runs twice"
            )
        case j.WarmStartDoubted():
            return (
                f"{name} uses the preloaded {record.library}, though {record.what}. "
                "Starting again now would lose work; later attempts and runs do not preload it"
            )
        case j.WorkerReplaced():
            worker = f"DataLoader worker {record.worker} (pid {record.worker_pid}) of {name}"
            return f"{worker} {record.how}; it was replaced, and no sample is lost"
        case j.OnFinishFailed():
            return f"on_finish did not succeed: {record.reason}"
        case j.OnEventFailed(again=False):
            return f"on_event did not succeed for `{record.about}`: {record.reason}"
        case j.InternalError():
            return f"internal error, {record.error}; details are in {job.run_dir}/events.jsonl"
    return None


def _waiting(record: j.NodesAwaited) -> str:
    arrived, fewest, most = record.arrived, record.fewest, record.most
    here = ", ".join(arrived[:16]) + ", ..." * (len(arrived) > 16)
    text = f"waiting for nodes: {len(arrived)} of {most if fewest == most else f'{fewest} to {most}'} are here ({here})"
    if record.missing:
        text += f"; not yet node {ranges(record.missing)}"
    return text if len(arrived) < fewest else f"{text}; starting without more within {span(record.last_call)}"
