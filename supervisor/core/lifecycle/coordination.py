"""What a node may do now, given the leader's orders. A job on one node has no leader, and waits for nobody."""

import math

from ...plan.model import Plan
from ..records.orders import Failure, Halt, Orders, Stop
from ..records.outcome import Culprit, Ending, Outcome
from .stopper import Stopper
from .turn import Turn


class Coordination:
    def __init__(self, plan: Plan, stopper: Stopper, turn: Turn) -> None:
        self.has_leader = plan.rendezvous is not None
        self.orders = Orders()
        #: The latest round that this node has begun, and the latest whose restart decision it has recorded.
        self.round = self.decided_round = 0
        #: It cannot hear the leader, for now or for good, so it waits for no other node.
        self.is_cut_off = self.is_stranded = False
        #: When a host's deadline will end the present wait for the other nodes.
        self.waits_until: float | None = None
        # What the leader has to be told; see `Position`.
        self.has_opened = False
        self.node_fault: Culprit | None = None
        self.own_stop: Stop | None = None
        self.wants_restart = False
        self._plan = plan
        self._last_sink_stage = sum(not stage[0].in_group for stage in plan.stages) - 1
        self._stopper = stopper
        self._turn = turn

    def take_orders(self, orders: Orders) -> None:
        self.orders, self.is_cut_off = orders, self.is_stranded

    def give_up_on_leader(self) -> None:
        self.is_cut_off = self.is_stranded = True

    def begin_round(self) -> None:
        self.round, self.has_opened, self.node_fault, self.wants_restart = self.orders.round, False, None, False

    @property
    def is_in_round(self) -> bool:
        return self.orders.round == self.round and self.orders.counts is not None

    @property
    def has_new_round(self) -> bool:
        orders = self.orders
        return bool(orders.counts) and orders.round > self.round and not (orders.halt or self.is_cut_off)

    def may_start(self, stage: int) -> bool:
        return not self.has_leader or stage < self.orders.may_start

    def may_stop(self, stage: int) -> bool:
        if not self.has_leader or self.is_cut_off or stage == len(self._plan.stages) - 1:
            return True
        # The nodes that stay keep their sinks, so one that leaves waits only for their groups to be gone.
        waits_for = max(stage, self._last_sink_stage) if self.orders.dismissed else stage
        is_ordered = not self.is_in_round or (self.orders.halt is not None and waits_for >= self.orders.may_stop)
        return is_ordered or self._is_overdue(stage + 1)

    def has_enough_evidence(self, failure: Failure) -> bool:
        """Whether the group may be stopped, which destroys its stacks."""
        if not self.has_leader:
            return failure.examined
        orders = self.orders
        is_ordered = orders.examined or orders.halt not in (None, Halt.FAILURE) or not self.is_in_round
        return failure.explained or is_ordered or self.is_cut_off

    def has_completed(self, ending: Ending | None) -> bool:
        if self.has_leader:
            return self.orders.halt is Halt.COMPLETION
        return ending is not None and ending.outcome is Outcome.COMPLETED

    def may_close(self, stop: Stop | None, first_group_stage: int) -> bool:
        """Whether a node that is ending may stop its sinks, which ranks on other nodes may still be using."""
        orders = self.orders
        if not self.has_leader or orders.ending or orders.dismissed or self.is_cut_off:
            return True
        all_are_stopping = orders.stop is not None or (stop is not None and stop.by_command)
        never_ran = self.round == 0 and orders.counts is None
        return (never_ran and not all_are_stopping) or self._is_overdue(first_group_stage)

    def _is_overdue(self, stage: int) -> bool:
        """Whether a host's deadline means that every living node has ended this stage."""
        limit, now = self._stopper.limit_of(self._plan.stages[stage][0]), self._turn.now
        self.waits_until = limit if now < limit < math.inf else None
        return now >= limit
