"""What `rankwarden check` says about a plan."""

import signal

from ..plan.commands import LAST_EVENTS_WAIT_AFTER_A_STOP
from ..plan.model import Plan, Role
from ..plan.values import signal_name
from .wording import plain, plural, span


def outline(plan: Plan) -> str:
    def starting(role: Role) -> str:
        ready = f", ready by {role.ready.check} within {span(role.ready.timeout)}" if role.ready else ""
        return f"{role.name} ({role.kind.value} x{role.count}{ready})"

    def stopping(role: Role) -> str:
        return f"{role.name} ({signal_name(role.stop_signal or signal.SIGTERM)}, grace {span(role.grace)})"

    hook = plan.settings.on_finish
    stop_steps = [", ".join(map(stopping, stage)) for stage in reversed(plan.stages)]
    longest = sum(max(role.grace for role in stage) for stage in plan.stages)
    if hook:
        stop_steps.append(f"on_finish (up to {span(hook.timeout)})")
        longest += hook.timeout
    if plan.settings.on_event:
        stop_steps.append(f"on_event (up to {span(LAST_EVENTS_WAIT_AFTER_A_STOP)})")
        longest += LAST_EVENTS_WAIT_AFTER_A_STOP
    lines = [
        f"{plan.name}: {plural(plan.size, 'process')} in {plural(len(plan.roles), 'role')}",
        "Start order:",
        *(f"  {number}. {', '.join(map(starting, stage))}" for number, stage in enumerate(plan.stages, 1)),
        "Stop order:",
        *(f"  {number}. {step}" for number, step in enumerate(stop_steps, 1)),
        f"The longest stop takes {longest:g} s" + (f" ({span(longest)})" if longest >= 60 else ""),
    ]
    return plain("\n".join(lines))
