"""The process that the user starts. It passes signals on to the keeper, and clears up if that dies."""

import os
import select
import signal
import sys
import traceback
from typing import NoReturn

from ...core.records.outcome import shell_code, stopped
from ...system import descendants, linux
from ...system.signals import SignalQueue
from ...system.terminal import TerminalModes
from ..guardian.guard import fork_or_refuse, reap_children
from ..link import Link
from ..startup.run import signals_to_take
from .handover import remove_shims
from .keeper import Command, Keeper, say


def run_command(command: Command) -> NoReturn:
    """Exits with the command's status, or as a stopped job does."""
    signals, terminal = SignalQueue(signals_to_take(command.plan)), TerminalModes()
    others = set(descendants.own_children())
    linux.become_subreaper()
    link, keepers_link = Link.pair()
    keeper = fork_or_refuse()
    if keeper == 0:
        link.close()
        _become_keeper(command, keepers_link, signals)
    keepers_link.close()

    status = None
    while status is None:
        select.select([signals.fileno()], [link] * link.has_unsent, [])
        link.flush()
        for received in signals.take():
            if received.signum != signal.SIGCHLD:
                link.send(signal=received)
            elif (found := reap_children(keeper)) is not None:
                status = found
    if (ending := link.receive()) is None:
        descendants.clear(lambda pid: pid not in others, command.plan.settings.kill_timeout)
        remove_shims(command.shims)
        say(command, "the process that watched the command has died, so the command was killed")
    terminal.restore()
    if ending and (signum := ending["stop_signal"]):
        if stopped(signum).die_by:
            linux.die_by(signum)
        os._exit(128 + signum)
    os._exit(shell_code(ending["status"]) if ending else shell_code(status) or 1)


def _become_keeper(command: Command, link: Link, signals: SignalQueue) -> NoReturn:
    try:
        Keeper(command, link, signals).run()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)
