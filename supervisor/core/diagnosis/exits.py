"""What one process's exit means: from what the runtime observed to the `Evidence` that blame is based on."""

import math
import re
import signal
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..records.evidence import CannotStart, Evidence, Raised
from . import complaints, traces
from .complaints import ErrorPatterns

_ADDRESS_IN_USE = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)
_PORT = re.compile(r"(?:', |\bport:? |[0-9\]]:)[0-9]{4,5}\b")
#: A script that prints an exception and then exits adds a line or two about it.
_LINES_BEFORE_EXIT = 3


class ScriptEnd(Struct, kw_only=True):
    """What the probe has said about how a Python program ended. Times are infinite for what has not happened."""

    raised: Raised | None = None
    #: What it was handling when it exited, or began to leave the framework's group.
    handled: Raised | None = None
    #: What it is handling while it makes no progress.
    stuck_in: Raised | None = None
    #: When its script ended, or it left the framework's group.
    leaving_at: float = math.inf
    is_exiting: bool = False
    #: Where the probe could tell. It is used for blame, and never replaces the real status.
    exit_code: int | None = None
    sigterm_at: float = math.inf
    #: How many collectives of the whole world it had begun when it left the group.
    left_after: int | None = None
    #: Its connection closed before Python finalized, as when it is killed.
    vanished: bool = False
    #: We killed it, because it could not end by itself.
    was_ended: bool = False


class Exit(Struct, frozen=True, kw_only=True):
    """What the runtime has observed of one launched process, which may be a shell around the real program."""

    pid: int
    #: The exit code, or minus the signal's number; None if it has not exited.
    status: int | None
    exited_at: float
    signalled_at: float = math.inf
    #: The stop signal that we sent, and whether we sent SIGKILL while it was running.
    stop_signal: int | None = None
    was_killed: bool = False
    script: ScriptEnd
    #: The pids of its Python programs.
    programs: Collection[int] = ()
    #: Its DataLoader workers' indices, and faulthandler's reports of crashes, by pid.
    workers: Mapping[int, int] = {}
    crashes: Mapping[int, str] = {}
    command: Sequence[str] = ()
    #: The ends of its output.
    stdout: str = ""
    stderr: str = ""
    #: From its error file.
    recorded: Raised | None = None


def with_status(evidence: Evidence, seen: Exit) -> Evidence:
    """Adds how and when it ended."""
    script = seen.script
    status, ended_by_us = _real_status(seen)
    outside_sigterm_at = script.sigterm_at if script.sigterm_at < seen.signalled_at else math.inf
    return replace(
        evidence,
        status=status,
        exited_at=seen.exited_at,
        leaving_at=min(script.leaving_at, outside_sigterm_at),
        signalled_at=seen.signalled_at,
        ended_by_us=ended_by_us,
        stuck_exiting=script.is_exiting and (seen.was_killed or script.was_ended),
        left_group=script.left_after is not None and not script.exit_code and (status or 0) <= 0,
    )


def with_errors(
    evidence: Evidence, seen: Exit, patterns: ErrorPatterns, oom_killed: Callable[[Collection[int]], bool]
) -> Evidence:
    """Adds what its errors and its output say. `oom_killed` tells whether the kernel killed one of some pids."""
    status, stderr, raised = evidence.status, seen.stderr, _raised(seen)
    lost_worker, worker_pid = _lost_worker(seen, raised, patterns, oom_killed)
    programs, reading = {seen.pid, *seen.programs}, _read(seen, raised, patterns)
    handled = None if raised else seen.script.handled or (seen.script.stuck_in if reading.complaint else None)
    dumps = [seen.crashes.get(pid, "") for pid in ([worker_pid] if worker_pid else programs)]
    missing = traces.missing_module(stderr) if "-m" in seen.command[1:3] and status == 1 else None
    return replace(
        evidence,
        cannot_start=CannotStart(f"cannot run the module: {missing}", 127) if missing else evidence.cannot_start,
        raised=raised,
        complaint=reading.complaint,
        device_fault=reading.device_fault,
        by_watchdog=reading.by_watchdog,
        handled=reading.earlier or (handled if handled and not complaints.complaint_of(handled, patterns) else None),
        crash_stack=traces.crash_stack(max(dumps) or (stderr if (status or 0) < 0 else "")),
        out_of_memory=status == -signal.SIGKILL and not evidence.ended_by_us and oom_killed(programs),
        lost_worker=lost_worker,
        last_lines=traces.last_lines(stderr if stderr and evidence.was_ready else f"{seen.stdout}\n{stderr}"),
    )


def explains_itself(seen: Exit, patterns: ErrorPatterns) -> bool:
    """False if its error may only be the result of another process's failure."""
    return _read(seen, _raised(seen), patterns).complaint is None


def mentions_a_taken_port(stderr: str) -> bool:
    return _ADDRESS_IN_USE.search(stderr) is not None


def may_be_about_port(stderr: str, port: int) -> bool:
    """Whether an error about a taken port names this one, or none."""
    lines = [line for line in stderr.splitlines() if _ADDRESS_IN_USE.search(line)]
    return any(str(port) in line or not _PORT.search(line) for line in lines)


def has_raised(script: ScriptEnd, pid: int, programs: Collection[int]) -> bool:
    """The launched process itself has an uncaught exception. Under a shell, the shell decides what that means."""
    return script.raised is not None and script.raised.uncaught and pid in programs


def status_of_inner_rank(script: ScriptEnd, crash: str | None) -> int | None:
    """For a rank that is mpirun's child and not ours. None if it left no trace, as after SIGKILL."""
    if script.is_exiting and not script.was_ended:
        unknown = 128 + signal.SIGTERM if script.sigterm_at < math.inf else 1
        return unknown if script.exit_code is None else script.exit_code
    if crash:
        return -signal.SIGSEGV if "Segmentation" in crash else -signal.SIGABRT
    return None


def _real_status(seen: Exit) -> tuple[int | None, bool]:
    """The status as it would be without a shell or the probe in between, and whether our signal caused it."""
    script, status = seen.script, seen.status
    if status is None:
        return None, True
    # Without the probe SIGTERM would have ended it at once, so a crash on its way out is not its own fault.
    crashed_exiting = script.is_exiting and -status in (signal.SIGABRT, signal.SIGSEGV)
    if script.sigterm_at < math.inf and (status == 128 + signal.SIGTERM or script.was_ended or crashed_exiting):
        return -signal.SIGTERM, script.sigterm_at >= seen.signalled_at
    is_shell = seen.pid not in seen.programs
    if is_shell and script.vanished and status > 128 and status - 128 in signal.valid_signals():
        status = 128 - status
    is_ours = -status == seen.stop_signal or (-status == signal.SIGKILL and seen.was_killed)
    by_us = status < 0 and is_ours and seen.signalled_at <= seen.exited_at
    if by_us and script.exit_code and script.leaving_at < seen.signalled_at:
        return script.exit_code, False
    return status, by_us


def _raised(seen: Exit) -> Raised | None:
    script = seen.script
    # Under a shell, a program's exception counts only if the shell then fails too.
    if script.raised and (has_raised(script, seen.pid, seen.programs) or seen.status != 0):
        return script.raised
    if seen.recorded:
        return seen.recorded
    if script.handled and (seen.status or 0) > 0:
        return script.handled
    if not script.is_exiting:
        return traces.printed_exception(seen.stderr) if seen.status == 1 else None
    # The probe sees every way to exit but `raise SystemExit`. After the others, a printed traceback is an old one.
    is_unexplained = script.exit_code is None and script.sigterm_at == math.inf and (seen.status or 0) > 0
    is_own_status = seen.pid in seen.programs
    return traces.printed_exception(seen.stderr, _LINES_BEFORE_EXIT) if is_unexplained and is_own_status else None


def _read(seen: Exit, raised: Raised | None, patterns: ErrorPatterns) -> complaints.Reading:
    if raised:
        return complaints.read_exception(raised, seen.stderr, patterns)
    # A watchdog aborts its process. Any other signal is a fault of its own, whatever was printed before.
    if not seen.status or (seen.status < 0 and seen.status != -signal.SIGABRT):
        return complaints.Reading()
    return complaints.read_output(seen.stdout, seen.stderr, patterns)


def _lost_worker(
    seen: Exit, raised: Raised | None, patterns: ErrorPatterns, oom_killed: Callable[[Collection[int]], bool]
) -> tuple[str | None, int | None]:
    """How its DataLoader worker died, and that worker's pid."""
    for pid, how in patterns.lost_workers(f"{raised.traceback}\n{raised.message}" if raised else "")[:1]:
        if re.search("Killed|SIGKILL", how) and oom_killed([pid]):
            how = "was killed by the kernel, for want of memory"
        index = seen.workers.get(pid)
        return f"its DataLoader worker {'' if index is None else f'{index} '}(pid {pid}) {how}", pid
    return None, None
