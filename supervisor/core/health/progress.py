"""When a group has been still for too long."""

import math
from collections import deque

from ..records.probe_messages import Counts

#: Start-up has collectives and output of its own, and the first step may compile for an hour. So the
#: clock starts with a step or a heartbeat, or else with more of the others than start-up explains.
_COLLECTIVES_WITHOUT_OPTIMIZER, _COLLECTIVES_WITH_OPTIMIZER = 2, 100
_LINES_OF_A_PLAIN_SCRIPT, _LINES_WITH_A_FRAMEWORK = 3, 20
#: Output has to come in this many separate bursts before we know its usual pace.
_BURSTS_FOR_A_PACE = 10
#: A framework's banner, or a script's list of its settings, comes in fewer bursts than this.
_BURSTS_PAST_A_BANNER = 5
#: What comes within this many seconds is one burst.
_BURST = 0.1
_WARN_AFTER_STEPS = 10
_START_UP_WARNING = 600.0


class ProgressClock:
    """One attempt's clock. Steps, collectives and heartbeats reset it, and during start-up so does output."""

    def __init__(
        self, now: float, timeout: float | None, least_warning: float, start_timeout: float | None = None
    ) -> None:
        self.since = now
        self.has_framework = False
        #: When start-up began, moved on by any time that does not count.
        self.began = now
        self._start_timeout = start_timeout
        self._seen_working_at = now
        self._timeout = timeout
        self._least_warning = least_warning
        self._expects_steps = False
        self._stepped = False
        self._collectives = 0
        self._collective_bursts = 0
        self._lines = 0
        self._output_bursts = 0
        self._output_burst_at = -math.inf
        self._gaps: deque[float] = deque(maxlen=50)
        self._longest_gap = 0.0
        self._warned = False
        self._moved_at: float | None = None

    @property
    def last_progress(self) -> float | None:
        """None during start-up. Unlike `since`, it is not moved on by a pause that has a reason."""
        return self._moved_at if self.under_way else None

    @property
    def counted(self) -> bool:
        """Steps, heartbeats or collectives have started the clock, and not only output."""
        enough = _COLLECTIVES_WITH_OPTIMIZER if self._expects_steps else _COLLECTIVES_WITHOUT_OPTIMIZER
        return self._stepped or self._collectives >= enough

    @property
    def may_be_starting(self) -> bool:
        """Collectives can start the clock, but only a long and steady run of them shows that start-up is over."""
        steady = self._collectives >= _COLLECTIVES_WITH_OPTIMIZER and self._collective_bursts >= _BURSTS_FOR_A_PACE
        return not self._stepped and (self._expects_steps or not steady)

    @property
    def under_way(self) -> bool:
        if self.has_framework:
            has_printed = self._lines >= _LINES_WITH_A_FRAMEWORK and self._output_bursts >= _BURSTS_PAST_A_BANNER
        else:
            has_printed = self._lines >= _LINES_OF_A_PLAIN_SCRIPT
        return self.counted or (has_printed and not self._expects_steps)

    def on_counts(self, now: float, before: Counts, after: Counts) -> None:
        self._expects_steps |= after.expects_steps
        if after.position != before.position:
            self._moved(now)
            self._stepped |= bool(after.steps or after.heartbeats)
            self._collective_bursts += after.position[0] > self._collectives
            self._collectives = max(self._collectives, after.position[0])

    def on_output(self, now: float, lines_so_far: int) -> None:
        if self.may_be_starting:
            if now - self._output_burst_at > _BURST:
                self._output_bursts, self._output_burst_at = self._output_bursts + 1, now
            self._moved(now)
            self._lines = max(self._lines, lines_so_far)

    def reset(self, now: float) -> None:
        """Count from `now`, because the pause so far has a reason, such as a debugger."""
        self.began += max(0.0, now - self.since)
        self.since = now

    def note_work(self, now: float) -> None:
        """A silent start-up has been seen to compute or move data."""
        self._seen_working_at = now

    def note_start_elsewhere(self) -> None:
        self._start_timeout = None

    @property
    def may_warn(self) -> bool:
        """There is one warning for each pause."""
        return bool(self._least_warning) and not self._warned

    def note_warning(self) -> None:
        self._warned = True

    @property
    def usual_gap(self) -> float:
        return sorted(self._gaps)[len(self._gaps) // 2] if self._gaps else 0.0

    @property
    def fails_at(self) -> float | None:
        return self.since + self._timeout if self._timeout and self.under_way else None

    @property
    def has_started(self) -> bool:
        """A framework's start-up prints too, so there output never shows that it is over."""
        return self.counted or (self.under_way and not self.has_framework)

    @property
    def start_fails_at(self) -> float | None:
        if self.has_started or not self._start_timeout:
            return None
        # Output may be the only progress that the job will ever show.
        return (self.since if self.under_way else self.began) + self._start_timeout

    @property
    def warns_at(self) -> float | None:
        if not self.may_warn:
            return None
        if self._has_a_pace:
            # A pause as long as one that ended by itself, such as an evaluation, gets no second warning.
            return self.since + max(self._least_warning, _WARN_AFTER_STEPS * self.usual_gap, 2 * self._longest_gap)
        return self.since + max(self._least_warning, _START_UP_WARNING) if self.has_framework else None

    @property
    def warns_if_idle_at(self) -> float | None:
        """A start-up that does no work gets its warning sooner than one that compiles or downloads."""
        if not (self.may_warn and self.has_framework) or self._has_a_pace:
            return None
        return max(self.since, self._seen_working_at) + min(self._least_warning, self._timeout or math.inf)

    @property
    def _has_a_pace(self) -> bool:
        return self.counted or (self.under_way and len(self._gaps) >= _BURSTS_FOR_A_PACE)

    def _moved(self, now: float) -> None:
        if self.under_way and now - self.since > _BURST:
            self._gaps.append(now - self.since)
            self._longest_gap = max(self._longest_gap, now - self.since)
        self.since, self._moved_at, self._warned = now, now, False
