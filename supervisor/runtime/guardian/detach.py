"""`--detach`: leave the job running by itself, and return once it is ready."""

import os
import signal
import sys
from typing import NoReturn

from ...core.records.outcome import shell_code
from ...report.journal_reader import read_journal
from ...report.record import JobRecord
from ...report.summary import summary
from ..startup.run import Run, signals_to_take
from .guard import fork_or_refuse, guard


def detach(run: Run) -> NoReturn:
    stop_signals = run.plan.stop_signals & signals_to_take(run.plan)
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    readiness, guardians_end = os.pipe()
    guardian = fork_or_refuse()
    if guardian == 0:
        os.close(readiness)
        os.setsid()
        with open(os.devnull, "r+b") as nowhere:
            for descriptor in (0, 1, 2):
                os.dup2(nowhere.fileno(), descriptor)
        guard(run, guardians_end)
    os.close(guardians_end)

    # Until the job is ready, Ctrl-C at this command still stops it.
    for signum in stop_signals:
        signal.signal(signum, lambda signum, _: os.kill(guardian, signum))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals)
    for note in run.notes:
        print(f"rankwarden: warning: {note}", file=sys.stderr)
    if os.read(readiness, 1):
        print(run.job_id)
        sys.exit(0)
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    status = os.waitstatus_to_exitcode(os.waitpid(guardian, 0)[1])
    if (record := JobRecord.of(read_journal(run.folder.journal))).outcome:
        print(summary(record), file=sys.stderr)
    sys.exit(shell_code(status))
