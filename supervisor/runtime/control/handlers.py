"""What the control commands do in the supervisor."""

import signal
from collections.abc import Mapping
from typing import Any

import msgspec

from ...core import events as ev
from ...core.lifecycle import State
from ..job import Job
from ..journal import Journal
from ..run import FORWARDED, Run
from .server import Handler, Refusal


def handlers(run: Run, job: Job, journal: Journal) -> Mapping[str, Handler]:
    async def status(_: Mapping[str, Any]) -> Mapping[str, object]:
        found = journal.job.status()
        live = job.crew.live_details()
        found["processes"] = [each | live.get((each["role"], each["index"]), {}) for each in found["processes"]]
        return found

    async def stacks(_: Mapping[str, Any]) -> Mapping[str, object]:
        snapshots = await job.crew.probes.inspector.snapshots(list(job.crew.members.values()))
        return {"snapshots": msgspec.to_builtins(snapshots)}

    async def stop(_: Mapping[str, Any]) -> Mapping[str, object]:
        job.stop(signal.SIGTERM, by_command=True)
        return {}

    async def restart(_: Mapping[str, Any]) -> Mapping[str, object]:
        if job.lifecycle.is_ending:
            raise Refusal("the job is ending")
        if job.lifecycle.state in (State.CLEARING, State.JUDGING):
            raise Refusal("the group is already being stopped")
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
        elif not job.forward(signum, only_if_caught=signum in FORWARDED):
            raise Refusal("no rank catches that signal" if signum in FORWARDED else "no rank is running")
        return {}

    return {"status": status, "stacks": stacks, "stop": stop, "restart": restart, "signal": send_signal}
