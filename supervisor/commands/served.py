"""One launch under `rankwarden exec`: from the launcher's line and the options of `exec` to a running job."""

import hashlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click
from msgspec.structs import replace

from ..inside.exec import DECLINED, LEFT_ALONE, UNREAD_VARIABLE
from ..plan.errors import PlanError, UserError
from ..plan.keys import keys_of
from ..plan.model import Plan
from ..plan.settings import Settings
from ..runs.folder import file_name
from ..runtime.exec import launches
from ..runtime.exec.handover import take_handover
from ..runtime.guardian.guard import guard
from ..runtime.startup.prepare import prepare
from ..runtime.startup.run import FORWARDED
from ..system import linux
from .run import plan_of, run
from .starting import with_nodes


class _Refused(Exception):
    """`rankwarden run` does not take this line. Its own launcher may."""


def main(python: str, how: str, *words: str) -> NoReturn:
    """`how` is `last=N` in place of a torchrun, whose line is the last N of its Python's `words`.

    It is `answer=FD` for a call inside a program, which reads the path of the result from that descriptor.
    """
    kind, _, number = how.partition("=")
    answer = int(number) if kind == "answer" else None
    # Until the guardian takes signals, a stop just ends this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    if answer is not None:
        os.set_inheritable(answer, False)
        linux.signal_on_parent_death(signal.SIGTERM)
    environ = dict(os.environ)
    handover = take_handover(os.environ)
    # The ranks and the helpers that need torch run in the launcher's Python, which may not be ours.
    sys.executable = python
    try:
        plan = _plan(words if answer is not None else words[len(words) - int(number) :], handover.flags)
        if hook := plan.settings.on_event:
            # The script may have changed its folder.
            plan = replace(plan, settings=replace(plan.settings, on_event=replace(hook, folder=handover.event_folder)))
        job = prepare(_among_others(plan, handover.address, has_caller=answer is not None))
    except _Refused as refusal:
        if answer is None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execve(python, [python, *words], environ | {UNREAD_VARIABLE: "1"})
        print(f"{LEFT_ALONE}{refusal}", file=sys.stderr)
        os.write(answer, DECLINED)
        sys.exit(0)
    except UserError as error:
        print(f"rankwarden: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    if answer is not None:
        os.write(answer, os.fsencode(job.folder.result))
        os.close(answer)
    guard(job)


def _plan(line: Sequence[str], options: Mapping[str, object]) -> Plan:
    try:
        flags = run.make_context("torchrun", list(line), help_option_names=[]).params
    except click.UsageError as error:
        raise _Refused(error.format_message()) from None
    script, arguments = flags.pop("script"), flags.pop("arguments")
    keys = keys_of(Settings)
    overridden = {keys[name].alias_of or name for name in options}
    kept = {name: value for name, value in flags.items() if (keys[name].alias_of or name) not in overridden}
    try:
        return plan_of(script, arguments, kept | dict(options), with_nodes)
    except PlanError:
        try:
            plan_of(script, arguments, flags, with_nodes)
        except PlanError as error:
            raise _Refused(str(error)) from None
        raise


def _among_others(plan: Plan, address: str, has_caller: bool) -> Plan:
    """All launches get the same options, and some of those name what only one can have."""
    digest = hashlib.sha256(ascii([os.getcwd(), *plan.roles[0].command[1:]]).encode()).hexdigest()[:8]
    admission = launches.join(address, launches.Request(digest, has_caller))
    if admission.stop_signal:
        os.kill(os.getpid(), admission.stop_signal)
        sys.exit(128 + admission.stop_signal)
    settings, notes = plan.settings, list(plan.notes)
    if settings.state_dir:
        # Or one launch would resume from another's state.
        own = f"{file_name(plan.name)}-{digest}" + f"-{admission.repeats + 1}" * bool(admission.repeats)
        settings = replace(settings, state_dir=os.path.join(settings.state_dir, own))
    if admission.slot and settings.run_dir:
        settings = replace(settings, run_dir=os.path.join(settings.run_dir, f"launch-{admission.slot + 1}"))
    if admission.slot and settings.metrics_port:
        settings = replace(settings, metrics_port=None)
        notes.append("--metrics-port has no effect on this launch: another one has the port")
    return replace(plan, settings=settings, notes=tuple(notes))
