"""Whether to start again after a failure, and how soon."""

from ...plan.settings import Settings
from ..records.orders import RestartDecision
from ..records.outcome import Cause, Culprit, Verdict

#: A signal that is sent to every process at once can end a rank before it reaches us. So a failure that
#: looks like one is not judged for this long. A stop cancels any failure this recent that is not yet judged.
STOP_RACE_WINDOW = 0.5
STUCK = Culprit(cause=Cause.UNKNOWN, message="a process is stuck in the kernel, so the group cannot be started again")
#: A life shorter than this, with no progress in it, counts towards the back-off.
SHORT_LIFE = 10.0
FIRST_BACKOFF = 0.25
#: How many times in a row an attempt that lost its port is run again without using a restart.
PORT_RETRIES = 5
#: Restarts in a row of one `restart-self` process, and the life after which that count starts over.
SELF_RESTARTS = 5
STABLE_LIFE = 60.0


def backoff(short_lives: int, ceiling: float) -> float:
    """The wait after that many short lives in a row. The first restart is immediate."""
    return 0.0 if short_lives <= 1 else min(ceiling, FIRST_BACKOFF * 2.0 ** min(short_lives - 2, 40))


class RestartBudget:
    """The group's restarts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.used, self.limit = 0, settings.max_restarts
        self._short_lives = 0
        self._ports_lost = 0

    def decide(
        self,
        attempt: int,
        verdict: Verdict,
        *,
        final: str | None,
        stuck: bool,
        ending: bool,
        life: float,
        progressed: bool,
    ) -> RestartDecision:
        """`final` says why no restart may follow. `ending`: the job has been told to stop meanwhile."""
        # The processes start cold next time, so a warm start is excused at most once in an attempt.
        if not (ending or stuck) and (verdict.warm_start_differed or (not final and self.excuses(verdict))):
            return RestartDecision(attempt=attempt, verdict=verdict, excused=True)
        refusal = final or self._refusal(verdict) or ("a process is stuck in the kernel" if stuck else None)
        if refusal or ending:
            return RestartDecision(attempt=attempt, verdict=verdict, refusal=refusal)
        delay = self.spend(life, progressed)
        return RestartDecision(attempt=attempt, verdict=verdict, restart=self.used, delay=delay)

    def _refusal(self, verdict: Verdict) -> str | None:
        """Why this failure ends the job, or None if it may be retried."""
        culprit = verdict.culprit
        if culprit.cause in (Cause.SPAWN, Cause.PREFLIGHT):
            return "it cannot start"
        if culprit.exit_code in self._settings.fatal_exit_codes:
            return f"exit code {culprit.exit_code} is fatal"
        if self.used >= self.limit:
            return "no restarts are left"
        return None

    def excuses(self, verdict: Verdict) -> bool:
        """Counts a lost port, and returns whether the attempt is run again without using a restart."""
        is_fatal = verdict.culprit.exit_code in self._settings.fatal_exit_codes
        self._ports_lost = self._ports_lost + 1 if verdict.lost_port and not is_fatal else 0
        return 0 < self._ports_lost <= PORT_RETRIES

    def spend(self, lifetime: float, progressed: bool) -> float:
        """Use one restart, and return the wait before it."""
        self.used += 1
        is_short = lifetime < SHORT_LIFE and not progressed
        self._short_lives = self._short_lives + 1 if is_short else 0
        return backoff(self._short_lives, self._settings.max_backoff)
