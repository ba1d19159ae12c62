"""What the control commands do in the supervisor."""

import asyncio
import signal
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ...core.lifecycle.table import State
from ...core.records import events as ev
from ...core.records.stacks import Snapshot
from ...report.open_warnings import listed
from ...report.record import furthest_step
from ...report.wording import Entry, plural
from ...runs.direct_line import DESCRIPTION
from ..job import Job, Parts
from ..startup.run import FORWARDED
from .server import Handler, Refusal


def handlers(job: Job, parts: Parts) -> Mapping[str, Handler]:
    """By command. It also registers the answers to the same commands from other nodes."""
    journal, peers, post = parts.journal, parts.peers, parts.events.post

    async def own_stacks() -> list[Snapshot]:
        return await parts.probes.inspector.snapshots(list(parts.units.members.values()))

    async def status_for_a_peer(_: Mapping[str, Any]) -> object:
        found = {"live": True, "processes": parts.units.process_statuses()}
        await asyncio.to_thread(_add_usage, found)
        overview = journal.job.overview()
        return {"processes": found["processes"], **{key: overview[key] for key in ("node", "host", "warnings")}}

    async def stacks_for_a_peer(_: Mapping[str, Any]) -> object:
        return [replace(each, host=journal.job.host) for each in await own_stacks()]

    async def signal_from_a_peer(details: Mapping[str, Any]) -> object:
        return job.forward(details["signal"], only_if_caught=details["signal"] in FORWARDED)

    async def restart_from_a_spare(_: Mapping[str, Any]) -> None:
        post(ev.RestartRequested())

    peers.handlers.update(
        restart=restart_from_a_spare, status=status_for_a_peer, stacks=stacks_for_a_peer, signal=signal_from_a_peer
    )

    async def describe(_: Mapping[str, Any]) -> Mapping[str, object]:
        return {**{key: getattr(journal.job, key) for key in DESCRIPTION}, "overview": overview()}

    def overview() -> dict[str, Any]:
        live = {"step": parts.units.step, "last_progress": parts.probes.hangs.last_progress}
        return journal.job.overview() | parts.state.status() | live

    async def status(_: Mapping[str, Any]) -> Mapping[str, object]:
        answers = [each for each in (await peers.ask("status")).values() if each]
        processes = [each | {"node": journal.job.node or 0} for each in parts.units.process_statuses()]
        for answer in answers:
            processes += [each | {"node": answer["node"], "host": answer["host"]} for each in answer["processes"]]
        processes.sort(key=lambda each: each["node"] or 0)
        own, silent = overview(), len(peers.others) - len(answers)
        return own | {
            "processes": processes,
            "step": furthest_step(processes),
            "silent_nodes": silent,
            "warnings": _warnings_of_all(own["warnings"], answers, silent),
        }

    async def stacks(_: Mapping[str, Any]) -> Mapping[str, object]:
        own, answers = await asyncio.gather(own_stacks(), peers.ask("stacks"))
        return {"snapshots": [*msgspec.to_builtins(own), *(each for found in answers.values() for each in found or ())]}

    async def stop(_: Mapping[str, Any]) -> Mapping[str, object]:
        post(ev.StopRequested(signal.SIGTERM, by_command=True))
        return {}

    async def restart(_: Mapping[str, Any]) -> Mapping[str, object]:
        if parts.lifecycle.is_ending:
            raise Refusal("the job is ending")
        if parts.lifecycle.state in (State.CLEARING, State.JUDGING):
            raise Refusal("the group is already being stopped")
        if parts.cluster and journal.job.node is None:
            peers.tell("restart")
        post(ev.RestartRequested())
        return {}

    async def send_signal(request: Mapping[str, Any]) -> Mapping[str, object]:
        signum = request.get("signal")
        if type(signum) is not int or signum not in signal.valid_signals():
            raise Refusal("that is not a signal")
        if signum in parts.run.plan.stop_signals:
            post(ev.StopRequested(signum))
        elif signum == signal.SIGKILL:
            post(ev.Aborted())
        elif not any([await signal_from_a_peer(request), *(await peers.ask("signal", signal=signum)).values()]):
            raise Refusal("no rank catches that signal" if signum in FORWARDED else "no rank is running")
        return {}

    return {
        "status": status,
        "stacks": stacks,
        "stop": stop,
        "restart": restart,
        "signal": send_signal,
        "describe": describe,
    }


def _warnings_of_all(own: list[Entry], answers: list[Entry], silent: int) -> list[Entry]:
    """One that several nodes have is listed once."""
    found = {each["message"]: each for each in own}
    for answer in answers:
        for each in answer.get("warnings", ()):
            found.setdefault(each["message"], each | {"node": answer["node"]})
    return [*found.values(), *[listed("nodes_silent", f"no answer from {plural(silent, 'node')}")] * (silent > 0)]


def _add_usage(status: dict[str, Any]) -> None:
    # Imported on the thread, and only if another node asks, since psutil is slow to load.
    from .usage import Meter

    Meter().add_usage(status)
