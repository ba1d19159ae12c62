"""What the user is told as the job runs. An event without a message is for the journal alone."""

import signal

from ..core.diagnosis.advice import GRPC_CURE
from ..plan.values import signal_name
from .record import Entry, JobRecord
from .stacks import show
from .wording import commands, culprit_line, plain, plural, ranges, span, who

_ERRORS = {
    "attempt_failed",
    "group_hung",
    "guardian_lost",
    "internal_error",
    "node_cut_off",
    "node_lost",
    "node_stranded",
    "process_stuck",
}
_WARNINGS = {
    "console_closed",
    "console_stalled",
    "forked_with_grpc",
    "group_still",
    "leftovers_killed",
    "process_cannot_unwind",
    "process_exit_timed_out",
    "process_slow_finalizing",
    "process_slow_to_exit",
    "process_stuck_finalizing",
    "logs_unwritable",
    "note",
    "on_finish_failed",
    "process_given_up",
    "process_killed",
    "process_restarting",
    "signal_unwanted",
    "warm_start_differs",
    "warm_start_doubted",
    "worker_replaced",
}


def level_of(event: str) -> str:
    return "error" if event in _ERRORS else "warning" if event in _WARNINGS else "info"


def describe(entry: Entry, job: JobRecord) -> str | None:
    text = _text(entry, job)
    return text and plain(f"rankwarden: {'warning: ' * (entry['level'] == 'warning')}{text}")


def _text(entry: Entry, job: JobRecord) -> str | None:
    match entry["event"]:
        case "note":
            return str(entry["text"])
        case "process_started" if job.processes_started == 1:
            size = plural(sum(role["count"] for role in job.roles), "process")
            where = f" as node {job.node} of {len(job.nodes)}" if job.nodes else f" with {size}"
            return f"starting {job.id}{where}; logs in {job.run_dir}"
        case "store_awaited":
            return f"waiting for the store at {entry['endpoint']} ({entry['reason']})"
        case "nodes_awaited":
            return _waiting(entry)
        case "nodes_agreed" if entry["node"] is None:
            return f"the job has its {plural(len(entry['hosts']), 'node')}; this one stands by as a spare"
        case "nodes_agreed" if job.processes_started:
            return f"attempt {entry['attempt']} begins; this is node {entry['node']} of {len(entry['hosts'])}"
        case "group_changing":
            return f"stopping the group, at no cost in restarts: {entry['reason']}"
        case "node_lost":
            return f"node {entry['node']} ({entry['host']}) is lost"
        case "node_cut_off":
            return f"this node is cut off, so its ranks are being stopped: {entry['reason']}"
        case "node_back":
            return "this node has reached the store again"
        case "node_stranded":
            return f"stopping: {entry['reason']}"
        case "host_deadline":
            return f"Slurm will kill the job {span(entry['seconds'])} after its SIGTERM; the stages share that time"
        case "restart_planned":
            last = job.history[-1]
            when = f"in {span(entry['delay'])}" if entry["delay"] else "now"
            return (
                f"attempt {last['attempt']} failed: {culprit_line(last['culprit'], job.roles)}\n"
                f"rankwarden: restart {entry['restart']} of {job.max_restarts} {when}"
            )
        case "port_lost":
            return "another program took the ranks' port; starting again on a new one, at no cost in restarts"
        case "restart_requested":
            return "restarting the group on request"
        case "stop_requested":
            cause = "on request" if entry["by_command"] else f"on {signal_name(entry['signal'])}"
            again = "; Ctrl-C again kills the ranks" if entry["signal"] == signal.SIGINT else ""
            return f"stopping {cause}{again}"
        case "stop_hurried":
            return "second Ctrl-C: killing the ranks"
        case "guardian_lost":
            return "the launching process was killed, so the job is being killed"
        case "signal_unwanted":
            return f"no rank catches {signal_name(entry['signal'])}, so it was not passed on"
        case "process_not_started" if len(job.roles) > 1:
            return f"{who(entry, job.roles)}: {entry['reason']}"
        case "process_restarting":
            return f"{who(entry, job.roles)} failed, and is being started again"
        case "process_given_up":
            why = "its role ignores failures" if entry["policy"] == "ignore" else "it is not restarted any more"
            return f"{who(entry, job.roles)} failed and {why}; the job goes on without it"
        case "leftovers_lingering":
            return (
                f"{who(entry, job.roles)} has finished but left {commands(entry['processes'])} running; "
                f"waiting up to {span(entry['grace'])} before stopping that"
            )
        case "process_stuck":
            return (
                f"SIGKILL has not ended {commands(entry['processes'])} of {who(entry, job.roles)}: stuck in the kernel"
            )
        case "console_stalled":
            return f"{entry['stream']} was not being read and lost {entry['lost_bytes']} bytes; the logs have them"
        case "console_closed":
            return f"cannot write to {entry['stream']} ({entry['reason']}); the job and its log files go on"
        case "logs_unwritable":
            return f"cannot write the logs ({entry['reason']}); the job goes on"
        case "group_still" | "group_hung":
            usual = f", where it usually moves every {span(entry['usual_step'])}" if entry["usual_step"] else ""
            lines = [f"the group has made no progress for {span(entry['seconds'])}{usual}"]
            if entry["reason"]:
                lines.append(f"{who(entry, job.roles)} stands out: {entry['reason']}")
            return "\n".join(filter(None, [*lines, show(entry["stacks"][:8], job.roles, innermost=4)]))
        case "process_cannot_unwind":
            return f"{who(entry, job.roles)} has no SIGTERM handler and is blocked in native code, so it was killed"
        case "process_slow_to_exit":
            file, line, function = entry["frames"][-1]
            return (
                f"{who(entry, job.roles)} has raised and is stuck while exiting, in {function} ({file}:{line}); "
                f"it has {span(entry['grace'])} in all"
            )
        case "process_holds_sigterm":
            return f"{who(entry, job.roles)} will stop when the checkpoint is whole"
        case "process_slow_finalizing":
            headline = f"{who(entry, job.roles)} has been in its destructors for {span(entry['seconds'])}; waiting"
            return "\n".join(filter(None, [headline, show(entry["stacks"], job.roles, innermost=4)]))
        case "process_stuck_finalizing":
            return f"{who(entry, job.roles)} had run all its exit hooks but was stuck in a destructor, so it was ended"
        case "process_exit_timed_out":
            return f"{who(entry, job.roles)} was still exiting after --exit-timeout, so it was killed"
        case "forked_with_grpc":
            return f"{who(entry, job.roles)} forked with gRPC threads live, which can hang the child; {GRPC_CURE}"
        case "starting_cold" if not entry["quiet"]:
            return f"starting cold: {entry['reason']}"
        case "not_preloaded":
            return f"not preloading {entry['library']}: {entry['reason']}"
        case "warm_start_differs":
            return (
                f"{who(entry, job.roles)} cannot use the preloaded {entry['library']}: {entry['what']}. The attempt "
                "starts again cold, at no cost in restarts, so the top of the script runs twice"
            )
        case "warm_start_doubted":
            return (
                f"{who(entry, job.roles)} uses the preloaded {entry['library']}, though {entry['what']}. "
                "Starting again now would lose work; later attempts and runs do not preload it"
            )
        case "worker_replaced":
            worker = f"DataLoader worker {entry['worker']} (pid {entry['worker_pid']}) of {who(entry, job.roles)}"
            return f"{worker} {entry['how']}; it was replaced, and no sample is lost"
        case "on_finish_failed":
            return f"on_finish did not succeed: {entry['reason']}"
        case "internal_error":
            return f"internal error, {entry['error']}; details are in {job.run_dir}/events.jsonl"
    return None


def _waiting(entry: Entry) -> str:
    arrived, fewest, most = entry["arrived"], entry["fewest"], entry["most"]
    here = ", ".join(arrived[:16]) + ", ..." * (len(arrived) > 16)
    text = f"waiting for nodes: {len(arrived)} of {most if fewest == most else f'{fewest} to {most}'} are here ({here})"
    if entry["missing"]:
        text += f"; not yet node {ranges(entry['missing'])}"
    return text if len(arrived) < fewest else f"{text}; starting without more within {span(entry['last_call'])}"
