"""What the user is told as the job runs. An event without a message is for the journal alone."""

import signal

from ..plan.values import signal_name
from .record import Entry, JobRecord
from .wording import accusation, commands, plain, plural, span, who

_ERRORS = {"attempt_failed", "guardian_lost", "internal_error", "process_stuck"}
_WARNINGS = {
    "console_closed",
    "console_stalled",
    "leftovers_killed",
    "logs_unwritable",
    "note",
    "on_finish_failed",
    "process_given_up",
    "process_killed",
    "process_restarting",
    "signal_unwanted",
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
            return f"starting {job.id} with {size}; logs in {job.run_dir}"
        case "restart_planned":
            last = job.history[-1]
            when = f"in {span(entry['delay'])}" if entry["delay"] else "now"
            return (
                f"attempt {last['attempt']} failed: {accusation(last['culprit'], job.roles)}\n"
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
        case "on_finish_failed":
            return f"on_finish did not succeed: {entry['reason']}"
        case "internal_error":
            return f"internal error, {entry['error']}; details are in {job.run_dir}/events.jsonl"
    return None
