"""The command's parent. It stops all under the command in order, and kills it all if the outer process dies."""

import contextlib
import json
import math
import os
import re
import select
import signal
import time
from collections.abc import Iterable

from msgspec import Struct

from ...plan.model import Plan
from ...report.wording import commands, plain, span
from ...system import descendants, linux, procfs, shell_scripts, wrappers
from ...system.before_exec import explain
from ...system.procfs import ProcessInfo
from ...system.signals import Received, SignalQueue
from ...system.spawn import Launch
from ..link import Link
from ..processes.member import named
from ..startup.run import FORWARDED
from .handover import remove_shims
from .launches import Launches
from .unserved import Unserved

#: An orphan's exit is a signal, but a launcher that was not served has to be looked for.
_LOOK_INTERVAL = 0.5
#: Leftovers that end within this are not mentioned. A second Ctrl-C within the other is the first one again.
_REPORT_AFTER, _DUPLICATE_WINDOW = 2.0, 0.5
#: For supervisors to write their results once their guardians are killed.
_LAST_WORDS = 1.5
_MOST_NAMED = 20
#: A script that puts its work in the background ends within this.
_LAST_STEP = 5.0
_LAUNCHER = re.compile(r"\b(torchrun|accelerate[ -]launch|torch\.distributed\.(run|launch))\b")


class Command(Struct, frozen=True, kw_only=True):
    launch: Launch
    #: Has the options that apply to `exec` itself: the signals, the grace and the form of messages.
    plan: Plan
    address: str
    shims: str | None
    #: The text of the command and of its shell scripts.
    scripts: str


def say(command: Command, text: str, level: str = "warning") -> None:
    """It never waits long for a reader."""
    line = plain(f"rankwarden: {'' if level == 'info' else f'{level}: '}{text}")
    if command.plan.settings.log_format == "json":
        line = json.dumps({"event": "note", "text": text, "level": level, "time": time.time()})
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 0.2)[1]:
            os.write(2, line.encode(errors="replace")[: select.PIPE_BUF - 1] + b"\n")


class Keeper:
    def __init__(self, command: Command, link: Link, signals: SignalQueue) -> None:
        self._command = command
        self._link = link
        self._signals = signals
        self._grace = command.plan.settings.grace
        self._launches = Launches(command.address)
        self._unserved = Unserved(command.launch.env)
        self._group = os.getpgrp()
        self._pid = 0
        self._status: int | None = None
        #: The shells that it put in the background just before it succeeded.
        self._last_shells: set[tuple[int, int]] = set()
        self._stop: Received | None = None
        self._stopped_at = math.inf
        self._before_stop: set[tuple[int, int]] = set()
        #: Since when only the command's other processes have been left, after its exit or a stop.
        self._waiting_since = math.inf
        self._has_told_of_wait = self._has_told_of_work = self._is_hurried = False
        #: What those processes are being stopped with.
        self._ending_signal: int | None = None
        #: The processes that have had a stop signal, or that must not get one.
        self._signalled: set[tuple[int, int]] = set()

    def run(self) -> None:
        linux.become_subreaper()
        self._pid = _start(self._command)
        # The command stays in the terminal's process group. We leave it, to outlive a SIGKILL to that group.
        os.setsid()
        while self._link.is_open and self._goes_on():
            self._wait(min(_LOOK_INTERVAL, max(0, self._waiting_since + self._grace - time.monotonic())))
        if not self._link.is_open:
            self._kill_launches()
        if stuck := descendants.clear(lambda _: True, self._command.plan.settings.kill_timeout):
            say(self._command, f"SIGKILL has not ended {_listed(stuck)}: stuck in the kernel")
        remove_shims(self._command.shims)
        has_run = self._link.is_open and self._status not in (126, 127) and not self._stop
        if has_run and not (self._launches.count or self._unserved.count):
            say(self._command, self._unserved.NONE_SEEN)
        self._link.send(status=self._status, stop_signal=self._stop and self._stop.signum)

    def _wait(self, timeout: float) -> None:
        sources = select.poll()
        own = [self._signals.fileno(), *[self._link.fileno()] * self._link.is_open]
        for source in own + [each.fileno() for each in self._launches.sockets]:
            sources.register(source, select.POLLIN)
        sources.poll(1000 * timeout)
        # Only the outer process's signals count, so that one sent to both of us is passed on once.
        self._signals.take()
        while message := self._link.receive():
            self._on_signal(Received(*message["signal"]))
        self._launches.update(self._stop.signum if self._stop else None)
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if waited[0] == self._pid:
                    self._status = os.waitstatus_to_exitcode(waited[1])
                    self._last_shells = _new_shells() if self._status == 0 else set()

    def _goes_on(self) -> bool:
        if self._status is not None and not descendants.own_children():
            self._launches.update(None)
            return False
        for text in self._unserved.find(self._others()):
            say(self._command, text)
        # A launch has a grace of its own. One in the background may run on after the command, for as long as it takes.
        if self._launches.guardians or (not self._stop and (self._status is None or self._awaits_work())):
            self._waiting_since = math.inf
            return True
        now = time.monotonic()
        self._waiting_since = min(self._waiting_since, now)
        if self._ending_signal is None:
            self._await_leftovers(now)
        elif self._is_hurried or now >= self._waiting_since + self._grace:
            say(self._command, f"killing {_listed(self._others())}, still there after the stop signal")
            return False
        if self._ending_signal:
            self._stop_others(self._ending_signal)
        return True

    def _awaits_work(self) -> bool:
        """Whether the command has left a program that launches, as in `(prepare; torchrun ...; evaluate) &`."""
        if self._ending_signal:
            return False
        launching = self._launches.ancestors | self._unserved.ancestors
        if not (self._launches.count or self._unserved.count) and _LAUNCHER.search(self._command.scripts):
            launching = self._last_shells
        work = [each for each in self._others() if each.identity in launching]
        if work and not self._has_told_of_work:
            self._has_told_of_work = True
            say(self._command, f"the command has ended; waiting for {_listed(work)} in the background", "info")
        return bool(work)

    def _await_leftovers(self, now: float) -> None:
        if now >= self._waiting_since + self._grace:
            say(self._command, f"stopping {_listed(self._others())}, which the command left running")
            self._ending_signal, self._waiting_since = signal.SIGTERM, now
        elif now >= self._waiting_since + _REPORT_AFTER and not self._has_told_of_wait:
            self._has_told_of_wait = True
            text = f"the command has ended but left {_listed(self._others())} running"
            say(self._command, f"{text}; waiting up to {span(self._grace)} before stopping that", "info")

    def _others(self) -> list[ProcessInfo]:
        """All that is alive under the command, but for the launches and their jobs."""
        guardians = {each.identity for each in self._launches.guardians}
        found = procfs.trees(descendants.own_children(), lambda each: each.identity not in guardians)
        return [each for each in found if each.identity not in guardians and each.state != "Z"]

    def _on_signal(self, received: Received) -> None:
        signum, is_stop = received.signum, received.signum in self._command.plan.stop_signals
        if not (is_stop or signum in FORWARDED):
            return
        # A script's `kill 0` reaches the outer process too, but is meant for the script's own processes.
        if received.sender == self._pid or descendants.lineage(received.sender):
            return
        for guardian in self._launches.guardians:
            if not self._has_had(guardian, received):
                descendants.pass_on(guardian, signum)
            if is_stop:
                descendants.send(guardian, signal.SIGCONT)
        if not is_stop:
            self._forward(signum)
        elif self._stop is None:
            self._begin_stop(received)
        elif signum == signal.SIGINT and time.monotonic() > self._stopped_at + _DUPLICATE_WINDOW:
            self._is_hurried = True

    def _has_had(self, process: ProcessInfo, received: Received) -> bool:
        """The terminal sends its keys' signals to our whole process group."""
        with contextlib.suppress(ProcessLookupError):
            is_key = received.from_terminal and received.signum in (signal.SIGINT, signal.SIGQUIT)
            return is_key and os.getpgid(process.pid) == self._group
        return True

    def _begin_stop(self, received: Received) -> None:
        """Shells are signalled now, so that they start nothing more. Other programs may serve the ranks, and wait."""
        self._stop, self._stopped_at = received, time.monotonic()
        self._ending_signal, self._waiting_since = received.signum, math.inf
        others = self._others()
        self._before_stop = {each.identity for each in others}
        self._signalled |= {
            each.identity
            for each in others
            if self._has_had(each, received) and not procfs.ignores(each.pid, received.signum)
        }
        self._signalled |= {each.identity for each in self._launches.guardians}
        # A caller hears of the stop from its launch, if that is still running.
        waiting = {each.parent for each in self._launches.guardians}
        self._signalled |= {identity for identity in self._launches.callers if identity[0] in waiting}
        parts = list(map(wrappers.unwrap, descendants.own_children()))
        self._signalled |= {reader.identity for each in parts for reader in each.readers}
        self._signal([shell for each in parts for shell in each.shells], received.signum)
        if not self._launches.guardians:
            self._signal([program for each in parts for program in each.programs], received.signum)

    def _stop_others(self, signum: int) -> None:
        """As with a rank, a program's children are signalled only once it has gone."""
        for parts in map(wrappers.unwrap, descendants.own_children()):
            self._signalled |= {reader.identity for reader in parts.readers}
            # What a shell has started since the stop is its trap's clean-up.
            spares_new = self._stop is not None and bool(parts.shells)
            found = (*parts.programs, *parts.shells)
            self._signal([each for each in found if each.identity in self._before_stop or not spares_new], signum)

    def _signal(self, processes: Iterable[ProcessInfo], signum: int) -> None:
        for process in processes:
            if process.identity not in self._signalled:
                self._signalled.add(process.identity)
                # A shell's `&` has its commands ignore Ctrl-C.
                sent = signal.SIGTERM if procfs.ignores(process.pid, signum) else signum
                descendants.send(process, sent, signal.SIGCONT)

    def _forward(self, signum: int) -> None:
        """To the programs that catch it, and to the shells that have a trap for it."""
        served = {each.identity for each in self._launches.guardians}
        for parts in map(wrappers.unwrap, descendants.own_children()):
            takers = [each for each in parts.programs if procfs.catches(each.pid, signum)]
            for process in takers + [each for each in parts.shells if self._has_trap(each, signum)]:
                if process.identity not in served:
                    descendants.send(process, signum)

    def _has_trap(self, shell: ProcessInfo, signum: int) -> bool:
        """Beside a trap on EXIT, only the script's text tells."""
        is_written = shell.pid == self._pid and shell_scripts.has_trap(signum, self._command.scripts)
        return procfs.catches(shell.pid, signum) if is_written else wrappers.has_own_trap(shell, signum)

    def _kill_launches(self) -> None:
        """A supervisor that loses its guardian kills its job at once, and then writes the result."""
        guardians = self._launches.guardians
        # A guardian that died with the outer process's group has left its supervisor to us, in a session of its own.
        others = [each for each in self._others() if each.session != each.pid or not guardians]
        for process in (*others, *guardians):
            descendants.send(process, signal.SIGKILL)
        self._stop, deadline = Received(signal.SIGKILL, False), time.monotonic() + _LAST_WORDS
        while self._launches.guardians and (left := deadline - time.monotonic()) > 0:
            self._wait(left)


def _start(command: Command) -> int:
    launch, parent = command.launch, os.getpid()
    if pid := os.fork():
        return pid
    try:
        linux.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() == parent:
            # Python ignores these two for itself.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            os.execvpe(launch.argv[0], list(launch.argv), launch.env)
    except Exception as error:
        refusal = explain(error, launch.argv[0], launch.cwd)
        say(command, str(refusal), "error")
        os._exit(refusal.exit_code)
    finally:
        os._exit(126)


def _new_shells() -> set[tuple[int, int]]:
    since = (time.clock_gettime(time.CLOCK_BOOTTIME) - _LAST_STEP) * os.sysconf("SC_CLK_TCK")
    shells = (shell for child in descendants.own_children() for shell in wrappers.unwrap(child).shells)
    return {shell.identity for shell in shells if shell.started >= since}


def _listed(processes: list[ProcessInfo]) -> str:
    return commands(named(processes[:_MOST_NAMED]))
