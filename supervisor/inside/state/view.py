"""What some ranks hold, summed up, and the rule for which of its two slots a rank may overwrite.

The group resumes from the newest step that every rank has. So a rank gives a step up only once a newer one is
safe, or once that step can never become safe. The supervisor uses this file too.
"""

from __future__ import annotations

from typing import NamedTuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

#: Values of `View.stage`: the rank has checked the kept state; it has loaded what could fail to load.
CHECKED, LOADED = 1, 2
#: Values of `View.refusal`.
SUPERSEDED, UNFIT = 1, 2


class View(NamedTuple):
    #: The most steps that one of them has done.
    reach: int = 0
    #: The steps up to `reach` that each of them holds, is copying, or has not come to yet.
    viable: tuple[int, ...] = ()
    #: The steps that each of them holds.
    safe: tuple[int, ...] = ()
    #: The most steps that one of them wants between copies. 0 before the first has been timed.
    interval: int = 0
    #: How far the slowest has got in resuming, and the strongest objection.
    stage: int = 0
    refusal: int = 0
    #: One of them has had SIGTERM, so every step is copied.
    stopping: int = 0
    #: One of them cannot keep its state, so none need.
    off: int = 0

    def may_become_safe(self, step: int) -> bool:
        return step > self.reach or step in self.viable

    def merged(self, other: View) -> View:
        viable = {step for step in self.viable + other.viable if self.may_become_safe(step)}
        return View(
            reach=max(self.reach, other.reach),
            viable=tuple(sorted(filter(other.may_become_safe, viable))),
            safe=tuple(step for step in self.safe if step in other.safe),
            interval=max(self.interval, other.interval),
            stage=min(self.stage, other.stage),
            refusal=max(self.refusal, other.refusal),
            stopping=max(self.stopping, other.stopping),
            off=max(self.off, other.off),
        )


def slot_to_write(held: Sequence[int], view: View) -> int | None:
    """`held` has the step in each slot, or 0. The view may be out of date, which only gives None more often."""
    older, newer = (0, 1) if held[0] <= held[1] else (1, 0)
    if not held[older] or held[newer] in view.safe:
        return older
    return None if view.may_become_safe(held[newer]) else newer
