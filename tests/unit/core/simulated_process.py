"""One life of one unit in the simulation."""

import enum

from rankwarden.plan.model import Kind, OnFailure

HURRIED_GRACE = 3.0
#: Allows for rounding in shares of a host's deadline.
ROUNDING = 1e-6


class Response(enum.Enum):
    """What a failure calls for, by its role's `on_failure`."""

    RESTART_ALONE = enum.auto()
    GIVE_UP = enum.auto()
    FAIL_GROUP = enum.auto()


def backoff(short_lives, ceiling):
    return 0 if short_lives < 2 else min(ceiling, 2**short_lives / 16)


class Process:
    def __init__(self, unit, role, attempt, now, before=None):
        """`before` is its last life, if it is restarted alone."""
        self.unit, self.role, self.attempt, self.started_at = unit, role, attempt, now
        self.is_rank = role.kind is Kind.RANK
        self.was_ready, self.restarts = bool(before), before.restarts if before else 0
        self.winding_down = bool(before and before.winding_down)
        self.is_starting = True
        self.said_ready = self.is_settled = self.failed = self.awaits_exit_code = False
        self.status = self.response = self.restarts_at = None
        self.lingers_from = self.signalled_at = self.killed_at = None

    @property
    def is_signalled(self):
        return self.signalled_at is not None or self.killed_at is not None

    @property
    def is_undisturbed(self):
        """How it ends now is its own doing."""
        return not self.is_signalled and self.lingers_from is None

    def may_restart_alone(self, now):
        if now - self.started_at >= 60:
            self.restarts = 0
        return self.role.on_failure is OnFailure.RESTART_SELF and self.was_ready and self.restarts < 5

    def grace_ends(self, hurried_at, host_deadlines):
        """The earliest and the latest moment for the next step of stopping it. Only a host's deadline parts them."""
        since = self.lingers_from if self.signalled_at is None else self.signalled_at
        earliest = latest = min(since + self.role.grace, max(since, hurried_at) + HURRIED_GRACE)
        for told_at, at in host_deadlines:
            earliest = min(earliest, told_at + 0.6 * (at - told_at) - ROUNDING)
            latest = min(latest, max(since, at) + ROUNDING)
        return earliest, latest
