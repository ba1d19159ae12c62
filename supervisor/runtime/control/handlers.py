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
from ..job import Job
from ..journal import Journal
from ..startup.run import FORWARDED, Run
from .server import Handler, Refusal


def handlers(run: Run, job: Job, journal: Journal) -> Mapping[str, Handler]:
    async def own_stacks() -> list[Snapshot]:
        return await job.units.probes.inspector.snapshots(list(job.units.members.values()))

    async def status_for_a_peer(_: Mapping[str, Any]) -> object:
        from .usage import Meter

        found = {"live": True, "processes": job.own_processes()}
        await asyncio.to_thread(Meter().add_usage, found)
        return {"node": journal.job.node, "host": journal.job.host, "processes": found["processes"]}

    async def stacks_for_a_peer(_: Mapping[str, Any]) -> object:
        return [replace(each, host=journal.job.host) for each in await own_stacks()]

    async def signal_from_a_peer(details: Mapping[str, Any]) -> object:
        return job.forward(details["signal"], only_if_caught=details["signal"] in FORWARDED)

    async def restart_from_a_spare(_: Mapping[str, Any]) -> None:
        job.post(ev.RestartRequested())

    job.peers.handlers.update(
        restart=restart_from_a_spare, status=status_for_a_peer, stacks=stacks_for_a_peer, signal=signal_from_a_peer
    )

    async def status(_: Mapping[str, Any]) -> Mapping[str, object]:
        answers = [each for each in (await job.peers.ask("status")).values() if each]
        processes = [each | {"node": journal.job.node or 0} for each in job.own_processes()]
        for answer in answers:
            processes += [each | {"node": answer["node"], "host": answer["host"]} for each in answer["processes"]]
        processes.sort(key=lambda each: each["node"] or 0)
        return journal.job.status() | {"processes": processes, "silent_nodes": len(job.peers.others) - len(answers)}

    async def stacks(_: Mapping[str, Any]) -> Mapping[str, object]:
        own, answers = await asyncio.gather(own_stacks(), job.peers.ask("stacks"))
        return {"snapshots": [*msgspec.to_builtins(own), *(each for found in answers.values() for each in found or ())]}

    async def stop(_: Mapping[str, Any]) -> Mapping[str, object]:
        job.stop(signal.SIGTERM, by_command=True)
        return {}

    async def restart(_: Mapping[str, Any]) -> Mapping[str, object]:
        if job.lifecycle.is_ending:
            raise Refusal("the job is ending")
        if job.lifecycle.state in (State.CLEARING, State.JUDGING):
            raise Refusal("the group is already being stopped")
        if job.cluster and journal.job.node is None:
            job.peers.tell("restart")
        job.post(ev.RestartRequested())
        return {}

    async def send_signal(request: Mapping[str, Any]) -> Mapping[str, object]:
        signum = request.get("signal")
        if type(signum) is not int or signum not in signal.valid_signals():
            raise Refusal("that is not a signal")
        if signum in run.plan.stop_signals:
            job.stop(signum)
        elif signum == signal.SIGKILL:
            job.abort()
        elif not any([await signal_from_a_peer(request), *(await job.peers.ask("signal", signal=signum)).values()]):
            raise Refusal("no rank catches that signal" if signum in FORWARDED else "no rank is running")
        return {}

    return {"status": status, "stacks": stacks, "stop": stop, "restart": restart, "signal": send_signal}
